"""Measure the input gradients per second of one model in a PGD loop."""

import math
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxadv.attacks.descent import pgd
from jaxadv.core.attack import Precision
from jaxadv.core.model import Model
from jaxadv.core.threat import Linf
from jaxadv.engine.api import perturb
from jaxadv.models.adapters import as_ensemble
from jaxadv.runtime.executor import create_executor

EPSILON = 0.03


class GradientTimer:
    """A timer for `run_steps(step_count)`, where a step computes `image_count` input gradients.

    Attributes:
        compile_seconds: The duration of the first call minus that of the second.
        overhead_seconds: The overhead of each later call, excluding its steps.
    """

    def __init__(
        self,
        run_steps: Callable[[int], object],
        image_count: int,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._run_steps, self.image_count = run_steps, image_count
        self._clock = clock or time.perf_counter
        cold_seconds, warm_seconds = self._time_steps(1), self._time_steps(1)
        self.compile_seconds, self.overhead_seconds = max(cold_seconds - warm_seconds, 0), 0.0
        self._step_seconds = warm_seconds

    def measure_rate(self, seconds: float) -> float:
        """Return the gradients per second, from two calls about `seconds` apart in duration."""
        step_count = max(math.ceil(seconds / self._step_seconds), 2)
        short_seconds, long_seconds = self._time_steps(1), self._time_steps(1 + step_count)
        # Retry with more steps if variance in the call overhead would dominate the measurement.
        if long_seconds < 2 * short_seconds:
            self._step_seconds /= 2
            return self.measure_rate(seconds)
        self._step_seconds = (long_seconds - short_seconds) / step_count
        self.overhead_seconds = max(short_seconds - self._step_seconds, 0)
        return self.image_count / self._step_seconds

    def _time_steps(self, step_count: int) -> float:
        start_time = self._clock()
        self._run_steps(step_count)
        return self._clock() - start_time


def create_jaxadv_timer(
    model: Model,
    shape: tuple[int, ...],
    precision: Precision = "float32",
    clock: Callable[[], float] | None = None,
) -> GradientTimer:
    """Return a timer for `perturb` on random images of `shape`, at the default batch size."""

    def run_steps(step_count: int) -> None:
        attack = pgd(step_count, random_start=False).replace(precision=precision)
        arguments = model, images, np.zeros(len(images), int), Linf(EPSILON)
        jax.block_until_ready(perturb(attack, *arguments, batch_size=layout.batch_size))

    layout = create_executor(as_ensemble(model), (2**20, *shape)).layout
    image_count = layout.device_count * layout.batch_size
    images = np.random.default_rng(0).random((image_count, *shape), np.float32)
    return GradientTimer(run_steps, image_count, clock)
