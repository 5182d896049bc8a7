"""Sparse-RS (Croce et al., arXiv 2006.12834): random search over sparse perturbations."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar, divide_or_zero
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.random import sample_uniform
from jaxadv.core.region import Region

State = tuple[Pixels, Scalar]  # the best iterate and its loss
Vector = Float[Array, " values"]

# The fraction of the perturbed values that the first step swaps.
INITIAL_SWAP_FRACTION = 0.4
# The fraction of `steps` after which each step swaps a single value.
SINGLE_SWAP_PROGRESS = 0.2
# The probability that a step prefers neighbors of perturbed pixels, which share a receptive field.
NEIGHBOR_PROBABILITY = 0.5
# The fraction of the L1 radius to allocate; below 1, so that projection leaves each point
# unchanged.
L1_BUDGET_FRACTION = 0.9995


class SparseRS(Attack):
    """Swaps some perturbed values for others, and accepts the swap unless the margin increases."""

    norms = ("l1", "l0")
    uses_gradient = False

    @property
    def name(self) -> str:
        return "sparse-rs"

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        point = _swap_values(region.start, jnp.float32(0), region, key)
        return point, (point, jnp.float32(jnp.inf))

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        # Also accept an equal loss, so that the search continues where the loss is constant.
        best_point = jnp.where(
            (observation.loss <= state[1]) | (observation.step == 0), observation.point, state[0]
        )
        swap_fraction = (
            INITIAL_SWAP_FRACTION
            * jnp.maximum(1 - observation.step / jnp.float32(SINGLE_SWAP_PROGRESS * self.steps), 0)
            ** 2
        )
        return _swap_values(best_point, swap_fraction, region, key), (
            best_point,
            jnp.fmin(observation.loss, state[1]),
        )


def _swap_values(point: Pixels, swap_fraction: Scalar, region: Region, key: PRNGKeyArray) -> Pixels:
    """Reset `swap_fraction` of the perturbed values, at least one, and reallocate the budget."""
    reset_samples, sign_samples, sort_keys = sample_uniform(key, (3, *point.shape))
    perturbation = region.unweighted(point - region.image)
    is_perturbed = perturbation != 0
    is_reset = is_perturbed & (
        reset_samples <= jnp.maximum(swap_fraction, jnp.where(is_perturbed, reset_samples, 1).min())
    )
    is_retained = is_perturbed & ~is_reset

    max_increase, max_decrease = (region.room(region.image, jnp.float32(sign)) for sign in (1, -1))
    is_positive = jnp.where(
        is_retained,
        perturbation > 0,
        sign_samples * (max_increase**2 + max_decrease**2) < max_increase**2,
    )
    max_change = jnp.where(is_positive, max_increase, max_decrease)
    is_saturated = is_retained & (jnp.abs(perturbation) > 0.999 * max_change)
    is_preferred = _dilate_mask(is_perturbed) & (sign_samples.ravel()[0] < NEIGHBOR_PROBABILITY)
    # Allocate the L1 budget first to a retained value that has not reached its bound.
    sort_keys = jnp.where(is_retained, -1, sort_keys + ~is_preferred)
    sort_keys = jnp.where((max_change > 0) & ~is_saturated & ~is_reset, sort_keys, jnp.inf)
    is_l1 = region.norm.name == "l1"
    costs, budget = (
        (max_change, region.radius * L1_BUDGET_FRACTION)
        if is_l1
        else (jnp.ones_like(max_change), region.radius)
    )
    allocation = _allocate_budget(
        is_saturated.astype(jnp.float32).ravel(), sort_keys.ravel(), costs.ravel(), budget
    )
    return region.image + region.weights * jnp.where(
        is_positive, max_change, -max_change
    ) * allocation.reshape(max_change.shape)


def _allocate_budget(
    allocation: Vector, sort_keys: Vector, costs: Vector, budget: Scalar
) -> Vector:
    """Extend `allocation` in ascending order of `sort_keys` until its cost reaches `budget`.

    Each entry is the allocated fraction of one value. Most steps allocate a single value, for which
    the general greedy allocation in `array_ops` would take ten times as long as the forward pass of
    a small model.
    """

    def body_fn(carry: tuple[Vector, Scalar, Scalar]) -> tuple[Vector, Scalar, Scalar]:
        allocation, remaining_budget, min_key = carry
        # `sort_keys` are uniform samples, so the values with keys from `min_key` to `max_key` cost
        # about half of `remaining_budget`.
        max_key = min_key + 0.5 * divide_or_zero(remaining_budget, costs.sum())
        is_candidate = (sort_keys >= min_key) & (sort_keys <= max_key)
        max_key = jnp.where(jnp.sum(is_candidate * costs) <= remaining_budget, max_key, min_key)
        is_selected = (sort_keys >= min_key) & (sort_keys <= max_key)
        selected_cost = jnp.sum(is_selected * costs)
        allocation = jnp.where(
            is_selected, jnp.minimum(divide_or_zero(remaining_budget, selected_cost), 1), allocation
        )
        return (
            allocation,
            remaining_budget - selected_cost,
            jnp.where(sort_keys > max_key, sort_keys, jnp.inf).min(),
        )

    initial_carry = allocation, budget - jnp.sum(allocation * costs), sort_keys.min()
    return lax.while_loop(
        lambda carry: (carry[1] > 0) & (carry[2] < jnp.inf), body_fn, initial_carry
    )[0]


def _dilate_mask(mask: Bool[Array, "h w c"]) -> Bool[Array, "h w 1"]:
    """Return the pixels whose 3 x 3 neighborhood has a True value of `mask` in any channel."""
    padded = jnp.pad(mask.any(axis=-1, keepdims=True), ((1, 1), (1, 1), (0, 0)))
    padded = padded[:-2] | padded[1:-1] | padded[2:]
    return padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]


def sparse_rs(steps: int = 5000, *, restarts: int = 1) -> SparseRS:
    """Build Sparse-RS (Croce et al., arXiv 2006.12834), a score-based attack in L0 and L1.

        x = the best iterate, with some perturbed values reset and random others set to a bound
        x becomes the best iterate unless the margin increased

    It uses only the model outputs, so gradient masking does not affect it.

    Args:
        steps: The maximum number of queries per attempt, excluding the initial point.
        restarts: The maximum number of attempts per image, including the first.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> result = ja.attack(ja.sparse_rs(500), model, images, labels, ja.L0(8))
        >>> print(result.success, result.backward_passes)
        [ True False] [0 0]
    """
    return SparseRS(steps, restarts=restarts)
