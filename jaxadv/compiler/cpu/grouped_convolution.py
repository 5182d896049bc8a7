"""Grouped, depthwise and dilated 2D convolutions."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxadv.compiler.cpu.convolution import convolve_2d
from jaxadv.compiler.cpu.fusion_barriers import materialize_array
from jaxadv.compiler.windows import (
    Features,
    Images,
    Kernel,
    WindowAxis,
    merge_blocks,
    pad_axis,
    slice_taps,
)


def has_uniform_subgrid_padding(
    axes: tuple[WindowAxis, WindowAxis], dilation: tuple[int, ...]
) -> bool:
    """Return whether `axes` have stride 1 and paddings that are multiples of `dilation`."""
    return all(
        axis.stride == 1 and axis.pad_before % rate == axis.pad_after % rate == 0
        for axis, rate in zip(axes, dilation, strict=True)
    )


def convolve_subgrids(
    x: Images, kernel: Kernel, axes: tuple[WindowAxis, WindowAxis], dilation: tuple[int, ...]
) -> Features:
    """Compute a dilated convolution as an undilated one on each subgrid of `x` (space-to-batch).

    The `tap_count` of `axes` is the dilated extent of `kernel`.
    """
    row_axis, column_axis = (
        WindowAxis(
            -(-axis.input_size // rate),
            tap_count,
            1,
            axis.pad_before // rate,
            axis.pad_after // rate,
        )
        for axis, rate, tap_count in zip(axes, dilation, kernel.shape[:2], strict=True)
    )
    (batch_size, height, width, channel_count), (row_rate, column_rate) = x.shape, dilation
    padding = row_axis.input_size * row_rate - height, column_axis.input_size * column_rate - width
    x = jnp.pad(x, ((0, 0), (0, padding[0]), (0, padding[1]), (0, 0)))
    x = x.reshape(
        batch_size,
        row_axis.input_size,
        row_rate,
        column_axis.input_size,
        column_rate,
        channel_count,
    ).transpose(0, 2, 4, 1, 3, 5)
    subgrids = x.reshape(-1, row_axis.input_size, column_axis.input_size, channel_count)
    y = convolve_2d(subgrids, kernel, row_axis, column_axis)
    y = y.reshape(batch_size, row_rate, column_rate, *y.shape[1:]).transpose(0, 3, 1, 4, 2, 5)
    y = y.reshape(
        batch_size, row_axis.output_size * row_rate, column_axis.output_size * column_rate, -1
    )
    return y[:, : axes[0].output_size, : axes[1].output_size]


def convolve_groups(
    x: Images,
    kernel: Array,
    row_axis: WindowAxis,
    column_axis: WindowAxis,
    dilation: tuple[int, int],
    group_count: int,
) -> Features:
    """Compute a grouped convolution by im2col and one matmul per group.

    A depthwise convolution is computed as a sum over the kernel taps instead.

    The `tap_count` of `row_axis` and `column_axis` is the dilated extent of `kernel`.
    """
    if kernel.shape[2] == 1 and dilation == (1, 1):
        x = (
            x
            if kernel.shape[3] == group_count
            else jnp.repeat(x, kernel.shape[3] // group_count, axis=-1)
        )
        return _convolve_depthwise(x, kernel[:, :, 0], row_axis, column_axis)
    row_taps = slice_taps(x, 1, row_axis)[:: dilation[0]]
    taps = [
        tap for row_tap in row_taps for tap in slice_taps(row_tap, 2, column_axis)[:: dilation[1]]
    ]
    patches = jnp.stack(
        [tap.reshape(-1, group_count, kernel.shape[2]).swapaxes(0, 1) for tap in taps], 2
    )
    weights = kernel.reshape(-1, group_count, kernel.shape[3] // group_count).swapaxes(0, 1)
    y = patches.reshape(group_count, patches.shape[1], -1) @ weights
    return y.swapaxes(0, 1).reshape(len(x), row_axis.output_size, column_axis.output_size, -1)


def _slice_taps_2d(
    x: Images, row_axis: WindowAxis, column_axis: WindowAxis
) -> dict[tuple[int, int], Features]:
    """Return the slice of the padded `x` that each tap reads, keyed by row and column index."""
    x = pad_axis(x, 1, row_axis.pad_before, row_axis.pad_after)
    x = pad_axis(x, 2, column_axis.pad_before, column_axis.pad_after)
    # Materialize `x`, so that XLA does not recompute the padding and its producers for every tap.
    x = materialize_array(x)
    indices = itertools.product(range(row_axis.tap_count), range(column_axis.tap_count))
    return {
        (r, c): x[:, row_axis.get_input_slice(r), column_axis.get_input_slice(c)]
        for r, c in indices
    }


# With `jit`, layers of the same shape are traced only once.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _sum_weighted_taps(
    x: Images, kernel: Float[Array, "r s c"], row_axis: WindowAxis, column_axis: WindowAxis
) -> Features:
    products = (
        tap * kernel[index] for index, tap in _slice_taps_2d(x, row_axis, column_axis).items()
    )
    return functools.reduce(jnp.add, products)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _convolve_depthwise_bwd(
    row_axis: WindowAxis, column_axis: WindowAxis, residuals: tuple[Images, Array], dy: Features
) -> tuple[Images, Array]:
    """Return the input and kernel gradients, gathering `dy` separately for each stride phase."""
    x, kernel = residuals
    dy_slices = _slice_taps_2d(dy, row_axis.get_gradient_axis(), column_axis.get_gradient_axis())
    row_taps, column_taps = row_axis.get_block_tap_indices(), column_axis.get_block_tap_indices()

    def compute_phase_gradient(row: int, column: int) -> Features:
        terms = [
            tap * kernel[row_taps[r, row], column_taps[c, column]]
            for (r, c), tap in dy_slices.items()
            if 0 <= row_taps[r, row] < row_axis.tap_count
            and 0 <= column_taps[c, column] < column_axis.tap_count
        ]
        return functools.reduce(jnp.add, terms, jnp.zeros_like(dy_slices[0, 0]))

    blocks = [
        jnp.stack(
            [compute_phase_gradient(row, column) for column in range(column_axis.stride)], axis=3
        )
        for row in range(row_axis.stride)
    ]
    dkernel = [
        (tap * dy).sum(axis=(0, 1, 2)) for tap in _slice_taps_2d(x, row_axis, column_axis).values()
    ]
    dx = merge_blocks(jnp.stack(blocks, axis=2), row_axis.input_size, column_axis.input_size)
    return dx, jnp.stack(dkernel).reshape(kernel.shape)


_convolve_depthwise = jax.custom_vjp(_sum_weighted_taps, nondiff_argnums=(2, 3))
_convolve_depthwise.defvjp(
    lambda x, kernel, *axes: (_sum_weighted_taps(x, kernel, *axes), (x, kernel)),
    _convolve_depthwise_bwd,
)
