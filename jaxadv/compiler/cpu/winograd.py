"""Stride-1 convolution by Winograd's algorithm, with up to 4x fewer multiplications."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxadv.compiler.cpu.fusion_barriers import call_without_inlining
from jaxadv.compiler.cpu.winograd_transforms import Tiling
from jaxadv.compiler.windows import Features, Images, Kernel, pad_axis

TransformedKernel = Float[Array, "points c o"]
TransformedTiles = Float[Array, "points tiles c"]


def convolve_winograd(
    x: Images, kernel: Kernel, row_tiling: Tiling, column_tiling: Tiling
) -> Features:
    """Convolve `x` with `kernel` in the tiles that `row_tiling` and `column_tiling` define."""
    matrix = np.kron(row_tiling.kernel_transform, column_tiling.kernel_transform).astype(np.float32)
    weights = matrix @ kernel.reshape(matrix.shape[1], -1)
    return _convolve_tiles(x, weights.reshape(-1, *kernel.shape[2:]), row_tiling, column_tiling)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_tiles(
    x: Images, weights: TransformedKernel, row_tiling: Tiling, column_tiling: Tiling
) -> Features:
    return _convolve_tiles_fwd(x, weights, row_tiling, column_tiling)[0]


def _convolve_tiles_fwd(
    x: Images, weights: TransformedKernel, row_tiling: Tiling, column_tiling: Tiling
) -> tuple[Features, tuple[TransformedTiles, TransformedKernel]]:
    tiles = _transform_input(x, row_tiling, column_tiling)
    return _transform_output(tiles @ weights, row_tiling, column_tiling), (tiles, weights)


def _convolve_tiles_bwd(
    row_tiling: Tiling,
    column_tiling: Tiling,
    residuals: tuple[TransformedTiles, TransformedKernel],
    dy: Features,
) -> tuple[Images, TransformedKernel]:
    """Return the input and weight gradients from the output gradient `dy` and `residuals`.

    The input gradient is computed as a convolution, which avoids summing overlapping tiles.
    """
    tiles, weights = residuals
    tilings = row_tiling.input_gradient_tiling, column_tiling.input_gradient_tiling
    dx = _transform_output(_transform_input(dy, *tilings) @ weights.mT, *tilings)
    dy_tiles = _transform_input(
        dy, row_tiling.kernel_gradient_tiling, column_tiling.kernel_gradient_tiling
    )
    return dx, tiles.mT @ dy_tiles


_convolve_tiles.defvjp(_convolve_tiles_fwd, _convolve_tiles_bwd)


def _transform_input(x: Images, row_tiling: Tiling, column_tiling: Tiling) -> TransformedTiles:
    for dimension, tiling in ((1, row_tiling), (2, column_tiling)):
        padded_size = (tiling.tile_count - 1) * tiling.output_tile_size + tiling.input_tile_size
        x = pad_axis(
            x, dimension, tiling.pad_before, padded_size - tiling.pad_before - tiling.input_size
        )
    x = _run_transform(_transform_input_rows, x, row_tiling)
    x = _run_transform(_transform_input_columns, x, column_tiling)
    return x.reshape(row_tiling.point_count * column_tiling.point_count, -1, x.shape[-1])


def _transform_input_rows(x: Images, row_tiling: Tiling) -> Float[Array, "n*rows a w c"]:
    slices = [item.reshape(-1, *x.shape[2:]) for item in _slice_tiles(x, 1, row_tiling)]
    return _combine_slices(row_tiling.input_transform, slices, 1)


def _transform_input_columns(
    x: Array, column_tiling: Tiling
) -> Float[Array, "a b n*rows columns c"]:
    return _combine_slices(
        column_tiling.input_transform, _slice_tiles(x.swapaxes(0, 1), 2, column_tiling), 1
    )


def _transform_output(y: TransformedTiles, row_tiling: Tiling, column_tiling: Tiling) -> Features:
    channel_count, width = y.shape[-1], column_tiling.tile_count * column_tiling.output_tile_size
    y = _run_transform(_transform_output_columns, y, column_tiling, row_tiling.point_count)
    y = _run_transform(_transform_output_rows, y, row_tiling, width * channel_count)
    y = y.reshape(-1, row_tiling.tile_count * row_tiling.output_tile_size, width, channel_count)
    return y[:, : row_tiling.output_size, : column_tiling.output_size]


def _transform_output_columns(
    y: TransformedTiles, column_tiling: Tiling, row_point_count: int
) -> Float[Array, "a tiles tile_width o"]:
    y = y.reshape(row_point_count, column_tiling.point_count, -1, y.shape[-1])
    return _combine_slices(column_tiling.output_transform, jnp.unstack(y, axis=1), 2)


def _transform_output_rows(
    y: Array, row_tiling: Tiling, row_size: int
) -> Float[Array, "n*rows tile_height w*o"]:
    return _combine_slices(
        row_tiling.output_transform, jnp.unstack(y.reshape(row_tiling.point_count, -1, row_size)), 1
    )


def _run_transform(transform: Callable[..., Array], x: Array, tiling: Tiling, *sizes: int) -> Array:
    """Run `transform` in a separate loop, because loop fusion makes it up to 30x slower."""
    if tiling.point_count == 1:  # The transform is the identity.
        return transform(x, tiling, *sizes)
    return call_without_inlining(transform, x, tiling, *sizes)


def _slice_tiles(x: Array, dimension: int, tiling: Tiling) -> Sequence[Array]:
    """Return, for each offset within a tile, the elements of `x` at that offset in all tiles."""
    extent = (tiling.tile_count - 1) * tiling.output_tile_size + 1
    return tuple(
        lax.slice_in_dim(x, offset, offset + extent, tiling.output_tile_size, dimension)
        for offset in range(tiling.input_tile_size)
    )


def _combine_slices(
    matrix: Float[np.ndarray, "outputs slices"], slices: Sequence[Array], axis: int
) -> Array:
    """Return `matrix @ slices` along a new `axis`.

    Elementwise sums avoid the copy into the memory layout that a matmul requires.
    """
    other_axes = tuple(index for index in range(slices[0].ndim + 1) if index != axis)
    terms = (
        jnp.expand_dims(item, axis) * np.expand_dims(column, other_axes)
        for item, column in zip(slices, matrix.T.astype(np.float32), strict=True)
    )
    return functools.reduce(jnp.add, terms)
