"""L1-APGD (Croce and Hein, arXiv 2103.01208), with the multi-epsilon schedule of three radii."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import PRNGKeyArray

from jaxadv.attacks.apgd import Iterate
from jaxadv.compiler.bpda import substitute_gradient
from jaxadv.core.array_ops import IntScalar, Pixels, Scalar, allocate_budget, divide_or_zero
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal, Logits
from jaxadv.core.region import Region
from jaxadv.core.tree import select_tree

# The fraction of `steps` in each of the first two phases, with radii 3 eps and 2 eps.
PHASE_FRACTION = 0.3
CHECKPOINT_INTERVAL = 0.04  # the number of steps between checkpoints, as a fraction of `steps`
INITIAL_SPARSITY = 0.2  # the fraction of the values that the first step updates
# A checkpoint sets `coordinate_count` to the L0 norm of the best perturbation divided by
# DECAY_FACTOR, and divides `step_size` by DECAY_FACTOR.
DECAY_FACTOR = 1.5
# If `coordinate_count` drops below this fraction of its previous value, `step_size` is reset to 1.
STABLE_SPARSITY_RATIO = 0.95
MIN_STEP_SIZE = 0.1


class State(NamedTuple):
    """The state of one L1-APGD attempt."""

    target_class: IntScalar
    point: Pixels  # the iterate in the L1 ball of the current phase, of radius 1 to 3 eps
    step_size: Scalar  # as a multiple of the radius of the current phase
    coordinate_count: Scalar  # k, the number of values that a step updates
    best: Iterate


class APGDL1(Attack):
    """L1-APGD: signed-gradient steps on the top k coordinates, with an adaptive sparsity k."""

    max_target_class_count: int = struct.field(pytree_node=False)

    norms = ("l1",)

    @property
    def name(self) -> str:
        return "apgd-l1"

    @property
    def views(self) -> int:
        return 1

    def attempts(self, target_class_count: int) -> int:
        return self.restarts * min(self.max_target_class_count, target_class_count)

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        target_class = brief.goal.rival(brief.logits, brief.attempt // self.restarts)
        point = region.scaled(3).sample(key)
        coordinate_count, best = (
            jnp.float32(INITIAL_SPARSITY * point.size),
            Iterate(point, point, jnp.float32(0)),
        )
        return point, State(target_class, point, jnp.float32(1), coordinate_count, best)

    def view(
        self, image: Pixels, state: State, region: Region, index: Array, key: PRNGKeyArray
    ) -> Pixels:
        return substitute_gradient(image, state.point)

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        return goal.gaps(logits)[state.target_class]

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        radius_scale = self._get_radius_scale(observation.step)
        is_new_phase = (observation.step == 0) | (
            radius_scale != self._get_radius_scale(observation.step - 1)
        )
        current = Iterate(state.point, observation.gradient, observation.loss)
        best = select_tree(is_new_phase | (observation.loss < state.best.loss), current, state.best)

        is_checkpoint = ~is_new_phase & (
            observation.step % jnp.maximum(jnp.int32(CHECKPOINT_INTERVAL * self.steps), 1) == 0
        )
        coordinate_count = jnp.where(
            is_checkpoint,
            jnp.sum(best.point != region.image) / DECAY_FACTOR,
            state.coordinate_count,
        )
        should_reset = is_checkpoint & (
            coordinate_count < STABLE_SPARSITY_RATIO * state.coordinate_count
        )
        step_size = jnp.where(
            is_checkpoint,
            jnp.maximum(state.step_size / DECAY_FACTOR, MIN_STEP_SIZE),
            state.step_size,
        )
        step_size = jnp.where(should_reset | is_new_phase, 1, step_size)
        point, gradient, _ = select_tree(should_reset, best, current)

        enlarged_region = region.scaled(self._get_radius_scale(observation.step + 1))
        magnitudes = (
            jnp.abs(gradient) * region.weights * (enlarged_region.room(point, -gradient) > 0)
        )
        top_k_mask = allocate_budget(
            magnitudes, jnp.float32(1), jnp.maximum(jnp.floor(coordinate_count), 1)
        )
        direction = (
            enlarged_region.radius
            * region.weights
            * divide_or_zero(top_k_mask, top_k_mask.sum())
            * jnp.sign(gradient)
        )
        point = enlarged_region.project(point - step_size * direction)
        return point, State(state.target_class, point, step_size, coordinate_count, best)

    def _get_radius_scale(self, step_index: Array) -> Scalar:
        """Return the radius at `step_index` in units of epsilon: 3, 2 or 1."""
        return 3 - jnp.clip(jnp.floor(step_index / (PHASE_FRACTION * self.steps)), 0, 2)


def apgd_l1(steps: int = 100, *, restarts: int = 1, rivals: int = MAX_TARGET_CLASSES) -> APGDL1:
    """Build L1-APGD (Croce and Hein, arXiv 2103.01208), on the margin of each target class in turn.

        x = P(x - step * sign(g) / k), on the k values with the largest |g| that are not at a bound

    k follows the sparsity of the best iterate. The radius is 3 eps, then 2 eps, then eps; each
    iterate is also projected onto the epsilon ball, and tested for success there.

    Args:
        steps: The maximum number of steps per attempt.
        restarts: The maximum number of attempts per target class.
        rivals: The number of target classes, by descending clean logit.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> print(ja.attack(ja.apgd_l1(), model, images, labels, ja.L1(5.0)).success)
        [ True False]
    """
    return APGDL1(steps, rivals, restarts=restarts)
