"""NES (Ilyas et al., arXiv 1804.08598) on the L2 sphere, with one update per query.

Directions in this module are unit vectors, before multiplication by `region.weights`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxadv.attacks.noise import orthonormalize_direction, sample_low_frequency_noise
from jaxadv.core.array_ops import Pixels, Scalar, divide_or_zero, normalize_l2
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.region import Region
from jaxadv.core.tree import select_tree

# Sigma is the norm of the noise that a query adds to the direction.
INITIAL_SIGMA, MIN_SIGMA = 0.5, 0.02
# The weights of the latest query in the moving averages of the loss and of the absolute slope.
LOSS_AVERAGE_RATE, SLOPE_AVERAGE_RATE = 0.3, 0.1
# The clipping threshold for a finite-difference slope, as a multiple of the mean absolute slope.
MAX_NORMALIZED_SLOPE = 3


class State(NamedTuple):
    """The current query, `direction + sigma * noise`, and the moving averages."""

    direction: Pixels
    noise: Pixels
    sigma: Scalar
    mean_loss: Scalar
    mean_absolute_slope: Scalar


class NES(Attack):
    """Updates the perturbation direction from finite differences of the margin along noise."""

    norms = ("l2",)
    uses_gradient = False

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        direction, zero = (
            normalize_l2(sample_low_frequency_noise(region, jnp.int32(0), key)),
            jnp.float32(0),
        )
        return _to_point(direction, region), State(direction, 0 * direction, zero, zero, zero)

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        # The first point may be the caller's `start` instead of the one from `init`.
        initial_direction = normalize_l2(region.unweighted(observation.point - region.image))
        state = select_tree(
            observation.step == 0,
            state._replace(direction=initial_direction, mean_loss=observation.loss),
            state,
        )
        loss_difference = jnp.nan_to_num(observation.loss - state.mean_loss, posinf=0, neginf=0)
        slope, query_count = (
            divide_or_zero(loss_difference, state.sigma),
            jnp.maximum(observation.step, 1).astype(jnp.float32),
        )
        mean_absolute_slope = state.mean_absolute_slope + (
            jnp.abs(slope) - state.mean_absolute_slope
        ) * jnp.maximum(SLOPE_AVERAGE_RATE, 1 / query_count)
        decay = jnp.sqrt(jnp.maximum(1 - query_count / self.steps, 0))
        step_size = (
            jnp.clip(
                divide_or_zero(slope, mean_absolute_slope),
                -MAX_NORMALIZED_SLOPE,
                MAX_NORMALIZED_SLOPE,
            )
            * decay
            / jnp.sqrt(query_count)
        )
        direction = normalize_l2(state.direction - step_size * state.noise)

        noise = orthonormalize_direction(
            sample_low_frequency_noise(region, observation.step, key), direction
        )
        sigma = jnp.maximum(INITIAL_SIGMA * decay, MIN_SIGMA)
        state = State(
            direction,
            noise,
            sigma,
            state.mean_loss + LOSS_AVERAGE_RATE * loss_difference,
            mean_absolute_slope,
        )
        return _to_point(direction + sigma * noise, region), state


def _to_point(direction: Pixels, region: Region) -> Pixels:
    """Return the point at twice the radius along `direction`.

    The projection then redistributes the norm lost to pixel-range clipping over the other values.
    """
    return region.image + 2 * region.radius * region.weights * direction


def nes(steps: int = 5000, *, restarts: int = 1) -> NES:
    """Build a variant of NES (Ilyas et al., arXiv 1804.08598), a score-based attack in L2.

        u = low-frequency noise, orthogonal to the direction v
        v = unit(v - rate * u * (margin(x0 + eps * unit(v + sigma * u)) - its moving average))

    The learning rate and sigma decay to nearly 0 over `steps`.

    Args:
        steps: The maximum number of queries per attempt, excluding the initial point.
        restarts: The maximum number of attempts per image, including the first.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> result = ja.attack(ja.nes(200), model, images, labels, ja.L2(1.0), access="scores")
        >>> print(result.success)
        [ True False]
    """
    return NES(steps, restarts=restarts)
