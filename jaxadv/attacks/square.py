"""The Square attack (Andriushchenko et al., arXiv 1912.00049): gradient-free random search.

Perturbations in this module are divided by `region.weights` and by epsilon, so they lie in the unit
ball.
"""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar, compute_l2_norm, divide_or_zero, normalize_l2
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.norms.patch_norm import create_window_mask
from jaxadv.core.random import sample_rademacher, sample_uniform
from jaxadv.core.region import Region

State = tuple[Pixels, Scalar]  # the best iterate and its loss
IntLike = Int[Array, ""] | int
Corners = Int[Array, "squares 2"]

# The initial fraction of the image that a square covers, the paper's p. It halves after each step
# index in HALVING_STEPS.
INITIAL_AREA_FRACTION = 0.8
HALVING_STEPS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000])
REFERENCE_STEP_COUNT = 10_000  # the query budget for which HALVING_STEPS is defined
# The number of tiles per axis in the L2 initialization.
TILE_COUNT = 5


class Square(Attack):
    """Perturbs one random square per query, and accepts the update if the margin decreases."""

    # The factor on the step index in the square-size schedule.
    schedule_speedup: float = 1.0
    # Whether to adapt the schedule to `steps` and the mask, and to avoid queries that equal the
    # best iterate. AutoAttack's version does neither.
    fitted: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    norms = ("linf", "l2")
    uses_gradient = False

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        shape = region.image.shape
        if region.norm.name == "linf":
            # Initialize with vertical stripes: one random sign per column and channel.
            perturbation = sample_rademacher(key, (1, *shape[1:]))
        else:
            perturbation = normalize_l2(_sample_tiles(key, shape) * (region.weights > 0))
        point = region.image + region.radius * region.weights * perturbation
        return point, (point, jnp.float32(jnp.inf))

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        is_improved = (observation.loss < state[1]) | (observation.step == 0)
        best_point, best_loss = (
            jnp.where(is_improved, observation.point, state[0]),
            jnp.fmin(observation.loss, state[1]),
        )
        height, width, channel_count = best_point.shape
        speedup = (
            self.schedule_speedup * REFERENCE_STEP_COUNT / self.steps
            if self.fitted
            else self.schedule_speedup
        )
        area_fraction = INITIAL_AREA_FRACTION * 0.5 ** jnp.sum(
            observation.step * speedup > HALVING_STEPS, dtype=jnp.float32
        )
        is_perturbable = (region.weights > 0).any(axis=-1)
        uses_mask = self.fitted and is_perturbable.size > 1
        area_fraction = (
            area_fraction * is_perturbable.mean(dtype=jnp.float32) if uses_mask else area_fraction
        )
        side = jnp.round(jnp.sqrt(area_fraction * height * width)).astype(jnp.int32)
        samples = sample_uniform(key, (5 + channel_count,))
        signs = jnp.where(samples[5:] < 0.5, jnp.float32(-1), jnp.float32(1))
        radii = region.radius * region.weights

        def sample_corners(side: IntLike) -> Corners:
            """Return the top-left corners of two random squares of side length `side`.

            With a mask, each square covers a perturbable pixel.
            """
            relative_positions, max_corner = (
                samples[:4].reshape(2, 2),
                jnp.array([height, width]) - side,
            )
            if not uses_mask:
                return (relative_positions * (max_corner + 1)).astype(jnp.int32)
            scores = ((1 + sample_uniform(key, (3, height, width))[1:]) * is_perturbable).reshape(
                2, -1
            )
            anchor_pixels = jnp.stack(jnp.divmod(scores.argmax(axis=1), width), axis=1)
            return jnp.clip(
                anchor_pixels - (relative_positions * side).astype(jnp.int32), 0, max_corner
            )

        if region.norm.name == "linf":
            side = jnp.clip(side, 1, min(height, width))
            square_mask = create_window_mask(sample_corners(side)[0], side, best_point.shape)
            if self.fitted:
                is_changed = square_mask & (region.room(best_point, signs) > 1e-3 * region.radius)
                signs = jnp.where(is_changed.any(), signs, -signs)
            return best_point + square_mask * (2 * radii * signs), (best_point, best_loss)
        side = jnp.minimum(jnp.maximum(side, 3) | 1, min(height, width))
        perturbation = divide_or_zero(region.unweighted(best_point - region.image), region.radius)
        candidate = _move_mass(perturbation, side, sample_corners(side), samples[4] < 0.5, signs)
        candidate *= region.weights > 0
        return region.image + radii * divide_or_zero(candidate, compute_l2_norm(candidate)), (
            best_point,
            best_loss,
        )


def _move_mass(
    perturbation: Pixels, side: IntLike, corners: Corners, is_transposed: Array, signs: Array
) -> Pixels:
    """Return `perturbation` with the source square's squared norm moved to the target square.

    `corners` contains the target and source corners, and `side` is the side length. The target
    square also receives the unused L2 budget.
    """
    target_corner, source_corner = corners
    target_mask = create_window_mask(target_corner, side, perturbation.shape)
    union_mask = target_mask | create_window_mask(source_corner, side, perturbation.shape)

    def sum_squares_per_channel(values: Pixels) -> Array:
        return jnp.sum(values**2, axis=(0, 1))

    rows, columns = (jnp.arange(perturbation.shape[axis]) - target_corner[axis] for axis in (0, 1))
    update = _build_eta_pattern(rows, columns, side, is_transposed)[..., None] * signs
    update += divide_or_zero(
        perturbation * target_mask, jnp.sqrt(sum_squares_per_channel(perturbation * target_mask))
    )
    budget = jnp.maximum(1 - jnp.sum(perturbation**2), 0) / len(signs) + sum_squares_per_channel(
        perturbation * union_mask
    )
    return jnp.where(
        union_mask,
        update * jnp.sqrt(divide_or_zero(budget, sum_squares_per_channel(update))),
        perturbation,
    )


def _build_eta_pattern(
    rows: Array, columns: Array, side: IntLike, is_transposed: Array | bool
) -> Float[Array, "h w"]:
    """Return the paper's eta with unit L2 norm: a square with a positive and a negative peak.

    `rows` and `columns` are the coordinates relative to the square's top-left corner.
    """
    partial_sums = np.append(
        np.cumsum(1 / np.arange(max(len(rows), len(columns)) + 1, 0, -1) ** 2)[::-1], 0
    )
    tail_sums = jnp.asarray(partial_sums, jnp.float32)  # entry k sums 1 / (j + 1)^2 over j >= k

    def compute_profile(coordinates: Array, start: IntLike, size: IntLike) -> Array:
        profile = (
            tail_sums.at[jnp.abs(coordinates - start - size // 2)].get(mode="clip")
            - tail_sums[side // 2 + 1]
        )
        return jnp.where((coordinates >= start) & (coordinates < start + size), profile, 0)

    def build_peak(start: IntLike, size: IntLike) -> Array:
        row_profile = jnp.where(
            is_transposed, compute_profile(rows, 0, side), compute_profile(rows, start, size)
        )
        column_profile = jnp.where(
            is_transposed, compute_profile(columns, start, size), compute_profile(columns, 0, side)
        )
        peak = jnp.minimum(row_profile[:, None], column_profile)
        return divide_or_zero(peak, compute_l2_norm(peak))

    return (build_peak(0, side // 2) - build_peak(side // 2, side - side // 2)) / np.float32(
        np.sqrt(2)
    )


def _sample_tiles(key: PRNGKeyArray, shape: tuple[int, ...]) -> Pixels:
    """Return the L2 initialization of `shape`: eta patterns with random signs and orientations."""
    side = max(min(shape[:2]) // TILE_COUNT, 1)
    (tile_rows, rows), (tile_columns, columns) = (
        np.divmod(np.arange(size), side) for size in shape[:2]
    )
    signs = sample_rademacher(key, (tile_rows[-1] + 1, tile_columns[-1] + 1, shape[2] + 1))[
        tile_rows
    ][:, tile_columns]
    pattern, transposed_pattern = (
        _build_eta_pattern(jnp.array(rows), jnp.array(columns), side, is_transposed)
        for is_transposed in (False, True)
    )
    return (
        jnp.where(signs[..., :1] > 0, pattern[..., None], transposed_pattern[..., None])
        * signs[..., 1:]
    )


def square(steps: int = 5000, *, restarts: int = 1) -> Square:
    """Build the Square attack (Andriushchenko et al., arXiv 1912.00049), a score-based attack.

        Linf: x = the best iterate, with a random square set to x0 + eps or x0 - eps per channel
        L2:   x = the best iterate, with the squared L2 norm of one square moved to another
        x becomes the best iterate if the margin decreased

    The squares shrink on a schedule that is scaled to `steps`. The attack uses no gradient, so
    gradient masking does not affect it.

    Args:
        steps: The maximum number of queries per attempt, excluding the initial point.
        restarts: The maximum number of attempts per image, including the first.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> result = ja.attack(ja.square(500), model, images, labels, ja.Linf(0.2))
        >>> print(result.success, result.backward_passes)
        [ True False] [0 0]
    """
    return Square(steps, restarts=restarts, fitted=True)
