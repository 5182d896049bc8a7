"""Equivalent implementations of a 2D convolution, and a cost model that selects the fastest one."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxadv.compiler.cpu.winograd import convolve_winograd
from jaxadv.compiler.cpu.winograd_transforms import Tiling, list_tilings
from jaxadv.compiler.windows import (
    Features,
    Images,
    Kernel,
    WindowAxis,
    extract_patches,
    merge_blocks,
    pad_axis,
)

# The SIMD width in float32 elements. Convolutions are faster if their channel count is a multiple
# of this value.
SIMD_WIDTH = 16
# The output pixel count up to which im2col is fastest. If `in_channels` is larger, the limit is
# `in_channels`.
MAX_IM2COL_OUTPUTS = 16
# The minimum `in_channels` at which im2col is fastest for a strided convolution. With a stride, the
# backward pass of `_convolve_direct` performs redundant multiplications by zero.
MIN_STRIDED_IM2COL_CHANNELS = 64
# The maximum number of Winograd interpolation points per axis, for 2D and 1D kernels. These limits
# bound the rounding error.
MAX_POINTS_2D, MAX_POINTS_1D = 6, 8

# Measured costs, in units of one multiplication in a large matmul: loading a weight, transforming
# a value, and one multiplication in XLA's convolution with many channels and with few channels.
WEIGHT_COST, TRANSFORM_COST, DIRECT_COST, NARROW_COST = 30, 32, 1.15, 2.5


def convolve_2d(
    x: Images, kernel: Kernel, row_axis: WindowAxis, column_axis: WindowAxis
) -> Features:
    """Convolve `x` with `kernel`, using the algorithm with the lowest estimated CPU cost."""
    kernel = kernel[row_axis.live_slice, column_axis.live_slice]
    row_axis, column_axis = row_axis.trim_dead_taps(), column_axis.trim_dead_taps()
    tap_count, output_count = (
        row_axis.tap_count * column_axis.tap_count,
        row_axis.output_size * column_axis.output_size,
    )
    in_channels, is_strided = x.shape[-1], row_axis.stride * column_axis.stride > 1

    if not is_strided and (
        tilings := _select_tilings(len(x), in_channels, kernel.shape[3], row_axis, column_axis)
    ):
        return convolve_winograd(x, kernel, *tilings)
    if row_axis.input_size * column_axis.input_size <= tap_count and output_count > 1:
        return _convolve_as_matmul(x, kernel, row_axis, column_axis)
    if (
        tap_count == 1
        or output_count <= max(MAX_IM2COL_OUTPUTS, in_channels)
        or (is_strided and in_channels >= MIN_STRIDED_IM2COL_CHANNELS)
    ):
        patches = extract_patches(x, row_axis, column_axis)
        y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
        return y.reshape(*patches.shape[:3], -1)
    return _convolve_direct(
        x, kernel, _build_gradient_kernel(kernel, row_axis, column_axis), row_axis, column_axis
    )


def _select_tilings(
    batch_size: int,
    in_channels: int,
    out_channels: int,
    row_axis: WindowAxis,
    column_axis: WindowAxis,
) -> tuple[Tiling, Tiling] | None:
    """Return the Winograd tilings of `row_axis` and `column_axis` with the lowest estimated cost.

    Return None if Winograd's algorithm is estimated to be slower than a direct convolution.
    """
    tap_count = row_axis.tap_count * column_axis.tap_count
    if tap_count == 1 or min(in_channels, out_channels) < SIMD_WIDTH:
        return None

    def estimate_cost(pair: tuple[Tiling, Tiling]) -> float:
        tile_count, point_count = (
            batch_size * pair[0].tile_count * pair[1].tile_count,
            pair[0].point_count * pair[1].point_count,
        )
        matmul_cost = (tile_count + WEIGHT_COST) * in_channels * out_channels
        return point_count * (
            matmul_cost + TRANSFORM_COST * tile_count * (in_channels + out_channels)
        )

    max_points = (
        MAX_POINTS_1D if 1 in (row_axis.tap_count, column_axis.tap_count) else MAX_POINTS_2D
    )
    pairs = itertools.product(
        list_tilings(row_axis, max_points), list_tilings(column_axis, max_points)
    )
    best_pair = min(pairs, key=estimate_cost, default=None)
    # If the feature map is smaller than the kernel, `_convolve_as_matmul` skips the padded taps.
    product_count = (
        batch_size
        * row_axis.output_size
        * column_axis.output_size
        * min(tap_count, row_axis.input_size * column_axis.input_size)
    )
    unit_cost = DIRECT_COST if max(in_channels, out_channels) > SIMD_WIDTH else NARROW_COST
    direct_cost = unit_cost * (product_count + tap_count * WEIGHT_COST) * in_channels * out_channels
    return best_pair if best_pair and estimate_cost(best_pair) < direct_cost else None


def _convolve_as_matmul(
    x: Images, kernel: Kernel, row_axis: WindowAxis, column_axis: WindowAxis
) -> Features:
    """Convolve `x` with `kernel` as a single dense matmul from all inputs to all outputs.

    This is used if `x` has at most as many pixels as `kernel` has taps.
    """

    def get_block(row: int, column: int) -> Float[Array, "c o"]:
        is_in_bounds = 0 <= row < row_axis.tap_count and 0 <= column < column_axis.tap_count
        return kernel[row, column] if is_in_bounds else jnp.zeros_like(kernel[0, 0])

    matrix = jnp.block(
        [
            [get_block(row, column) for row in row_taps for column in column_taps]
            for row_taps in row_axis.get_tap_indices()
            for column_taps in column_axis.get_tap_indices()
        ]
    )
    return (x.reshape(len(x), -1) @ matrix).reshape(
        len(x), row_axis.output_size, column_axis.output_size, -1
    )


def _run_xla_convolution(
    x: Images, kernel: Kernel, row_axis: WindowAxis, column_axis: WindowAxis
) -> Features:
    return lax.conv_general_dilated(
        x,
        kernel,
        (row_axis.stride, column_axis.stride),
        [
            (row_axis.pad_before, row_axis.pad_after),
            (column_axis.pad_before, column_axis.pad_after),
        ],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )


def _build_gradient_kernel(
    kernel: Kernel, row_axis: WindowAxis, column_axis: WindowAxis
) -> Float[Array, "r s o phases*c"]:
    """Return the convolution kernel that computes the input gradient.

    It is `kernel` flipped spatially, with one group of output channels per stride phase.
    """
    for dimension, axis in enumerate((row_axis, column_axis)):
        gradient_axis = axis.get_gradient_axis()
        before = (
            gradient_axis.tap_count - 1 - gradient_axis.pad_before
        ) * axis.stride - axis.pad_before
        after = gradient_axis.tap_count * axis.stride - before - axis.tap_count
        kernel = pad_axis(kernel, dimension, before, after)
    in_channels, out_channels = kernel.shape[2:]
    height, width = kernel.shape[0] // row_axis.stride, kernel.shape[1] // column_axis.stride
    kernel = kernel.reshape(
        height, row_axis.stride, width, column_axis.stride, in_channels, out_channels
    )
    kernel = (
        kernel[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(height, width, out_channels, -1)
    )
    kernel = pad_axis(kernel, 3, 0, -kernel.shape[3] % SIMD_WIDTH)
    # Without the barrier, XLA folds the flip into the convolution, making it up to 100x slower.
    return lax.optimization_barrier(lax.stop_gradient(kernel))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _convolve_direct(
    x: Images,
    kernel: Kernel,
    gradient_kernel: Kernel,
    row_axis: WindowAxis,
    column_axis: WindowAxis,
) -> Features:
    """Convolve `x` with `kernel` using XLA's convolution.

    The backward pass is one forward convolution with `gradient_kernel` and one matmul.
    """
    return _run_xla_convolution(x, kernel, row_axis, column_axis)


def _convolve_direct_fwd(
    x: Images,
    kernel: Kernel,
    gradient_kernel: Kernel,
    row_axis: WindowAxis,
    column_axis: WindowAxis,
) -> tuple[Features, tuple[Images, Kernel]]:
    return _run_xla_convolution(x, kernel, row_axis, column_axis), (x, gradient_kernel)


def _convolve_direct_bwd(
    row_axis: WindowAxis, column_axis: WindowAxis, residuals: tuple[Images, Kernel], dy: Features
) -> tuple[Images, Kernel, None]:
    x, gradient_kernel = residuals
    in_channels, out_channels = x.shape[-1], dy.shape[-1]

    blocks = _run_xla_convolution(
        dy, gradient_kernel, row_axis.get_gradient_axis(), column_axis.get_gradient_axis()
    )
    blocks = blocks[..., : row_axis.stride * column_axis.stride * in_channels]
    blocks = blocks.reshape(*blocks.shape[:3], row_axis.stride, column_axis.stride, in_channels)

    patches = extract_patches(x, row_axis, column_axis).reshape(dy.size // out_channels, -1)
    dkernel = (patches.T @ dy.reshape(-1, out_channels)).reshape(
        row_axis.tap_count, column_axis.tap_count, in_channels, -1
    )
    dx = merge_blocks(blocks.swapaxes(2, 3), row_axis.input_size, column_axis.input_size)
    return dx, dkernel, None


_convolve_direct.defvjp(_convolve_direct_fwd, _convolve_direct_bwd)
