"""Match convolution and pooling equations to their implementations in `compiler/cpu/`."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxadv.compiler.cpu.convolution import convolve_2d
from jaxadv.compiler.cpu.grouped_convolution import (
    convolve_groups,
    convolve_subgrids,
    has_uniform_subgrid_padding,
)
from jaxadv.compiler.cpu.pooling import apply_max_pool, apply_sum_pool
from jaxadv.compiler.windows import WindowAxis

# The minimum stride product at which XLA's convolution gradient is slow. That gradient multiplies
# about `prod(strides)` zeros per nonzero value.
MIN_SLOW_STRIDE_PRODUCT = 64
POOLING_FUNCTIONS: dict[Primitive, Callable[..., Array]] = {
    primitives.reduce_window_max_p: apply_max_pool,
    primitives.reduce_window_sum_p: apply_sum_pool,
}


def find_replacement(equation: JaxprEqn) -> Callable[..., Array] | None:
    """Return a faster function of the inputs of `equation`, or None if no rule matches."""
    if axes := _get_convolution_axes(equation):
        return lambda x, kernel: _run_convolution(equation, x, kernel, *axes)
    if pooling_axes := _get_pooling_axes(equation):
        return lambda x: _run_pooling(POOLING_FUNCTIONS[equation.primitive], x, pooling_axes)
    return None


def is_rewrite_candidate(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a convolution or a pooling operation."""
    return equation.primitive in (*POOLING_FUNCTIONS, primitives.conv_general_dilated_p)


def has_slow_gradient(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a convolution with a large stride, as in a ViT patch embedding.

    XLA's gradient of such a convolution takes minutes on CPU.
    """
    is_convolution = equation.primitive is primitives.conv_general_dilated_p
    return (
        is_convolution and math.prod(equation.params["window_strides"]) >= MIN_SLOW_STRIDE_PRODUCT
    )


def count_multiplications(equation: JaxprEqn) -> int:
    """Return the multiplication count of `equation`, excluding multiplications by padding.

    Return 0 if `equation` is neither a convolution nor a matmul.
    """
    if equation.primitive not in (primitives.dot_general_p, primitives.conv_general_dilated_p):
        return 0
    x, weights, y = _get_avals(equation)
    layout = equation.params["dimension_numbers"]
    if equation.primitive is primitives.dot_general_p:
        return y.size * math.prod(x.shape[axis] for axis in layout[0][0])
    count = y.size * weights.size // weights.shape[layout.rhs_spec[0]]
    for axis in get_plain_convolution_axes(equation) or ():
        tap_indices = axis.get_tap_indices()
        valid_count = int(((tap_indices >= 0) & (tap_indices < axis.tap_count)).sum())
        count = count * valid_count // (axis.output_size * axis.tap_count)
    return count


def get_plain_convolution_axes(equation: JaxprEqn) -> tuple[WindowAxis, WindowAxis] | None:
    """Return the spatial axes of `equation`, or None unless it is a plain convolution.

    A plain convolution is float32 and 2D, without groups or dilation.
    """
    axes, params = _get_convolution_axes(equation), equation.params
    return (
        axes
        if axes and _is_all_ones(params["feature_group_count"], *params["rhs_dilation"])
        else None
    )


def _get_convolution_axes(equation: JaxprEqn) -> tuple[WindowAxis, WindowAxis] | None:
    """Return the spatial axes of an untransposed float32 2D convolution `equation`, or None.

    For a dilated kernel, `tap_count` is the dilated extent.
    """
    if equation.primitive is not primitives.conv_general_dilated_p or not _is_float32(equation):
        return None
    params, layout = equation.params, equation.params["dimension_numbers"]
    if len(params["window_strides"]) != 2:
        return None
    if not _is_all_ones(params["batch_group_count"], *params["lhs_dilation"]):
        return None
    input_shape, kernel_shape = (aval.shape for aval in _get_avals(equation)[:2])
    dilations = zip(layout.rhs_spec[2:], params["rhs_dilation"], strict=True)
    extents = [(kernel_shape[dimension] - 1) * rate + 1 for dimension, rate in dilations]
    axes = _build_axes(
        [input_shape[dimension] for dimension in layout.lhs_spec[2:]], extents, equation
    )
    return (axes[0], axes[1]) if axes else None


def _get_pooling_axes(equation: JaxprEqn) -> list[WindowAxis] | None:
    """Return all four axes of an undilated float32 2D pooling `equation`, or None."""
    if equation.primitive not in POOLING_FUNCTIONS or not _is_float32(equation):
        return None
    params = equation.params
    if not _is_all_ones(*params["base_dilation"], *params["window_dilation"]):
        return None
    axes = _build_axes(_get_avals(equation)[0].shape, params["window_dimensions"], equation)
    return axes if axes and len(axes) == 4 and len(_find_spatial_dimensions(axes)) == 2 else None


def _find_spatial_dimensions(axes: list[WindowAxis]) -> list[int]:
    return [index for index, axis in enumerate(axes) if (axis.tap_count, axis.stride) != (1, 1)]


def _run_pooling(pool_fn: Callable[..., Array], x: Array, axes: list[WindowAxis]) -> Array:
    """Transpose `x` to NHWC, apply `pool_fn`, and restore the original layout."""
    row_dim, column_dim = _find_spatial_dimensions(axes)
    y = pool_fn(jnp.moveaxis(x, (row_dim, column_dim), (1, 2)), axes[row_dim], axes[column_dim])
    return jnp.moveaxis(y, (1, 2), (row_dim, column_dim))


def _build_axes(
    sizes: list[int], tap_counts: list[int], equation: JaxprEqn
) -> list[WindowAxis] | None:
    """Return the window axes of `equation` for the input `sizes` and window sizes `tap_counts`.

    Return None if a padding is negative or at least the window size.
    """
    geometry = zip(
        sizes,
        tap_counts,
        equation.params["window_strides"],
        equation.params["padding"],
        strict=True,
    )
    axes = [WindowAxis(size, count, stride, *padding) for size, count, stride, padding in geometry]
    return (
        axes
        if all(0 <= a.pad_before < a.tap_count and 0 <= a.pad_after < a.tap_count for a in axes)
        else None
    )


def _run_convolution(
    equation: JaxprEqn, x: Array, kernel: Array, row_axis: WindowAxis, column_axis: WindowAxis
) -> Array:
    """Transpose `x` to NHWC and `kernel` to HWIO, convolve, and restore the output layout."""
    input_spec, kernel_spec, output_spec = equation.params["dimension_numbers"]
    x = x.transpose(input_spec[0], *input_spec[2:], input_spec[1])
    kernel = kernel.transpose(*kernel_spec[2:], kernel_spec[1], kernel_spec[0])
    dilation, group_count = (
        equation.params[name] for name in ("rhs_dilation", "feature_group_count")
    )
    if get_plain_convolution_axes(equation):
        y = convolve_2d(x, kernel, row_axis, column_axis)
    elif group_count == 1 and has_uniform_subgrid_padding((row_axis, column_axis), dilation):
        y = convolve_subgrids(x, kernel, (row_axis, column_axis), dilation)
    else:
        y = convolve_groups(x, kernel, row_axis, column_axis, tuple(dilation), group_count)
    return jnp.moveaxis(y, (0, 3, 1, 2), output_spec)


def _is_float32(equation: JaxprEqn) -> bool:
    return all(aval.dtype == jnp.float32 and aval.size > 0 for aval in _get_avals(equation))


def _get_avals(equation: JaxprEqn) -> list[Any]:
    """Return the abstract values of the inputs of `equation`, then those of its outputs."""
    return [variable.aval for variable in (*equation.invars, *equation.outvars)]


def _is_all_ones(*values: int) -> bool:
    return all(value == 1 for value in values)
