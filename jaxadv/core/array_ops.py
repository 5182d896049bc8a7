"""Array operations shared by the norms and the attacks. Each operates on a single image."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

Pixels = Float[Array, "h w c"]
Scalar = Float[Array, ""]
BoolScalar = Bool[Array, ""]
IntScalar = Int[Array, ""]


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Return `numerator / denominator`, or 0 where `denominator` is not positive."""
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 0)


def compute_l2_norm(values: Array) -> Scalar:
    """Return the L2 norm of `values`."""
    return jnp.sqrt(jnp.sum(values**2))


def normalize_l2(values: Array) -> Array:
    """Return `values` scaled to unit L2 norm; a zero array stays zero."""
    # Divide by the maximum magnitude first, because squaring a value such as 1e-25 underflows in
    # float32.
    values = divide_or_zero(values, jnp.max(jnp.abs(values)))
    return divide_or_zero(values, compute_l2_norm(values))


def compute_max_magnitude(values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Return the maximum absolute value along `axis`, ignoring infinite and NaN entries."""
    return jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max(axis)


def compute_pixel_norms(perturbation: Pixels) -> Float[Array, "h w"]:
    """Return the L2 norm of each pixel of `perturbation`. The EPGD score is their mean."""
    # Use strided slices, because indexing the channel axis leaves a trailing axis of size 1, which
    # XLA sums 20 times more slowly.
    rows, channel_count = perturbation.reshape(len(perturbation), -1), perturbation.shape[-1]
    planes = (
        lax.slice_in_dim(rows, channel, None, channel_count, axis=1)
        for channel in range(channel_count)
    )
    return jnp.sqrt(sum(plane**2 for plane in planes))


def compute_cosine_decay(progress: Scalar) -> Scalar:
    """Return the cosine decay factor: 1 at `progress` 0, and 0 at `progress` 1."""
    return (1 + jnp.cos(jnp.pi * progress)) / 2


def allocate_budget(scores: Pixels, costs: Pixels, budget: Scalar) -> Pixels:
    """Allocate `budget` greedily by descending score, and return each entry's selected fraction.

    Fully selecting an entry consumes its value in `costs`. `scores` must be non-negative. An entry
    with score 0 is never selected, and ties go to the lowest index.
    """
    # Non-negative floats have the same order as their bit patterns.
    score_bits = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32).ravel()
    tie_breakers = jnp.arange(score_bits.size, 0, -1, dtype=jnp.int32)
    pending_costs = jnp.where(score_bits > 0, jnp.broadcast_to(costs, scores.shape).ravel(), 0)
    is_selected = jnp.zeros(score_bits.shape, bool)
    for priorities, bit_count in ((score_bits, 31), (tie_breakers, score_bits.size.bit_length())):
        threshold = _find_priority_threshold(priorities, bit_count, pending_costs, budget)
        is_selected |= (priorities > threshold) & (pending_costs > 0)
        budget -= jnp.sum(jnp.where(priorities > threshold, pending_costs, 0))
        pending_costs = jnp.where(priorities == threshold, pending_costs, 0)
    return jnp.where(is_selected, 1, jnp.clip(divide_or_zero(budget, pending_costs), 0, 1)).reshape(
        scores.shape
    )


def _find_priority_threshold(
    priorities: Int[Array, " values"],
    bit_count: int,
    costs: Float[Array, " values"],
    budget: Scalar,
) -> IntScalar:
    """Return the priority threshold at which the cumulative `costs` reach `budget`.

    This is a binary search over `bit_count` bits, because sorts and cumulative sums are slow on
    CPU.
    """

    def select_bit(index: Array, threshold: IntScalar) -> IntScalar:
        candidate = threshold | (jnp.int32(1 << bit_count - 1) >> index.astype(jnp.int32))
        return jnp.where(
            jnp.sum(jnp.where(priorities >= candidate, costs, 0)) >= budget, candidate, threshold
        )

    return lax.fori_loop(0, bit_count, select_bit, jnp.int32(0))
