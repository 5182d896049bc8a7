"""The loop over a search's steps: on the host, or as a `while_loop` under the caller's trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, PyTree

from jaxadv.core.attack import Attack
from jaxadv.engine.forward import Active
from jaxadv.engine.loop_plan import NARROWING_FACTOR, LoopPlan, LoopPlanner, LoopStatus
from jaxadv.engine.selection import MinimumNorm, Selection
from jaxadv.engine.slots import (
    Schedule,
    SearchResult,
    SearchState,
    SlotScheduler,
    count_remaining,
    create_schedule,
    init_search_result,
    keep_slots,
)
from jaxadv.engine.step import (
    SlotState,
    StepConfig,
    StepInputs,
    Stepper,
    count_step_passes,
    create_step_inputs,
    get_network_mode,
)
from jaxadv.engine.task import Task
from jaxadv.progress import report_count
from jaxadv.runtime.devices import put_shards
from jaxadv.runtime.dual_mode import take_rows
from jaxadv.runtime.executor import BoundFunction, Executor
from jaxadv.runtime.model_handle import ModelHandle
from jaxadv.runtime.model_inspection import get_cost

# Under a trace, the minimum batch size for which a second loop with a smaller batch is compiled.
MIN_NARROWED_BATCH_SIZE = 24

_Constants = tuple[StepInputs, Schedule]
# For each device: the counts of occupied slots, queued images, and steps in this call.
_Counts = Int[Array, "devices 3"]


def run_search(
    executor: Executor, task: Task, active: Active, selection: Selection
) -> SearchResult:
    """Attack the `active` rows. In an eager call, all fields except `images` are NumPy arrays."""
    if not len(active):
        return init_search_result(task)
    arguments = StepConfig.from_task(task), task.replace(attack=None, model=None), active
    if executor.is_traced:
        return executor.run_function(_search_traced, *arguments, static=(selection,))
    return _HostSearch(executor, *arguments, selection).run_loop()


def _search_traced(
    executor: Executor, config: StepConfig, task: Task, active: Active, selection: Selection
) -> SearchResult:
    constants, result = _init_search(None, *task.split_fields(active), None, config.attack.roams)
    batch_sizes = [executor.layout.batch_size]
    if batch_sizes[0] >= MIN_NARROWED_BATCH_SIZE and selection.stops_at_success:
        batch_sizes.append(batch_sizes[0] // NARROWING_FACTOR)
    slot_count = _count_slots(selection, batch_sizes[0], len(active))
    state = _create_empty_state(config, constants[0], result, slot_count, 1)
    for batch_size, next_size in zip(batch_sizes, [*batch_sizes[1:], 0], strict=True):
        limits = config, np.iinfo(np.int32).max, next_size
        state = executor.bind_function(_run_steps, limits, constants, selection, batch_size)(state)[
            0
        ]
        state = _narrow_slots(None, None, None, state, next_size) if next_size else state
    return state.result


class _HostSearch:
    """Dispatches search steps from the host, and switches programs as `LoopPlanner` decides."""

    def __init__(
        self,
        executor: Executor,
        config: StepConfig,
        task: Task,
        active: Active,
        selection: Selection,
    ) -> None:
        self._executor, self._config, self._selection = executor, config, selection
        self._device_count = device_count = executor.layout.device_count
        self._row_count, self._active_count = len(active), int(np.sum(active))
        shared, rows = task.split_fields(active)
        if device_count > 1:
            self._rows = _shard_round_robin(np.asarray(active), device_count)
            rows = take_rows(rows[0], self._rows), np.append(active, False)[self._rows]
        init = executor.bind_function(
            _init_search, shared, rows, config.attack.roams, effort="least"
        )
        self._constants, self._initial_result = init()
        attack, goals = config.attack, task.goals
        self._planner = LoopPlanner(
            get_cost(executor.model, task.images.shape),
            executor.layout,
            is_on_host=config.traits.has_host_callback,
            passes_per_step=sum(count_step_passes(attack, config.traits)),
            max_image_steps=(attack.steps + 1)
            * attack.attempts(goals.rivals(config.traits.class_count)),
            ends_early=type(attack).finished is not Attack.finished,
            repeated_rows=executor.repeat_count * self._row_count // device_count,
        )

    def run_loop(self) -> SearchResult:
        shard_size = -(-self._active_count // self._device_count)
        status = LoopStatus(shard_size, shard_size, 0, 0)
        plan = self._planner.choose_plan(None, status)
        slot_count = _count_slots(
            self._selection, plan.batch_size, self._row_count // self._device_count
        )
        state = _create_empty_state(
            self._config, self._constants[0], self._initial_result, slot_count, self._device_count
        )
        run_steps, state = self._bind_steps(plan, put_shards(state, self._device_count))
        unread_counts: list[_Counts] = []
        report_count(0, self._active_count)
        while status.remaining_count:
            while len(unread_counts) < self._planner.count_calls_ahead(plan, status):
                state, counts = run_steps(state)
                unread_counts.append(counts)
            counts = np.asarray(unread_counts.pop(0))
            report_count(self._active_count - int(counts[:, :2].sum()), self._active_count)
            status = status.add_counts(counts)
            if (
                status.remaining_count
                and (new_plan := self._planner.choose_plan(plan, status)) != plan
            ):
                if new_plan.batch_size < plan.batch_size:
                    arguments = None, None, new_plan.batch_size
                    state = self._executor.bind_function(
                        _narrow_slots, *arguments, state=state, effort="least"
                    )(state)
                run_steps, state = self._bind_steps(plan := new_plan, state)
        return self._collect_result(state.result)

    def _bind_steps(self, plan: LoopPlan, state: SearchState) -> tuple[BoundFunction, SearchState]:
        """Return the compiled step function for `plan`, and `state` cast to its output dtypes."""
        config, inputs = self._config, self._constants[0]
        if not plan.inline_steps:
            shape = (plan.batch_size, *inputs.images.shape[1:])
            mode = get_network_mode(config.attack, config.access, inputs.goals, shape)
            self._executor.precompile_network(mode, has_gradient=config.attack.uses_gradient)
        run_steps = self._executor.bind_function(
            _run_steps if plan.inline_steps else _run_step,
            (config, plan.inline_steps, 0),
            self._constants,
            self._selection,
            plan.batch_size,
            state=state,
            donated=SearchState(False, False, False, True),  # type: ignore[arg-type]
            inline=bool(plan.inline_steps),
        )
        # As in `lax.while_loop`, `update` may promote the dtype of a Python scalar from `init`.
        pairs = jax.tree.map(lambda a, b: a.dtype == b.dtype, state, types := run_steps.types[0])
        if all(jax.tree.leaves(pairs)):
            return run_steps, state
        return self._bind_steps(plan, jax.tree.map(lambda a, b: a.astype(b.dtype), state, types))

    def _collect_result(self, result: SearchResult) -> SearchResult:
        if self._device_count == 1:
            return jax.tree.map(lambda v: v if v is result.images else np.asarray(v), result)
        indices = np.argsort(self._rows, stable=True)[: self._row_count]
        return jax.tree.map(lambda values: np.asarray(values)[indices], result)


def _shard_round_robin(active: np.ndarray, device_count: int) -> Int[np.ndarray, " rows"]:
    """Return row indices in shard order, with the `active` rows assigned round-robin to devices.

    The indices are padded with `len(active)` to a multiple of `device_count`.
    """
    rows = np.argsort(~active, stable=True)
    rows = np.pad(rows, (0, -len(rows) % device_count), constant_values=len(rows))
    return rows.reshape(-1, device_count).T.ravel()


def _count_slots(selection: Selection, batch_size: int, row_count: int) -> int:
    """Return `batch_size`, doubled if `SlotScheduler` needs spare slots for a remainder batch."""
    return batch_size * (
        2 if isinstance(selection, MinimumNorm) and row_count > batch_size > 1 else 1
    )


def _create_empty_state(
    config: StepConfig, inputs: StepInputs, result: SearchResult, slot_count: int, device_count: int
) -> SearchState:
    zeros: Any = np.zeros(slot_count * device_count, np.int32)
    types = _begin_attempts.eval_shape(config, jax.tree.map(_get_shape_dtype, inputs), zeros)
    slots = jax.tree.map(_create_zeros, types)
    slots = slots._replace(row=zeros + len(result.score) // device_count)
    return SearchState(slots, zeros, zeros[:device_count], result)


def _create_zeros(leaf: jax.ShapeDtypeStruct) -> Any:
    """Return zeros like `leaf`, as a NumPy array to avoid compilation.

    If `leaf` is a PRNG key or is weakly typed, return a JAX array.
    """
    needs_jax = leaf.weak_type or jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
    return jnp.zeros_like(leaf) if needs_jax else np.zeros(leaf.shape, leaf.dtype)


def _get_shape_dtype(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@jax.jit  # used only to cache the trace for `eval_shape`
def _begin_attempts(config: StepConfig, inputs: StepInputs, zeros: Array) -> SlotState:
    return Stepper(config, inputs).begin_attempts(zeros, zeros)


# The functions below run on each device; `Executor.bind_function` describes their arguments.


def _init_search(
    _: ModelHandle | None, shared: Task, rows: tuple[Task, Active], __: None, roams: bool
) -> tuple[_Constants, SearchResult]:
    task = shared.join_fields(rows[0])
    return (create_step_inputs(task, roams), create_schedule(task, rows[1])), init_search_result(
        task
    )


def _narrow_slots(_: Any, __: None, ___: None, state: SearchState, slot_count: int) -> SearchState:
    return keep_slots(state, jnp.argsort(state.slots.row == len(state.result.score))[:slot_count])


def _create_step(
    handle: ModelHandle,
    config: StepConfig,
    constants: _Constants,
    selection: Selection,
    batch_size: int,
) -> Callable[[SearchState], SearchState]:
    stepper = Stepper(config, constants[0])
    forward = stepper.create_forward(handle, batch_size)
    return SlotScheduler(stepper, forward, selection, constants[1], batch_size).run_step


def _run_step(
    handle: ModelHandle, shared: PyTree, constants: _Constants, state: SearchState, *static: Any
) -> tuple[SearchState, _Counts]:
    state = _create_step(handle, shared[0], constants, *static)(state)
    return state, jnp.array([[*count_remaining(constants[1], state), 1]])


def _run_steps(
    handle: ModelHandle, shared: PyTree, constants: _Constants, state: SearchState, *static: Any
) -> tuple[SearchState, _Counts]:
    """Advance `state` by at most `max_steps` steps, or until at most `final_count` images remain.

    Both limits are in `shared`. Return the new state and the `_Counts` of this device.
    """
    config, max_steps, final_count = shared
    run_step = _create_step(handle, config, constants, *static)
    step_count, state = lax.while_loop(
        lambda loop: (
            (loop[0] < max_steps) & (sum(count_remaining(constants[1], loop[1])) > final_count)
        ),
        lambda loop: (loop[0] + 1, run_step(loop[1])),
        (jnp.int32(0), state),
    )
    return state, jnp.array([[*count_remaining(constants[1], state), step_count]])
