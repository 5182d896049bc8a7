"""ATen operations on channels-last feature maps in JAX: convolution, pooling, norms, resizing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jaxtyping import Float

from jaxadv.models.torch.ops.axis_ops import slice_axis, standardize_axes
from jaxadv.models.torch.ops.elementwise_ops import OpTable, apply_affine
from jaxadv.models.torch.ops.tensor_ops import apply_linear

FeatureMaps = Float[Array, "n *spatial c"]
aten = torch.ops.aten

RESIZE_OP_NAMES = ["upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"]
RESIZE_OP_NAMES += [
    "_upsample_nearest_exact2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
]


def _apply_batch_norm(
    x: FeatureMaps,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    var: Array,
    _: float,
    eps: float,
) -> tuple[FeatureMaps]:
    scale = apply_affine(lax.rsqrt(var + eps), weight, None)
    return (x * scale + apply_affine(-mean * scale, None, bias),)


def _normalize_with_batch_statistics(
    x: FeatureMaps, weight: Array | None, bias: Array | None, *options: Any
) -> tuple[FeatureMaps]:
    """Normalize `x` with batch statistics. Instance norm is exported as this operation."""
    return (apply_affine(standardize_axes(x, range(x.ndim - 1), options[-1]), weight, bias),)


def _apply_group_norm(
    x: FeatureMaps, weight: Array | None, bias: Array | None, *options: Any
) -> tuple[FeatureMaps]:
    *_, group_count, eps = options
    grouped = x.reshape(len(x), -1, group_count, x.shape[-1] // group_count)
    return (apply_affine(standardize_axes(grouped, (1, 3), eps).reshape(x.shape), weight, bias),)


def _apply_convolution(
    x: FeatureMaps, kernel: Array, bias: Array | None, *options: Any
) -> FeatureMaps:
    *geometry, is_transposed, output_padding, group_count = options
    spatial_rank = x.ndim - 2
    stride, padding, dilation, output_padding = (
        _broadcast_option(values, spatial_rank) for values in (*geometry, output_padding)
    )
    has_default_geometry = (
        group_count == 1 and set(dilation) == {1} and not any(padding + output_padding)
    )
    if has_default_geometry and spatial_rank == 2 and kernel.shape[2:] == stride != (1, 1):
        return apply_affine(
            (_expand_patches if is_transposed else _project_patches)(x, kernel), None, bias
        )
    pads, input_dilation = [(width, width) for width in padding], (1,) * spatial_rank
    if is_transposed:
        kernel_size = kernel.shape[2:]
        kernel = kernel.reshape(group_count, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(kernel.reshape(-1, *kernel.shape[2:]), range(2, x.ndim))
        edge_pads = [
            rate * (size - 1) - pad
            for rate, size, pad in zip(dilation, kernel_size, padding, strict=True)
        ]
        pads = [
            (width, width + extra_width)
            for width, extra_width in zip(edge_pads, output_padding, strict=True)
        ]
        stride, input_dilation = input_dilation, stride
    axis_names = "DHW"[-spatial_rank:]
    dimension_numbers = f"N{axis_names}C", f"{axis_names}IO", f"N{axis_names}C"
    kernel = jnp.moveaxis(kernel, (1, 0), (-2, -1))
    y = lax.conv_general_dilated(
        x, kernel, stride, pads, input_dilation, dilation, dimension_numbers, group_count
    )
    return apply_affine(y, None, bias)


def _project_patches(x: FeatureMaps, kernel: Float[Array, "o c kh kw"]) -> FeatureMaps:
    """Convolve the non-overlapping patches of `x` with `kernel`, as one matrix product.

    With XLA, the gradient of the equivalent convolution takes minutes.
    """
    (batch_size, height, width, channels), (patch_height, patch_width) = x.shape, kernel.shape[2:]
    row_count, column_count = height // patch_height, width // patch_width
    x = x[:, : row_count * patch_height, : column_count * patch_width].reshape(
        batch_size, row_count, patch_height, column_count, patch_width * channels
    )
    weight = jnp.moveaxis(kernel, 1, -1).reshape(len(kernel), -1)
    return apply_linear(
        x.swapaxes(2, 3).reshape(batch_size, row_count, column_count, -1), weight, None
    )


def _expand_patches(x: FeatureMaps, kernel: Float[Array, "c o kh kw"]) -> FeatureMaps:
    """Return the transposed convolution of `x` with `kernel`, at a stride of the kernel size."""
    blocks = jnp.einsum("nhwc,coyx->nhywxo", x, kernel)
    return blocks.reshape(len(x), x.shape[1] * kernel.shape[2], -1, kernel.shape[1])


def _broadcast_option(values: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(values, count).tolist())


def _reduce_windows(
    x: FeatureMaps,
    initial_value: float,
    reducer: Any,
    output_size: Sequence[int],
    *geometry: Sequence[int],
) -> FeatureMaps:
    """Pool `x` to `output_size`, adding the trailing padding that `ceil_mode` requires."""
    kernel_size, stride, padding, dilation = (
        _broadcast_option(values or geometry[0], 2) for values in geometry
    )
    pads = [
        (pad, max((out_size - 1) * step + rate * (window_size - 1) + 1 - size - pad, 0))
        for size, out_size, window_size, step, pad, rate in zip(
            x.shape[1:3], output_size, kernel_size, stride, padding, dilation, strict=True
        )
    ]
    window = (1, *kernel_size, 1), (1, *stride, 1), [(0, 0), *pads, (0, 0)], None, (1, *dilation, 1)
    return lax.reduce_window(x, np.array(initial_value, x.dtype), reducer, *window)


def _apply_max_pool(x: FeatureMaps, *options: Any) -> tuple[FeatureMaps]:
    output_size = aten.max_pool2d(torch.ones(1, *x.shape[1:3]), *options).shape[1:]
    return (_reduce_windows(x, -np.inf, lax.max, output_size, *options[:4]),)


def _apply_adaptive_max_pool(x: FeatureMaps, output_size: Sequence[int]) -> tuple[FeatureMaps]:
    for axis, count in enumerate(output_size, 1):
        size = x.shape[axis]
        windows = (
            slice_axis(x, axis, i * size // count, -(-(i + 1) * size // count))
            for i in range(count)
        )
        x = jnp.stack([window.max(axis) for window in windows], axis)
    return (x,)


def _apply_average_pool(x: FeatureMaps, *options: Any) -> FeatureMaps:
    """Average-pool `x`, using PyTorch to compute the option-dependent divisor of each window."""
    ones = torch.ones(1, *x.shape[1:3])
    scales = (aten.avg_pool2d(ones, *options) / aten.avg_pool2d(ones, *options[:5], 1))[0].numpy()
    return _reduce_windows(x, 0, lax.add, scales.shape, *options[:3], [1]) * scales[..., None]


def _resize_maps(
    operation: Callable[..., torch.Tensor], x: FeatureMaps, *options: Any
) -> FeatureMaps:
    """Resize `x` with one matrix per axis, obtained by applying `operation` to a one-hot basis."""
    height, width = x.shape[1:3]
    row_weights = operation(torch.eye(height)[None, :, :, None].expand(-1, -1, -1, width), *options)
    column_weights = operation(torch.eye(width)[None, :, None].expand(-1, -1, height, -1), *options)
    x = jnp.einsum("nhwc,hy->nywc", x, row_weights[0, :, :, 0].numpy().copy())
    return jnp.einsum("nywc,wx->nyxc", x, column_weights[0, :, 0].numpy().copy())


def _pad_maps(mode: str, x: FeatureMaps, widths: Sequence[int]) -> FeatureMaps:
    return jnp.pad(x, [(0, 0), tuple(widths[2:]), tuple(widths[:2]), (0, 0)], mode)


# Operations whose first argument and result are channels-last.
SPATIAL_OPS: OpTable = {
    **{name: functools.partial(_resize_maps, getattr(aten, name)) for name in RESIZE_OP_NAMES},
    "_adaptive_avg_pool2d": functools.partial(_resize_maps, aten.adaptive_avg_pool2d),
    "_native_batch_norm_legit": _normalize_with_batch_statistics,
    "_native_batch_norm_legit_no_training": _apply_batch_norm,
    "adaptive_max_pool2d": _apply_adaptive_max_pool,
    "avg_pool2d": _apply_average_pool,
    "convolution": _apply_convolution,
    "max_pool2d_with_indices": _apply_max_pool,
    "native_group_norm": _apply_group_norm,
    "reflection_pad2d": functools.partial(_pad_maps, "reflect"),
    "replication_pad2d": functools.partial(_pad_maps, "edge"),
}
