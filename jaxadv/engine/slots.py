"""Slot scheduling: when an image's search finishes, the next queued image takes its slot."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxadv.core.tree import select_tree
from jaxadv.engine.forward import Active, Forward, Images
from jaxadv.engine.selection import Selection, StepCandidate
from jaxadv.engine.step import Evaluation, Rows, SlotState, Stepper
from jaxadv.engine.task import Task
from jaxadv.runtime.dual_mode import take_rows

# The `masking_flags` value of an attack that runs no gradient check.
UNCHECKED = -1


class SearchResult(NamedTuple):
    """The best candidate so far for each image, and the counters of its search."""

    images: Images  # the best candidate, or the final iterate if there is no candidate
    score: Float[Array, " n"]  # from `Selection.score_candidate`; infinite without a candidate
    margin: Float[Array, " n"]  # the minimum margin, or the final margin if `is_diagnostic`
    first_margin: Float[Array, " n"]
    steps: Int[Array, " n"]
    nonfinite_gradients: Int[Array, " n"]
    zero_gradients: Int[Array, " n"]
    masking_flags: Int[Array, " n"]
    parameters: Float[Array, "n parameters"] | None  # the candidate's threat parameters, if any

    @property
    def has_candidate(self) -> Active:
        return self.score < np.inf


class Schedule(NamedTuple):
    """The row order and the step budgets of a search.

    `queue` lists the active rows, padded with the row count. `step_budgets` is each image's maximum
    step count, summed over all attempts.
    """

    queue: Int[Array, " queued"]
    step_budgets: Int[Array, " n"] | None


class SearchState(NamedTuple):
    """The search state of one device. A slot with `step == 0` begins a new attempt."""

    slots: SlotState
    consecutive_successes: Int[Array, " slots"]
    queue_index: Int[Array, " 1"]
    result: SearchResult


def create_schedule(task: Task, active: Active) -> Schedule:
    """Queue the `active` rows of `task` by descending clean margin.

    In this order, long searches start first.
    """
    margins = jax.vmap(lambda goal, members: jax.vmap(goal.margin)(members).max())
    order = jnp.lexsort((-margins(task.goals, task.clean), ~active))
    queue = jnp.where(active[order], order, len(active)).astype(jnp.int32)
    return Schedule(jnp.append(queue, jnp.int32(len(active))), task.queries)


def init_search_result(task: Task) -> SearchResult:
    """Return the initial `SearchResult` for `task`."""
    zeros, infinite = (
        jnp.zeros(len(task.images), jnp.int32),
        jnp.full(len(task.images), np.inf, "f4"),
    )
    parameters = jax.tree.map(jnp.asarray, create_blank_parameters(task))
    # Copy each field, because the step function donates the buffers.
    fields = task.images, infinite, infinite, infinite, zeros, zeros, zeros, zeros + UNCHECKED
    return SearchResult._make([*map(jnp.copy, fields), parameters])


def create_blank_parameters(task: Task) -> Any:
    """Return NaN for each image and parameter of `task.threat`, such as a patch's position.

    Return None if the threat has no parameters.
    """
    count = len(task.threat.parameter_names)
    return np.full((len(task.images), count), np.nan, np.float32) if count else None


def count_remaining(schedule: Schedule, state: SearchState) -> tuple[Array, Array]:
    """Return the number of occupied slots in `state` and of images still queued in `schedule`."""
    row_count = len(state.result.score)
    queued_count = jnp.sum(schedule.queue < row_count) - state.queue_index[0]
    return jnp.sum(state.slots.row < row_count), queued_count


def keep_slots(state: SearchState, indices: Rows) -> SearchState:
    """Return `state` with only the slots at `indices`."""
    slots, successes = take_rows((state.slots, state.consecutive_successes), indices)
    return state._replace(slots=slots, consecutive_successes=successes)


class SlotScheduler(NamedTuple):
    """Assigns queued images to slots, and runs attack steps on `batch_size` slots at a time.

    If all images need the same step count, the state may have `2 * batch_size` slots. The remainder
    images then share the first batch round-robin, which avoids a partly empty final batch.
    """

    stepper: Stepper
    forward: Forward
    selection: Selection
    schedule: Schedule
    batch_size: int

    def run_step(self, state: SearchState) -> SearchState:
        """Fill the empty slots of `state` from the queue, and take one attack step."""
        state = self._fill_slots(state)
        if len(state.slots.row) == self.batch_size:
            return self._step_slots(state)
        row, restart, step = state.slots[:3]
        steps_taken = restart * (self.stepper.attack.steps + 1.0) + step
        is_busy = row < len(state.result.score)
        indices = jnp.argsort(jnp.where(is_busy, steps_taken, jnp.inf))[: self.batch_size]
        stepped = self._step_slots(keep_slots(state, indices))
        slots = jax.tree.map(lambda old, new: old.at[indices].set(new), state.slots, stepped.slots)
        return state._replace(slots=slots, result=stepped.result)

    def _fill_slots(self, state: SearchState) -> SearchState:
        row_count, queue, row = len(state.result.score), self.schedule.queue, state.slots.row
        is_open = row == row_count
        if (
            len(row) > self.batch_size
        ):  # slots beyond `batch_size` are filled only in the first step
            spare_count = (state.queue_index[0] == 0) * (
                jnp.sum(queue < row_count) % self.batch_size
            )
            is_open &= jnp.arange(len(row)) < self.batch_size + spare_count
        next_rows = queue.at[state.queue_index + jnp.cumsum(is_open) - 1].get(mode="clip")
        queue_index = state.queue_index + jnp.sum(
            is_open & (next_rows < row_count), dtype=jnp.int32
        )
        slots = state.slots._replace(row=jnp.where(is_open, next_rows, row))
        return state._replace(slots=slots, queue_index=queue_index)

    def _step_slots(self, state: SearchState) -> SearchState:
        stepper, attack, row_count = self.stepper, self.stepper.attack, len(state.result.score)
        slots = self._begin_new_attempts(state.slots)
        evaluation = stepper.evaluate_points(self.forward, slots)
        successes = jnp.where(evaluation.success, state.consecutive_successes + 1, 0)
        is_search_finished = self.selection.is_search_finished(successes)
        if (budgets := self.schedule.step_budgets) is not None:
            is_search_finished |= state.result.steps[slots.row] + 1 >= budgets[slots.row]

        advanced = stepper.advance_attempts(slots, evaluation.observation)
        is_attempt_finished = jax.vmap(attack.finished, axis_size=self.batch_size)(
            advanced.attack_state
        )
        is_last = (slots.row < row_count) & (
            is_search_finished | is_attempt_finished | (slots.step >= attack.steps)
        )
        is_freed = is_last & (is_search_finished | (slots.restart + 1 >= stepper.attempt_count))
        result = self._update_result(state.result, advanced, evaluation, is_last)
        slots = advanced._replace(
            row=jnp.where(is_freed, row_count, slots.row),
            restart=jnp.where(is_freed, 0, slots.restart + is_last),
            step=jnp.where(is_last, 0, advanced.step),
        )
        return SearchState(slots, jnp.where(is_last, 0, successes), state.queue_index, result)

    def _begin_new_attempts(self, slots: SlotState) -> SlotState:
        is_new = slots.step == 0

        def begin_attempts() -> SlotState:
            new_slots = self.stepper.begin_attempts(slots.row, slots.restart)
            return jax.vmap(select_tree)(is_new, new_slots, slots)

        return lax.cond(is_new.any(), begin_attempts, lambda: slots)

    def _update_result(
        self,
        result: SearchResult,
        slots: SlotState,
        evaluation: Evaluation,
        is_last: Bool[Array, " batch"],
    ) -> SearchResult:
        """Merge this step into `result`. Empty slots have out-of-bounds rows, which are dropped."""
        attack, observation, rows = self.stepper.attack, evaluation.observation, slots.row
        regions, row_count = self.stepper.get_regions(rows), len(result.score)
        measure_size = functools.partial(
            jax.vmap(attack.size), observation.shown - regions.image, regions
        )
        candidate = StepCandidate(
            evaluation.success, evaluation.margin, observation.loss, measure_size, is_last
        )
        score = self.selection.score_candidate(candidate)
        # Without a candidate, keep the final iterate, which a warm-up stage passes on as `starts`.
        is_eligible = (score < jnp.inf) | (is_last & (not attack.roams))
        improved_rows = jnp.where(is_eligible & (score <= result.score[rows]), rows, row_count)
        parameters = result.parameters
        if parameters is not None:
            new_parameters = jax.vmap(type(regions).get_parameters)(regions, observation.point)
            parameters = parameters.at[improved_rows].set(new_parameters, mode="drop")

        needs_gradient = (
            attack.uses_gradient & ~observation.fooled & regions.weights.any(axis=(1, 2, 3))
        )
        has_zero_gradient = needs_gradient & ~observation.gradient.any(axis=(1, 2, 3))
        flags = jax.vmap(attack.doubt, axis_size=len(rows))(slots.attack_state)
        margins = result.margin.at[rows]
        update_margins = margins.set if self.selection.is_diagnostic else margins.min
        first_rows = jnp.where(result.steps[rows] > 0, row_count, rows)
        return SearchResult(
            result.images.at[improved_rows].set(observation.shown, mode="drop"),
            result.score.at[improved_rows].set(score, mode="drop"),
            update_margins(evaluation.margin, mode="drop"),
            result.first_margin.at[first_rows].set(evaluation.margin, mode="drop"),
            result.steps.at[rows].add(1, mode="drop"),
            result.nonfinite_gradients.at[rows].add(~evaluation.has_finite_gradient, mode="drop"),
            result.zero_gradients.at[rows].add(has_zero_gradient, mode="drop"),
            result.masking_flags
            if flags is None
            else result.masking_flags.at[rows].set(flags, mode="drop"),
            parameters,
        )
