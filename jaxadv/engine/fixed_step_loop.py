"""The fixed-cost attack loop, which runs every step on every image without early stopping."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxadv.core.tree import select_tree
from jaxadv.engine.forward import Images, create_forward, make_key
from jaxadv.engine.step import (
    SlotState,
    StepConfig,
    Stepper,
    create_step_inputs,
    get_network_mode,
    repeat_body,
)
from jaxadv.engine.task import Task
from jaxadv.runtime.dual_mode import get_namespace, slice_array, take_rows
from jaxadv.runtime.executor import Executor
from jaxadv.runtime.model_handle import ModelHandle
from jaxadv.runtime.network import NetworkMode


def run_fixed_steps(executor: Executor, task: Task) -> Images:
    """Return the final iterate of `task.attack` for each image."""
    return executor.run_function(
        _perturb_batches, StepConfig.from_task(task), task.replace(attack=None, model=None)
    )


def _perturb_batches(executor: Executor, config: StepConfig, task: Task) -> Images:
    if executor.is_traced:
        config, task = lax.stop_gradient((config, task))
    device_count, batch_size, _ = executor.layout
    row_count, inline = len(task.images), executor.prefers_inline
    shared, (rows, _) = task.split_fields(None)
    if not inline:
        shape = (batch_size, *executor.image_shape)
        mode = get_network_mode(config.attack, config.access, task.goals, shape)
        executor.precompile_network(mode, has_gradient=config.attack.uses_gradient)

    def perturb_rows(indices: Any) -> Images:
        batch = rows if indices is None else take_rows(rows, indices)
        return executor.bind_function(
            _perturb_batch, (config, shared), batch, inline=inline, effort="full"
        )()

    size = device_count * batch_size
    if row_count == size and device_count == 1:
        return perturb_rows(None)
    batches = np.arange(-(-row_count // size) * size).reshape(-1, size)
    if executor.is_traced:
        return lax.map(perturb_rows, batches).reshape(-1, *executor.image_shape)[:row_count]
    points = list(map(perturb_rows, batches))
    is_on_accelerator = jax.default_backend() != "cpu" and device_count == 1
    return slice_array(
        (jnp if is_on_accelerator else get_namespace()).concatenate(points), np.s_[:row_count]
    )


def _perturb_batch(
    handle: ModelHandle, shared: tuple[StepConfig, Task], rows: Task, _: None
) -> Images:
    config, task = shared[0], shared[1].join_fields(rows)
    batch_size, attack = len(task.images), config.attack
    # Dead-code elimination removes this pass unless the attack reads `clean_logits`.
    clean_forward, key = (
        create_forward(handle, NetworkMode(task.images.shape)),
        make_key(config.seed, 0),
    )
    clean_logits = clean_forward(task.images, key, task.goals, jnp.ones(batch_size, bool))[1]
    stepper = Stepper(config, create_step_inputs(task.replace(clean=clean_logits), attack.roams))
    forward, indices = (
        stepper.create_forward(handle, batch_size),
        jnp.arange(batch_size, dtype=jnp.int32),
    )

    def take_step(_: Array, slots: SlotState) -> SlotState:
        return stepper.advance_attempts(slots, stepper.evaluate_points(forward, slots).observation)

    def run_attempt(restart: Array | int) -> SlotState:
        slots = stepper.begin_attempts(indices, jnp.full_like(indices, restart))
        return repeat_body(attack.steps, take_step, slots)

    def keep_lowest_loss(restart: Array, best: tuple[Images, Array]) -> tuple[Images, Array]:
        last = stepper.evaluate_points(forward, run_attempt(restart)).observation
        return jax.vmap(select_tree)(last.loss < best[1], (last.shown, last.loss), best)

    if stepper.attempt_count == 1:
        return stepper.render_points(run_attempt(0))
    no_best = task.images, jnp.full(batch_size, jnp.inf, jnp.float32)
    return repeat_body(stepper.attempt_count, keep_lowest_loss, no_best)[0]
