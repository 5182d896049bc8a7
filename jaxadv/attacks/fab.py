"""The targeted Fast Adaptive Boundary attack (Croce and Hein, arXiv 1907.02044)."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import PRNGKeyArray

from jaxadv.core.array_ops import BoolScalar, IntScalar, Pixels, Scalar, divide_or_zero
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal, Logits
from jaxadv.core.region import Region
from jaxadv.errors import InputError

# The paper's eta, beta and alpha_max.
EXTRAPOLATION_FACTOR, BACKWARD_STEP_FACTOR, MAX_BIAS = 1.05, 0.9, 0.1


class State(NamedTuple):
    """The state of one FAB attempt."""

    target_class: IntScalar
    # The number of iterations, excluding backward steps, which also cost a model evaluation.
    iteration_count: IntScalar
    was_backward_step: BoolScalar


class FAB(Attack):
    """Projection onto the linearized boundary of a target class, biased toward the clean image."""

    max_target_class_count: int = struct.field(pytree_node=False)

    norms = ("linf", "l2", "l1")
    roams = True

    @property
    def name(self) -> str:
        return "fab-t"

    def attempts(self, target_class_count: int) -> int:
        return min(self.max_target_class_count, target_class_count)

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        target_class = brief.goal.rival(brief.logits, brief.attempt)
        return region.start, State(target_class, jnp.int32(0), jnp.bool(True))

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        return goal.shortfall_of(logits, state.target_class)

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        iterate_step = observation.shortest_from(observation.shown, region)
        clean_step = observation.shortest_from(region.image, region)
        iterate_distance, clean_distance = region.length(iterate_step), region.length(clean_step)
        bias = jnp.minimum(
            divide_or_zero(iterate_distance, iterate_distance + clean_distance), MAX_BIAS
        )
        point = (1 - bias) * (observation.point + EXTRAPOLATION_FACTOR * iterate_step)
        point += bias * (region.image + EXTRAPOLATION_FACTOR * clean_step)

        is_backward_step = observation.fooled & ~state.was_backward_step
        point = jnp.where(
            is_backward_step,
            region.image + BACKWARD_STEP_FACTOR * (observation.point - region.image),
            point,
        )
        return point, State(
            state.target_class, state.iteration_count + ~is_backward_step, is_backward_step
        )

    def finished(self, state: State) -> BoolScalar:
        return state.iteration_count + state.was_backward_step > self.steps // 2


def fab(steps: int = 100, *, rivals: int = MAX_TARGET_CLASSES) -> FAB:
    """Build targeted Fast Adaptive Boundary, FAB-T (Croce and Hein, arXiv 1907.02044).

        d, d0 = the minimum-norm steps from x and from x0 to the linearized decision boundary
        a = min(|d| / (|d| + |d0|), 0.1)
        x = (1 - a) * (x + 1.05 * d) + a * (x0 + 1.05 * d0)
        x = x0 + 0.9 * (x - x0), if that x is adversarial

    It supports Linf, L2 and L1, and makes one attempt per target class.

    Args:
        steps: The number of iterations per target class; each costs one or two gradients.
        rivals: The number of target classes, selected in descending order of clean logit.

    Returns:
        An attack that stops at its first success within eps.

    Example:
        >>> print(ja.attack(ja.fab(), model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """
    if rivals < 1:
        raise InputError(f"fab got rivals={rivals}, but `rivals` must be at least 1.")
    return FAB(2 * steps, rivals)
