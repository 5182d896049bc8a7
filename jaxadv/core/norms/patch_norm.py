"""The patch norm: the side length of the smallest square that covers every perturbed pixel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar, divide_or_zero
from jaxadv.core.norms.sparse_norms import L0Norm


@dataclasses.dataclass(frozen=True)
class PatchNorm(L0Norm):
    """A variant of L0 whose support is one square window.

    It stores the image `shape`, because `Region` passes flattened arrays.
    """

    shape: tuple[int, ...] = ()

    def compute_norm(self, perturbation: Pixels) -> Scalar:
        top_left, bottom_right = find_bounding_box(
            perturbation.reshape(self.shape or perturbation.shape)
        )
        return jnp.maximum(bottom_right - top_left + 1, 0).max().astype(jnp.float32)

    def compute_steepest_step(self, gradient: Pixels, headroom: Pixels, radius: Scalar) -> Pixels:
        window_mask = self._select_window(jnp.abs(gradient) * headroom, radius)
        return divide_or_zero(jnp.sign(gradient) * headroom * window_mask, radius)

    def compute_shortest_step(self, slopes: Pixels, headroom: Pixels, gain: Scalar) -> Pixels:
        raise NotImplementedError(
            "`Region.shortest` is not implemented for the `Patch` threat; use an attack that "
            "supports `Patch`, such as `patch_search`."
        )

    def sample_perturbation(
        self, key: PRNGKeyArray, is_unmasked: Bool[Array, "h w c"], radius: Scalar
    ) -> Pixels:
        samples = is_unmasked * jax.random.uniform(key, is_unmasked.shape, jnp.float32, -1, 1)
        return samples * self._select_window(jnp.abs(samples), radius)

    def project_perturbation(
        self, perturbation: Pixels, headroom: Pixels, radius: Scalar
    ) -> Pixels:
        """Zero `perturbation` outside the window that minimizes the L2 projection error.

        The error is computed after clipping to `headroom`.
        """
        clipped = jnp.minimum(jnp.abs(perturbation), headroom)
        return perturbation * self._select_window(
            clipped * (2 * jnp.abs(perturbation) - clipped), radius
        )

    def _select_window(self, scores: Pixels, side: Scalar) -> Bool[Array, "..."]:
        """Return the mask of the `side` x `side` window with the highest sum of `scores`."""
        corner = find_best_corner(compute_window_sums(scores.reshape(self.shape), side))
        return create_window_mask(corner, side, self.shape).reshape(scores.shape)


# The functions below merge the column and channel axes, because XLA is slow if the last axis has
# size 3.


def create_window_mask(
    corner: Array, side: Array | int, shape: tuple[int, ...]
) -> Bool[Array, "h w c"]:
    """Return a mask of `shape` for the `side` x `side` window with top-left index `corner`."""
    rows, columns = np.indices(shape, np.float32)[:2].reshape(2, -1)
    # Without the barrier, XLA recomputes `center` and `half_side` for each pixel.
    center, half_side = lax.optimization_barrier((corner + (side - 1) / 2, jnp.float32(side) / 2))
    distances = jnp.maximum(jnp.abs(rows - center[0]), jnp.abs(columns - center[1]))
    return (distances < half_side).reshape(shape)


def compute_window_sums(values: Pixels, side: Scalar | int) -> Float[Array, "h w"]:
    """Return the sum of `values` over each `side` x `side` window, indexed by its top-left pixel.

    The sum is -inf for a window that extends beyond the image.
    """

    def create_band_matrix(size: int, channel_count: int) -> tuple[Array, Array]:
        offsets = jnp.arange(size * channel_count) // channel_count - jnp.arange(size)[:, None]
        band = ((offsets >= 0) & (offsets < side)).astype(jnp.float32)
        return band, jnp.arange(size) <= jnp.maximum(size - side, 0)

    (row_band, is_valid_row), (column_band, is_valid_column) = (
        create_band_matrix(len(values), 1),
        create_band_matrix(*values.shape[1:]),
    )
    sums = row_band @ (values.reshape(len(values), -1) @ column_band.T)
    return jnp.where(is_valid_row[:, None] & is_valid_column, sums, -jnp.inf)


def find_best_corner(scores: Float[Array, "h w"]) -> Int[Array, " 2"]:
    """Return the row and column of the maximum of `scores`."""
    return jnp.stack(jnp.divmod(scores.argmax(), scores.shape[1])).astype(jnp.int32)


def find_bounding_box(perturbation: Pixels) -> tuple[Int[Array, " 2"], Int[Array, " 2"]]:
    """Return the minimum and maximum (row, column) of the nonzero values of `perturbation`.

    If `perturbation` is all zero, the maximum is (-1, -1).
    """
    nonzero = (perturbation != 0).astype(jnp.float32).reshape(len(perturbation), -1)
    column_counts = (jnp.ones(len(perturbation)) @ nonzero).reshape(perturbation.shape[1:])
    axis_masks = nonzero.sum(axis=1) > 0, column_counts.sum(axis=1) > 0
    last_indices = [jnp.where(mask, jnp.arange(len(mask)), -1).max() for mask in axis_masks]
    return jnp.stack([mask.argmax() for mask in axis_masks]), jnp.stack(last_indices)


PATCH_NORM = PatchNorm("patch")
