"""ATen operations along an axis in JAX: reductions, sorting, slicing and concatenation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxadv.models.torch.ops.elementwise_ops import OpTable, compute_power


def standardize_axes(x: Array, axes: Sequence[int], eps: float) -> Array:
    """Normalize `x` to zero mean and unit variance over `axes`, adding `eps` to the variance."""
    x = x - x.mean(axes, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)


def slice_axis(x: Array, dim: int, *bounds: int | None) -> Array:
    """Return `x` sliced along `dim` by `slice(*bounds)`."""
    start, end, step = slice(*bounds).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim)


def _sort_axis(
    x: Array, dim: int, descending: bool, count: int | None = None
) -> tuple[Array, Array]:
    indices = slice_axis(jnp.argsort(x, dim, descending=descending), dim, count)
    return jnp.take_along_axis(x, indices, dim), indices


def _select_top_k(x: Array, count: int, dim: int, largest: bool, _: bool) -> tuple[Array, Array]:
    """Return the top `count` values and indices; on CPU, `lax.top_k` is 4x faster than a sort."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return _sort_axis(x, dim, largest, count)
    sort_keys = jnp.moveaxis(lax.stop_gradient(x if largest else -x), dim, -1)
    indices = jnp.moveaxis(lax.top_k(sort_keys, count)[1], -1, dim)
    return jnp.take_along_axis(x, indices, dim), indices


def _select_extremum(find_index: Callable[..., Array], x: Array, dim: int) -> tuple[Array, Array]:
    indices = find_index(x, dim, keepdims=True)
    return jnp.take_along_axis(x, indices, dim), indices


def _select_median(x: Array, dim: int) -> list[Array]:
    """Return the median along `dim` and its index; for an even size, the lower middle value."""
    middle = (x.shape[dim] - 1) // 2
    return [slice_axis(array, dim, middle, middle + 1) for array in _sort_axis(x, dim, False)]


def _compute_norm(x: Array, order: float, dim: Sequence[int], *_: Any) -> Array:
    if order == math.inf:
        return jnp.abs(x).max(dim, keepdims=True)
    total = compute_power(jnp.abs(x), order).sum(dim, keepdims=True)
    return jnp.where(total > 0, jnp.where(total > 0, total, 1) ** (1 / order), 0)


def _make_reduction(reducer: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim, *_: reducer(x, dim, keepdims=True)


# Operations along `dim` that support any axis order. Reductions keep the reduced axes.
AXIS_OPS: OpTable = {
    **{
        name: _make_reduction(getattr(jnp, name))
        for name in ("all", "amax", "amin", "any", "argmax", "argmin", "mean", "prod", "sum")
    },
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "cat": jnp.concatenate,
    "cumsum": lambda x, dim, _: jnp.cumsum(x, dim),
    "flip": jnp.flip,
    "index_select": lambda x, dim, indices: jnp.take(x, indices.reshape(-1), dim, mode="clip"),
    "linalg_vector_norm": _compute_norm,
    "max": functools.partial(_select_extremum, jnp.argmax),
    "median": _select_median,
    "min": functools.partial(_select_extremum, jnp.argmin),
    "roll": jnp.roll,
    "slice": slice_axis,
    "sort": _sort_axis,
    "split_with_sizes": lambda x, sizes, dim: lax.split(x, sizes, dim),
    "topk": _select_top_k,
    "var": lambda x, dim, ddof: jnp.var(x, dim, ddof=1 if ddof is None else ddof, keepdims=True),
}
