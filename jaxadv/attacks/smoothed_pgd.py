"""Noise-smoothed PGD: graduated optimization that anneals the input noise and the radius.

An adversarially trained network often thresholds its input. Its gradient near the clean image is
then exact but small, and does not predict the effect of a large perturbation of a few values.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from jaxadv.compiler.bpda import substitute_gradient
from jaxadv.core.array_ops import IntScalar, Pixels, Scalar, compute_cosine_decay, normalize_l2
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal, Logits
from jaxadv.core.random import sample_uniform
from jaxadv.core.region import Region

# The initial radius, as a multiple of epsilon. It is smaller in Linf, where a larger radius mostly
# changes the image's content.
INITIAL_RADIUS_SCALES = {"linf": 1.2, "l2": 2.0, "l1": 2.0, "l0": 2.0}
# The fractions of `steps` after which the radius is epsilon, and the noise is 0.
RADIUS_DECAY_END, NOISE_DECAY_END = 0.7, 0.9
INITIAL_STEP_SIZE, FINAL_STEP_SIZE, MOMENTUM = 0.7, 0.05, 0.5


class State(NamedTuple):
    """The state of one attempt of noise-smoothed PGD."""

    # The target class, or -1 to select the class with the lowest margin at each step.
    target_class: IntScalar
    velocity: Pixels
    point: Pixels  # the iterate in the enlarged ball
    noisy_point: Pixels  # the point at which the next gradient is evaluated


class NoiseSmoothedPGD(Attack):
    """Momentum PGD on gradients at noisy inputs, with the noise and the radius annealed."""

    noise_amplitude: float

    @property
    def name(self) -> str:
        return "graduated"

    @property
    def views(self) -> int:
        return 1

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        rank = (
            brief.attempt % (1 + min(MAX_TARGET_CLASSES, brief.goal.rivals(len(brief.logits)))) - 1
        )
        target_class = jnp.where(rank < 0, -1, brief.goal.rival(brief.logits, rank))
        point = self._add_noise(region.start, region, 0.0, key)
        return point, State(target_class, jnp.zeros_like(point), point, point)

    def view(
        self, image: Pixels, state: State, region: Region, index: Array, key: PRNGKeyArray
    ) -> Pixels:
        return substitute_gradient(image, state.noisy_point)

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        return goal.gap_of(logits, state.target_class)

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        norm, progress = region.norm.name, (observation.step + 1) / jnp.float32(self.steps)
        enlarged_region = region.scaled(
            INITIAL_RADIUS_SCALES[norm] ** jnp.maximum(1 - progress / RADIUS_DECAY_END, 0)
        )
        velocity = MOMENTUM * state.velocity + (1 - MOMENTUM) * normalize_l2(
            observation.gradient * region.weights
        )
        if norm == "linf":
            direction = enlarged_region.radius * jnp.sign(velocity)
        else:
            # The L2 norm of a vertex of the L1 or L0 ball, where each nonzero value is maximal.
            vertex_norm = jnp.sqrt(
                enlarged_region.radius * _get_max_change(region).max() ** (2 if norm == "l0" else 1)
            )
            direction = (enlarged_region.radius if norm == "l2" else vertex_norm) * normalize_l2(
                velocity
            )
        step_size = FINAL_STEP_SIZE + INITIAL_STEP_SIZE * compute_cosine_decay(
            observation.step / jnp.float32(self.steps)
        )
        point = enlarged_region.project(state.point - step_size * region.weights * direction)
        return point, State(
            state.target_class, velocity, point, self._add_noise(point, region, progress, key)
        )

    def _add_noise(
        self, point: Pixels, region: Region, progress: Scalar | float, key: PRNGKeyArray
    ) -> Pixels:
        amplitude = jnp.minimum(
            self.noise_amplitude * _get_pixel_range(region), _get_max_change(region)
        )
        samples = 2 * sample_uniform(key, point.shape) - 1
        return jnp.clip(
            point + amplitude * jnp.maximum(1 - progress / NOISE_DECAY_END, 0) * samples,
            *region.bounds,
        )


def _get_max_change(region: Region) -> Pixels:
    """Return the maximum absolute change of each value in `region`."""
    return jnp.minimum(
        region.norm.get_max_delta(region.radius * region.weights), _get_pixel_range(region)
    )


def _get_pixel_range(region: Region) -> Scalar:
    """Return the width of `region.bounds`, or if it is infinite, the range of feasible values."""
    pixel_range = region.bounds[1] - region.bounds[0]
    return (
        jnp.float32(pixel_range)
        if pixel_range < jnp.inf
        else region.upper.max() - region.lower.min()
    )


def graduated(
    steps: int = 50, *, restarts: int = 1 + MAX_TARGET_CLASSES, noise: float = 0.5
) -> NoiseSmoothedPGD:
    """Build noise-smoothed PGD, original to jaxadv, for a model whose loss has plateaus.

        v = 0.5 * v + 0.5 * g / |g|, with g evaluated at y + uniform noise
        y = y - step * v / |v|, projected onto an enlarged ball    # sign(v) in Linf
        x = P(y)

    The noise decays to 0, and the radius decays to eps. Use the attack on a model that thresholds
    its input.

    Args:
        steps: The maximum number of steps per attempt.
        restarts: The maximum number of attempts per image. The first is untargeted, and each later
            attempt uses the next target class in descending order of clean logit.
        noise: The initial noise amplitude per value, as a fraction of the pixel range. It is capped
            at the change that the threat model allows for that value.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> print(ja.attack(ja.graduated(), model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """
    return NoiseSmoothedPGD(steps, noise, restarts=restarts)
