"""Decide when a host-driven search should compile a specialized loop.

A search starts with the model's shared programs. A long search can amortize two specializations:
a smaller batch for the last images, and a loop with the model inlined if dispatch time dominates.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxadv.runtime.cost import ATTACK_COMPILE_SECONDS, ModelCost
from jaxadv.runtime.devices import Layout

NARROWING_FACTOR = 4
# The interval at which an inlined loop returns to the host, to report progress and handle Ctrl-C.
INLINE_CALL_SECONDS = 1.0
# The expected fraction of `attack.steps` that runs on an unfinished image.
EXPECTED_STEP_FRACTION = 0.75
# The fraction of searches whose attack has not been compiled for an earlier model.
UNCACHED_FRACTION = 0.75


class LoopPlan(NamedTuple):
    """A loop variant. `inline_steps` limits the steps per inlined call; 0 disables inlining."""

    batch_size: int
    inline_steps: int


class LoopStatus(NamedTuple):
    """A search's progress on its busiest device.

    Attributes:
        image_count: The number of images to search.
        remaining_count: The number of images that are in a slot or still queued.
        step_count: The number of steps so far.
        tail_step_count: The number of steps since the queue became empty.
    """

    image_count: int
    remaining_count: int
    step_count: int
    tail_step_count: int

    def add_counts(self, counts: Int[np.ndarray, "devices 3"]) -> "LoopStatus":
        """Return the status after one call of the step function.

        `counts` contains each device's occupied slot count, queue length and step count.
        """
        _, queued_count, step_count = counts.max(axis=0).tolist()
        return LoopStatus(
            self.image_count,
            int(counts[:, :2].sum(axis=1).max()),
            self.step_count + step_count,
            0 if queued_count else self.tail_step_count + step_count,
        )


class LoopPlanner(NamedTuple):
    """Chooses the `LoopPlan` of one search.

    `max_image_steps` is the maximum step count per image, summed over all attempts. If `ends_early`
    is true, most images stop well below that count. `repeated_rows` is one device's row count over
    all expected calls, or 0 for a single call.
    """

    cost: ModelCost
    layout: Layout
    is_on_host: bool
    passes_per_step: int
    max_image_steps: int
    ends_early: bool
    repeated_rows: int = 0

    def choose_plan(self, current: LoopPlan | None, status: LoopStatus) -> LoopPlan:
        """Return the plan with the lowest expected processor time for the search in `status`.

        The time includes compilation. `current` is the running plan, or None before the first step.
        """
        is_start, base_size = current is None, self.layout.batch_size
        # Before the first step, every plan must compile the attack unless it is cached, so subtract
        # the expected attack compile time from the cost of changing the plan.
        compile_seconds = (
            self.cost.compile_seconds - is_start * UNCACHED_FRACTION * ATTACK_COMPILE_SECONDS
        )

        def estimate_run_seconds(plan: LoopPlan, status: LoopStatus) -> float:
            step_seconds = self._estimate_step_seconds(plan.batch_size, bool(plan.inline_steps))
            return (
                self.layout.device_count
                * self._estimate_remaining_steps(plan.batch_size, status)
                * step_seconds
            )

        current = current or LoopPlan(base_size, 0)
        if is_start and self.repeated_rows and self._can_inline(base_size):
            # Ignore the active row count, so that a different epsilon selects the same plan.
            inline, all_rows = (
                self._create_inline_plan(base_size),
                LoopStatus(1, self.repeated_rows, 0, 0),
            )
            if (
                estimate_run_seconds(current, all_rows) - estimate_run_seconds(inline, all_rows)
                > compile_seconds
            ):
                return inline
        # After the first step, the batch can shrink only if all remaining images fit in it.
        narrow_size = max(base_size // NARROWING_FACTOR, 1)
        batch_sizes = [
            current.batch_size,
            *[narrow_size] * (is_start or status.remaining_count <= narrow_size),
        ]
        plans = [LoopPlan(size, 0) for size in batch_sizes]
        plans += [self._create_inline_plan(size) for size in batch_sizes if self._can_inline(size)]
        return min(
            [current, *plans],
            key=lambda plan: (
                (plan != current) * compile_seconds + estimate_run_seconds(plan, status)
            ),
        )

    def count_calls_ahead(self, plan: LoopPlan, status: LoopStatus) -> int:
        """Return how many calls of `plan` to dispatch before reading the oldest call's counts.

        Two pending calls keep the devices busy, but may run one unnecessary step.
        """
        is_last_step = status.tail_step_count + 1 >= self.max_image_steps
        return 1 if self.is_on_host or plan.inline_steps or is_last_step else 2

    def _can_inline(self, batch_size: int) -> bool:
        """Return whether dispatch overhead at `batch_size` exceeds weight preprocessing time."""
        return not self.is_on_host and self.cost.is_dispatch_bound(
            batch_size, self.layout.device_count
        )

    def _create_inline_plan(self, batch_size: int) -> LoopPlan:
        step_seconds = self._estimate_step_seconds(batch_size, inline=True)
        return LoopPlan(batch_size, int(INLINE_CALL_SECONDS / step_seconds) + 1)

    def _estimate_step_seconds(self, batch_size: int, inline: bool) -> float:
        pass_seconds = self.cost.estimate_pass_seconds(batch_size, self.layout.device_count, inline)
        return self.passes_per_step * pass_seconds

    def _estimate_remaining_steps(self, batch_size: int, status: LoopStatus) -> float:
        if not self.ends_early:
            max_steps = math.ceil(status.remaining_count / batch_size) * self.max_image_steps
            return EXPECTED_STEP_FRACTION * max(max_steps - status.tail_step_count, 0)
        # Extrapolate `step_count` to the queued images, and expect the final batch to need
        # another `tail_step_count` steps.
        queued_count = max(status.remaining_count - batch_size, 0)
        started_count = max(status.image_count - queued_count, 1)
        return status.step_count * queued_count / started_count + status.tail_step_count
