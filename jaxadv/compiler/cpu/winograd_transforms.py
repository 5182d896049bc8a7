"""Winograd's transform matrices for one axis (Lavin and Gray, arXiv 1509.09308).

An input tile and the kernel are evaluated as polynomials at a few points, multiplied pointwise,
and interpolated to an output tile. This needs fewer multiplications than one per tap and output.
"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float

from jaxadv.compiler.windows import WindowAxis

# The finite interpolation points; the last point is infinity. They cause less rounding error than
# the standard points 0, 1, -1, 2, -2.
INTERPOLATION_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0, 2.0, -0.5)


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    """The tile geometry of one axis, and its kernel, input and output transform matrices."""

    input_size: int
    pad_before: int
    output_size: int
    kernel_transform: Float[np.ndarray, "points taps"]
    input_transform: Float[np.ndarray, "points input_tile"]
    output_transform: Float[np.ndarray, "output_tile points"]

    @property
    def point_count(self) -> int:
        return len(self.input_transform)

    @property
    def input_tile_size(self) -> int:
        """The number of input pixels that one tile reads."""
        return self.input_transform.shape[1]

    @property
    def output_tile_size(self) -> int:
        """The number of outputs of one tile, which is also the stride between tiles."""
        return len(self.output_transform)

    @property
    def tile_count(self) -> int:
        return -(-self.output_size // self.output_tile_size)

    @functools.cached_property
    def input_gradient_tiling(self) -> "Tiling":
        """The tiling of the input gradient, which flips the tiles instead of the kernel."""
        pad_before = self.input_tile_size - self.output_tile_size - self.pad_before
        flipped = self.input_transform[:, ::-1], self.output_transform[::-1]
        return Tiling(
            self.output_size, pad_before, self.input_size, self.kernel_transform, *flipped
        )

    @functools.cached_property
    def kernel_gradient_tiling(self) -> "Tiling":
        """The tiling whose input transform is the transpose of `output_transform`."""
        return dataclasses.replace(
            self, input_size=self.output_size, pad_before=0, input_transform=self.output_transform.T
        )


@functools.cache
def list_tilings(axis: WindowAxis, max_points: int) -> list[Tiling]:
    """Return the tilings of a stride-1 `axis` with at most `max_points` interpolation points.

    More points reduce the multiplication count but increase the rounding error.
    """
    if axis == WindowAxis(input_size=2, tap_count=3, stride=1, pad_before=1, pad_after=1):
        # Both outputs reuse the product with the middle tap, as in Karatsuba's algorithm.
        kernel_transform = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
        input_transform = np.array([[1, 1], [0, 1], [1, 0]])
        return [
            Tiling(2, 0, 2, kernel_transform, input_transform, np.array([[1, 1, 0], [1, 0, 1]]))
        ]
    tile_sizes = [1] if axis.tap_count == 1 else range(2, max_points - axis.tap_count + 2)
    return [_build_tiling(axis, tile_size) for tile_size in tile_sizes]


def _build_tiling(axis: WindowAxis, output_tile_size: int) -> Tiling:
    point_count = output_tile_size + axis.tap_count - 1

    def build_vandermonde_matrix(column_count: int) -> Float[np.ndarray, "points columns"]:
        finite_rows = np.vander(
            INTERPOLATION_POINTS[: point_count - 1], column_count, increasing=True
        )
        return np.vstack([finite_rows, np.eye(column_count)[-1]])

    input_transform = np.linalg.inv(build_vandermonde_matrix(point_count)).T.round(12)
    return Tiling(
        axis.input_size,
        axis.pad_before,
        axis.output_size,
        build_vandermonde_matrix(axis.tap_count),
        input_transform,
        build_vandermonde_matrix(output_tile_size).T,
    )
