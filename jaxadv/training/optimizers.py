"""Optimizers, the learning rate schedule, and weight averaging."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import PyTree

from jaxadv.core.validation import is_key
from jaxadv.errors import InputError
from jaxadv.training.recipe import Recipe

WARMUP_FRACTION = 0.3


def create_one_cycle_schedule(peak_value: float, step_count: int) -> optax.Schedule:
    """Return a per-step schedule that warms up from `peak_value / 25`, then decays to about 0."""
    # Use at least 4 steps, because Optax divides by the length of each phase of the schedule.
    return optax.cosine_onecycle_schedule(max(step_count, 4), peak_value, pct_start=WARMUP_FRACTION)


def create_optimizer(recipe: Recipe, step_count: int) -> optax.GradientTransformation:
    """Create `recipe.optimizer` for a run of `step_count` steps."""
    spec, schedule = recipe.optimizer, create_one_cycle_schedule(recipe.learning_rate, step_count)
    if spec == "adam":
        return optax.adamw(schedule, weight_decay=recipe.weight_decay, mask=_get_kernel_mask)
    if spec == "sgd":
        decay = optax.add_decayed_weights(recipe.weight_decay, _get_kernel_mask)
        return optax.chain(decay, optax.sgd(schedule, recipe.momentum, nesterov=True))
    if spec == "muon":
        # `consistent_rms` matches Adam's update RMS, so that Muon can use Adam's hyperparameters.
        return optax.contrib.muon(
            schedule,
            weight_decay=recipe.weight_decay,
            muon_weight_dimension_numbers=functools.partial(jax.tree.map, _get_muon_dimensions),
            consistent_rms=0.2,
        )
    optimizer = spec(schedule) if callable(spec) else spec
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"The `optimizer` factory returned type {type(optimizer).__name__}, expected "
            "optax.GradientTransformation; pass a factory such as `optax.lion`."
        )
    return _make_state_serializable(optimizer)


def _make_state_serializable(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """Wrap `optimizer` to store PRNG keys as raw data, because NumPy cannot store typed keys."""

    def unwrap_keys(state: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)

    def wrap_key(spec: jax.ShapeDtypeStruct, leaf: Array) -> Array:
        is_key_data = jnp.issubdtype(spec.dtype, jax.dtypes.prng_key)
        return jax.random.wrap_key_data(leaf) if is_key_data else leaf

    def update(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        state = jax.tree.map(wrap_key, jax.eval_shape(optimizer.init, params), state)
        return unwrap_keys(optimizer.update(gradients, state, params))

    return optax.GradientTransformation(lambda params: unwrap_keys(optimizer.init(params)), update)


def update_moving_average(
    average: PyTree, weights: PyTree, decay: float, step_index: Array | int
) -> PyTree:
    """Return the exponential moving `average`, updated with `weights`.

    `decay` is reduced in early steps, so that the initial weights' contribution decays quickly.
    `weights` includes the batch norm statistics, so they are averaged over the same steps.
    """
    update_rate = 1 - jnp.minimum(decay, (1 + step_index) / (10 + step_index))

    def update_leaf(old: Array, new: Array) -> Array:
        is_float = jnp.issubdtype(new.dtype, jnp.floating)
        return (old + update_rate * (new - old)).astype(new.dtype) if is_float else new

    return jax.tree.map(update_leaf, average, weights)


def _get_muon_dimensions(param: Array) -> optax.contrib.MuonDimensionNumbers | None:
    """Return the matrix axes of a kernel `param`, or None to update a bias or scale with Adam."""
    *input_axes, output_axis = range(max(param.ndim, 1))
    return (
        optax.contrib.MuonDimensionNumbers(tuple(input_axes), output_axis) if input_axes else None
    )


def _get_kernel_mask(params: dict[str, Array]) -> dict[str, bool]:
    return {name: value.ndim > 1 for name, value in params.items()}
