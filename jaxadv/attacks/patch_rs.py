"""Patch-RS (Croce et al., arXiv 2006.12834): random search over a patch's position and content."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.norms.patch_norm import compute_window_sums, create_window_mask, find_best_corner
from jaxadv.core.random import sample_uniform
from jaxadv.core.region import Region

State = tuple[Pixels, Scalar]  # the best iterate and its loss

# The number of steps between position updates; the other steps update the content.
POSITION_UPDATE_INTERVAL = 4
# The initial maximum shift of the patch, as a fraction of the image side.
INITIAL_MAX_SHIFT = 0.75
# The initial side of the square that a content update resamples, as a fraction of the patch side.
INITIAL_SIDE_FRACTION = 0.65
# A content update changes a single pixel once `progress` reaches SINGLE_PIXEL_PROGRESS, and a
# single channel once it reaches twice that value.
SINGLE_PIXEL_PROGRESS = 0.3


class PatchRS(Attack):
    """Shifts or partly resamples the patch, and accepts the update unless the margin increases."""

    norms = ("patch",)
    uses_gradient = False

    @property
    def name(self) -> str:
        return "patch-rs"

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        samples = sample_uniform(key, region.image.shape)
        corner = _select_position(region, samples[..., 0])
        colors = jnp.where(samples < 0.5, region.lower, region.upper)
        point = jnp.where(
            create_window_mask(corner, region.radius, samples.shape), colors, region.image
        )
        return point, (point, jnp.float32(jnp.inf))

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        # Also accept an equal loss, so that the search continues where the loss is constant.
        best_point = jnp.where(
            (observation.loss <= state[1]) | (observation.step == 0), observation.point, state[0]
        )
        corner = jnp.asarray(region.get_parameters(best_point), jnp.int32)
        progress = observation.step / jnp.float32(self.steps)
        point = jnp.where(
            observation.step % POSITION_UPDATE_INTERVAL == 0,
            _shift_patch(best_point, corner, progress, region, key),
            _resample_square(best_point, corner, progress, region, key),
        )
        return point, (best_point, jnp.fmin(observation.loss, state[1]))


def _select_position(region: Region, scores: Float[Array, "h w"]) -> Int[Array, " 2"]:
    """Return the top-left corner that maximizes `scores` times the patch's perturbable area."""
    mask = (region.upper > region.lower).astype(jnp.float32)
    return find_best_corner(jnp.maximum(compute_window_sums(mask, region.radius), 0) * scores)


def _shift_patch(
    point: Pixels, corner: Array, progress: Scalar, region: Region, key: PRNGKeyArray
) -> Pixels:
    """Return `point` with the patch at `corner` shifted by a random offset."""
    max_shift = jnp.ceil(INITIAL_MAX_SHIFT * (1 - progress) ** 2 * max(point.shape[:2])).astype(
        jnp.int32
    )
    is_in_range = create_window_mask(corner - max_shift, 2 * max_shift + 1, (*point.shape[:2], 1))[
        ..., 0
    ]
    new_corner = _select_position(
        region, sample_uniform(key, is_in_range.shape) * jnp.where(is_in_range, 1, 1e-6)
    )
    flat_offset = jnp.vdot(new_corner - corner, jnp.array([point[0].size, point.shape[2]]))
    content = jnp.roll(point.ravel(), flat_offset).reshape(point.shape)
    return jnp.where(
        create_window_mask(new_corner, region.radius, point.shape), content, region.image
    )


def _resample_square(
    point: Pixels, corner: Array, progress: Scalar, region: Region, key: PRNGKeyArray
) -> Pixels:
    """Return `point` with a random square of the patch set to a bound in each channel."""
    channel_count = point.shape[2]
    samples = sample_uniform(key, (4,))
    initial_side = jnp.maximum(INITIAL_SIDE_FRACTION * region.radius, 1)
    side = jnp.round(initial_side ** jnp.maximum(1 - progress / SINGLE_PIXEL_PROGRESS, 0))
    square_corner = corner + jnp.floor(samples[:2] * (region.radius - side + 1)).astype(jnp.int32)
    # A color has one bit per channel. One channel is forced to its opposite bound, so that the
    # query differs from the best iterate.
    channel_bits = 1 << np.indices(point.shape, np.int32)[2]
    flipped_channel = jnp.floor(samples[2] * channel_count).astype(jnp.int32)
    is_low = point[*square_corner, flipped_channel] < sum(region.bounds) / 2
    color_bits = (samples[3] * 2**channel_count).astype(jnp.int32) & ~(
        1 << flipped_channel
    ) | is_low << flipped_channel
    updated_bits = jnp.where(progress < 2 * SINGLE_PIXEL_PROGRESS, -1, 1 << flipped_channel)
    update_mask = create_window_mask(square_corner, side, point.shape) & (
        channel_bits & updated_bits > 0
    )
    return jnp.where(
        update_mask, jnp.where(channel_bits & color_bits > 0, region.upper, region.lower), point
    )


def patch_rs(steps: int = 5000, *, restarts: int = 1) -> PatchRS:
    """Build Patch-RS (Croce et al., arXiv 2006.12834), a score-based attack for the `Patch` threat.

        x = the best patch, shifted, or with a random square set to a bound in each channel
        x becomes the best patch unless the margin increased

    The shifts and the squares shrink on a schedule that is scaled to `steps`. The attack uses only
    the model outputs, so gradient masking does not affect it.

    Args:
        steps: The maximum number of queries per attempt, excluding the initial point.
        restarts: The maximum number of attempts per image, including the first.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> result = ja.attack(ja.patch_rs(200), model, images, labels, ja.Patch(2))
        >>> print(result.success, result.backward_passes)
        [ True False] [0 0]
    """
    return PatchRS(steps, restarts=restarts)
