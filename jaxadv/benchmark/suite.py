"""Time training and every attack on the local devices, with the bundled model and sample."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxadv.attacks.descent import pgd
from jaxadv.attacks.registry import NORM_BALL_ATTACKS
from jaxadv.attacks.wrappers import in_bfloat16
from jaxadv.benchmark.hardware import (
    count_flops,
    count_independent_devices,
    get_peak_bytes,
    measure_matmul_rate,
)
from jaxadv.core.cascade import AttackMethod, as_cascade, as_stage, is_minimum_norm
from jaxadv.core.threat import THREATS_BY_NORM, Linf, Threat
from jaxadv.data.load_dataset import SAMPLE_DATASET_NAME, load_dataset
from jaxadv.engine.api import predict
from jaxadv.engine.arguments import make_task
from jaxadv.engine.job import Job
from jaxadv.models.adapters import as_ensemble
from jaxadv.models.config import ModelConfig
from jaxadv.models.load_model import load_model
from jaxadv.models.variables import get_named_variables
from jaxadv.runtime.devices import Layout
from jaxadv.runtime.executor import Executor, create_executor
from jaxadv.runtime.timing import measure_time
from jaxadv.training.recipe import Recipe
from jaxadv.training.trainer import Trainer

BenchmarkRow = dict[str, Any]

# The maximum step count of each attack. Truncation does not change the throughput.
MAX_STEPS = 10
BATCHES_PER_DEVICE = 4
# The attack radius; small enough that most attacks fail, so that every batch stays full.
EPSILON = 0.25 / 255


class BenchmarkSuite:
    """A benchmark suite on noisy copies of the bundled sample, labeled by the bundled model."""

    def __init__(self, round_count: int) -> None:
        self._round_count, self._model = round_count, load_model()
        self._default_layout = create_executor(as_ensemble(self._model), (2**20, 32, 32, 3)).layout
        self.matmul_rate = measure_matmul_rate() * count_independent_devices(
            self._default_layout.device_count
        )
        self._flops_per_pass = count_flops(self._model, (32, 32, 3))

    def list_benchmarks(self, names: list[str]) -> Iterator[tuple[str, Callable[[], BenchmarkRow]]]:
        """Yield the name and function of each benchmark in `names` (attack names or "train")."""
        default_layout, pgd_threat = self._default_layout, Linf(EPSILON)
        for name in (name for name in NORM_BALL_ATTACKS if name in names):
            method = NORM_BALL_ATTACKS[name]()
            method, threat = _truncate_steps(method), _choose_threat(method, EPSILON)
            yield name, self._create_attack_benchmark(method, threat, default_layout)
        if "pgd" in names:
            method = in_bfloat16(pgd(MAX_STEPS))
            yield (
                "pgd in bfloat16",
                self._create_attack_benchmark(method, pgd_threat, default_layout),
            )
            batch_sizes = (max(default_layout.batch_size // 4, 1), default_layout.batch_size * 4)
            device_counts = (
                2**exponent for exponent in range((default_layout.device_count - 1).bit_length())
            )
            layouts = [
                *(default_layout._replace(batch_size=size) for size in batch_sizes),
                *(default_layout._replace(device_count=count) for count in device_counts),
            ]
            for layout in layouts:
                yield "pgd", self._create_attack_benchmark(pgd(MAX_STEPS), pgd_threat, layout)
        if "train" in names:
            yield "train", self._measure_training

    def _create_attack_benchmark(
        self, method: AttackMethod, threat: Threat, layout: Layout
    ) -> Callable[[], BenchmarkRow]:
        def measure_attack() -> BenchmarkRow:
            images = _generate_images(BATCHES_PER_DEVICE * layout.device_count * layout.batch_size)
            labels = np.argmax(predict(self._model, images, batch_size=layout.batch_size), axis=1)
            task = make_task(method, self._model, images, labels, threat, None, 0)
            job = Job(
                task,
                Executor(task.model, images.shape[1:], layout, needs_gradient=True),
                len(images),
            )
            result, timings = self._time_calls(
                lambda: job.attack_rows(task, np.arange(len(images)))
            )
            forward_count = int(result.forward_passes.sum())
            backward_count = int(result.backward_passes.sum())
            return self._build_row(timings, layout, forward_count, forward_count + backward_count)

        return measure_attack

    def _measure_training(self) -> BenchmarkRow:
        recipe, config = Recipe(), ModelConfig("resnet", {}, [0.5] * 3, [0.25] * 3)
        images = _generate_images(3 * recipe.batch_size).reshape(3, recipe.batch_size, 32, 32, 3)
        trainer = Trainer(config.build_abstract_network(), recipe, (50_000, 32, 32, 3))
        weights = {
            name: variable[...]
            for name, variable in get_named_variables(config.init_network(0)).items()
        }
        states = [trainer.init_state(weights, None)]
        batches = trainer.shard_batches((images, np.zeros(images.shape[:2], np.int32)))

        def run_steps() -> Any:
            state, loss = trainer.run_steps(states.pop(), *batches, 0, len(images))
            states.append(state)
            return loss

        image_count = len(images) * recipe.batch_size
        device_count = len(trainer.devices)
        layout = Layout(device_count, recipe.batch_size // device_count)
        return self._build_row(self._time_calls(run_steps)[1], layout, image_count, 3 * image_count)

    def _time_calls(self, workload: Callable[[], Any]) -> tuple[Any, BenchmarkRow]:
        """Return the result of `workload`, its compile time and its median warm run time."""
        timings = []
        for _ in range(1 + self._round_count):
            with measure_time() as timing:
                result = jax.block_until_ready(workload())
            timings.append(timing)
        seconds = statistics.median(timing.seconds for timing in timings[1:])
        return result, {"compile_seconds": timings[0].compile_seconds, "seconds": seconds}

    def _build_row(
        self, timings: BenchmarkRow, layout: Layout, forward_count: int, pass_count: int
    ) -> BenchmarkRow:
        """Return a result row. `pass_count` is the compute cost in forward-pass units."""
        device_fraction = count_independent_devices(
            layout.device_count
        ) / count_independent_devices(self._default_layout.device_count)
        return {
            "devices": layout.device_count,
            "batch": layout.batch_size,
            **timings,
            "passes_per_second": forward_count / timings["seconds"],
            "share_of_matmul_rate": pass_count
            * self._flops_per_pass
            / timings["seconds"]
            / (self.matmul_rate * device_fraction),
            "peak_bytes": get_peak_bytes(),
        }


def _choose_threat(method: AttackMethod, epsilon: float) -> Threat:
    """Return a threat model in the first norm that `method` supports.

    Its radius is infinite if `method` is a minimum-norm attack, and `epsilon` otherwise.
    """
    norm = as_stage(as_cascade(method).stages[0]).attack.norms[0]
    return THREATS_BY_NORM[norm](math.inf if is_minimum_norm(method) else epsilon)


def _truncate_steps(method: AttackMethod) -> AttackMethod:
    """Return `method` with at most `MAX_STEPS` steps per stage.

    Successive-halving PGD ("race") and the round count of Carlini-Wagner are unchanged.
    """
    stages = [as_stage(stage) for stage in as_cascade(method).stages]
    truncated_attacks = [
        stage.attack
        if stage.attack.name == "race"
        else stage.attack.replace(steps=min(stage.attack.steps, MAX_STEPS))
        for stage in stages
    ]
    return as_cascade(method).replace(
        stages=[
            stage.replace(attack=attack)
            for stage, attack in zip(stages, truncated_attacks, strict=True)
        ]
    )


def _generate_images(image_count: int) -> np.ndarray:
    sample = load_dataset(SAMPLE_DATASET_NAME).images
    noise = np.random.default_rng(0).integers(-2, 3, (image_count, *sample.shape[1:]))
    return (sample[np.arange(image_count) % len(sample)] + noise).clip(0, 255).astype(np.uint8)
