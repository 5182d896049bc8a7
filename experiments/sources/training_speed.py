"""Time a step of adversarial training, or a complete `jaxadv train`, against PyTorch."""

import dataclasses
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.commands import run_command
from experiments.common.metrics import compute_accuracy
from experiments.common.results import save_row
from experiments.common.timing import measure_call, measure_median_seconds, measure_seconds
from experiments.common.torch_training import create_torch_step
from experiments.common.torch_worker import start_worker
from jaxadv.benchmark.torch_baseline import LAYOUTS
from jaxadv.models.variables import get_named_variables
from jaxadv.training.dataset_statistics import compute_dataset_statistics
from jaxadv.training.networks import create_builtin_network
from jaxadv.training.trainer import Trainer

IS_CPU = jax.default_backend() == "cpu"
# CPU time is nearly independent of other processes on the machine.
CLOCK = time.process_time if IS_CPU else time.perf_counter


def create_jaxadv_step(recipe, batch):
    """Return a function that runs one step of `ja.train` on `batch`, and the parameter count."""
    trainable = create_builtin_network(recipe, compute_dataset_statistics(batch, recipe), None)
    trainer = Trainer(trainable.network, recipe, (50_000, *batch.images.shape[1:]))
    states = [trainer.init_state(trainable.get_weights(), None)]
    device_batch = trainer.shard_batches((batch.images[None], batch.labels[None]))

    def run_step():
        state, _ = trainer.run_steps(states.pop(), *device_batch, 0, 1)
        states.append(jax.block_until_ready(state))

    parameter_count = sum(
        variable.size
        for variable in get_named_variables(trainable.network).values()
        if isinstance(variable, nnx.Param)
    )
    return run_step, parameter_count


def measure_adversarial_step(architecture, batch, round_count):
    """Time PGD-10 plus one Adam step of `architecture` on `batch`, in jaxadv and eager PyTorch.

    Each time is the median of `round_count` rounds. "ratio" is PyTorch's minimum time over the
    memory formats in `LAYOUTS`, divided by jaxadv's time.
    """
    recipe = ja.Recipe(adversary="pgd", architecture=architecture, batch_size=len(batch))
    step_fns, device = {}, "cpu" if IS_CPU else "cuda"
    step_fns["jaxadv"], parameter_count = create_jaxadv_step(recipe, batch)
    for layout in LAYOUTS:
        step_fns[layout], torch_parameter_count = create_torch_step(
            recipe, batch.images, batch.labels, layout, device
        )
        assert torch_parameter_count == parameter_count
    warmup_seconds = {name: measure_seconds(step_fn, CLOCK) for name, step_fn in step_fns.items()}
    seconds = measure_median_seconds(step_fns, round_count, CLOCK)
    return {
        "parameters": parameter_count,
        "batch_size": len(batch),
        "rounds": round_count,
        "clock": CLOCK.__name__,
        "seconds": seconds,
        "compile_seconds": warmup_seconds["jaxadv"] - seconds["jaxadv"],
        "ratio": min(map(seconds.get, LAYOUTS)) / seconds["jaxadv"],
    }


def measure_jaxadv_run(python, dataset_name, test_set):
    """Time `jaxadv train` in a new `python` process, with the compile cache disabled.

    Return the row name and the metrics.
    """
    jax_version = subprocess.check_output(
        [python, "-c", "import jax; print(jax.__version__)"], text=True
    )
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = "train", "--data", dataset_name, "--out", output_directory
        usage = run_command(*arguments, python=python, JAX_ENABLE_COMPILATION_CACHE="false")
        model = ja.load_model(output_directory)
        accuracy = compute_accuracy(model, test_set.images, test_set.labels)
    return f"jaxadv on JAX {jax_version.strip()}", {**usage, "accuracy": accuracy}


def measure_torch_run(training_set, test_set):
    """Time the default `ja.Recipe` on `training_set` in PyTorch; return the row name and metrics.

    Accuracy is measured on `test_set`. Training uses the memory format in `LAYOUTS` with the
    highest throughput. The time excludes interpreter startup, and PyTorch writes no checkpoints.
    """
    with tempfile.TemporaryDirectory() as directory, start_worker() as (version, call_worker):
        npz_path = Path(directory, "data.npz")
        np.savez(
            npz_path,
            images=training_set.images,
            labels=training_set.labels,
            test_images=test_set.images,
            test_labels=test_set.labels,
        )

        def measure_best_throughput(layout):
            return max(call_worker("measure_throughput", layout, 256, 5) for _ in range(3))

        layout, recipe = max(LAYOUTS, key=measure_best_throughput), dataclasses.asdict(ja.Recipe())
        accuracy, seconds = measure_call(
            lambda: call_worker("train_resnet18", str(npz_path), layout, recipe)
        )
    return f"PyTorch {version}", {"seconds": seconds, "accuracy": accuracy, "layout": layout}


def main():
    """Write training_step.json, or training_speed.json if --whole-run is set."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--architectures", nargs="+", default=["resnet18", "wrn-16-4"])
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--whole-run", action="store_true", help="time the default recipe")
    parser.add_argument(
        "--pythons",
        nargs="+",
        default=[sys.executable],
        help="jaxadv's interpreters for --whole-run; PyTorch runs after the first",
    )
    args = parser.parse_args()
    training_set, test_set = (ja.load_dataset(args.data, split) for split in ("train", "test"))
    if not args.whole_run:
        for architecture in args.architectures:
            batch = training_set[: args.batch_size]
            row = measure_adversarial_step(architecture, batch, args.rounds)
            save_row("training_step", architecture, row, ["torch"])
        return
    save_row("training_speed", *measure_jaxadv_run(args.pythons[0], args.data, test_set))
    save_row("training_speed", *measure_torch_run(training_set, test_set))
    for python in args.pythons[1:]:
        save_row("training_speed", *measure_jaxadv_run(python, args.data, test_set))


if __name__ == "__main__":
    main()
