"""Pooling implemented with shifted array slices.

It replaces XLA's max pooling, whose gradient costs as much as 30 forward passes.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxadv.compiler.windows import Images, WindowAxis, merge_blocks, pad_axis, slice_taps

PoolOutput = Float[Array, "n rows columns c"]
ArgmaxIndices = Int[Array, "n rows columns c"]


def apply_sum_pool(x: Images, row_axis: WindowAxis, column_axis: WindowAxis) -> PoolOutput:
    """Return the sum of each window of `x`, reducing one axis at a time."""
    x = functools.reduce(jnp.add, slice_taps(x, 1, row_axis))
    return functools.reduce(jnp.add, slice_taps(x, 2, column_axis))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def apply_max_pool(x: Images, row_axis: WindowAxis, column_axis: WindowAxis) -> PoolOutput:
    """Return the maximum of each window of `x`.

    On a tie, the gradient goes to the first maximum in row-major order, as in `lax`.
    """
    return _apply_max_pool_fwd(x, row_axis, column_axis)[0]


def _apply_max_pool_fwd(
    x: Images, row_axis: WindowAxis, column_axis: WindowAxis
) -> tuple[PoolOutput, ArgmaxIndices]:
    x = pad_axis(x, 1, row_axis.pad_before, row_axis.pad_after, -jnp.inf)
    x = pad_axis(x, 2, column_axis.pad_before, column_axis.pad_after, -jnp.inf)
    taps = [
        x[:, row_axis.get_input_slice(row), column_axis.get_input_slice(column)]
        for row, column in itertools.product(
            range(row_axis.tap_count), range(column_axis.tap_count)
        )
    ]
    y = functools.reduce(jnp.maximum, taps)
    argmax_indices = jnp.zeros(y.shape, jnp.int32)
    for index, tap in reversed(list(enumerate(taps))):
        argmax_indices = jnp.where(tap == y, index, argmax_indices)
    return y, argmax_indices


def _apply_max_pool_bwd(
    row_axis: WindowAxis, column_axis: WindowAxis, argmax_indices: ArgmaxIndices, dy: PoolOutput
) -> tuple[Images]:
    """Return the input gradient: each block of pixels gathers `dy` from its overlapping windows."""

    def slice_overlapping_windows(y: Array) -> list[Array]:
        return [
            window[:, :, None, :, None]
            for row_slice in slice_taps(y, 1, row_axis.get_gradient_axis())
            for window in slice_taps(row_slice, 2, column_axis.get_gradient_axis())
        ]

    blocks = jnp.zeros((), dy.dtype)
    offsets = itertools.product(
        row_axis.get_block_tap_indices(), column_axis.get_block_tap_indices()
    )
    for argmax_index, gradient, (row, column) in zip(
        slice_overlapping_windows(argmax_indices),
        slice_overlapping_windows(dy),
        offsets,
        strict=True,
    ):
        is_in_bounds = np.outer(
            (row >= 0) & (row < row_axis.tap_count),
            (column >= 0) & (column < column_axis.tap_count),
        )
        tap_index = np.where(is_in_bounds, row[:, None] * column_axis.tap_count + column, -1)
        blocks += jnp.where(argmax_index == tap_index[:, None, :, None], gradient, 0)
    return (merge_blocks(blocks, row_axis.input_size, column_axis.input_size),)


apply_max_pool.defvjp(_apply_max_pool_fwd, _apply_max_pool_bwd)
