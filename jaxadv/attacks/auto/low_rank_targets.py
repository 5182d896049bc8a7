"""Low-rank-target PGD, for a class outside the top nine whose logit has a large gradient.

Computing a gradient for each of a thousand classes is too expensive, but one random perturbation
measures the sensitivity of all class margins at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Int, PRNGKeyArray

from jaxadv.core.array_ops import Pixels, Scalar, compute_cosine_decay, divide_or_zero, normalize_l2
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal, Logits, PerClassValues
from jaxadv.core.random import sample_uniform
from jaxadv.core.region import Region

MOMENTUM = 0.5


class State(NamedTuple):
    """The state of low-rank-target PGD on one image.

    `sensitivities` is the sum of each class margin's squared changes, relative to its clean value.
    """

    clean_margins: PerClassValues
    sensitivities: PerClassValues
    target_class: Int[Array, ""]
    velocity: Pixels


class LowRankTargetPGD(Attack):
    """Momentum PGD on the classes outside the top nine that have the most sensitive margins.

    Attributes:
        ranking_sample_count: The number of random perturbations that rank the classes.
        steps_per_class: The length of each class's PGD run.
    """

    ranking_sample_count: int = struct.field(pytree_node=False)
    steps_per_class: int = struct.field(pytree_node=False)

    @property
    def name(self) -> str:
        return "far-classes"

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        zeros = jnp.zeros_like(brief.logits)
        target_class = jnp.int32(brief.goal.rival(brief.logits, 0))
        return region.image, State(zeros, zeros, target_class, 0 * region.image)

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        return goal.gaps(logits)[state.target_class]

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        margins = observation.goal.gaps(observation.logits)
        clean_margins = jnp.where(observation.step == 0, margins, state.clean_margins)
        relative_changes = jnp.nan_to_num(
            divide_or_zero(margins - clean_margins, clean_margins), posinf=0, neginf=0
        )
        sensitivities = state.sensitivities + jnp.where(
            observation.step <= self.ranking_sample_count, relative_changes**2, 0
        )
        top_classes = lax.top_k(-clean_margins, min(MAX_TARGET_CLASSES, len(clean_margins)))[1]
        order = jnp.argsort(
            -jnp.where(clean_margins < jnp.inf, sensitivities, -2).at[top_classes].set(-1)
        )
        target_class = order[
            jnp.maximum(observation.step - self.ranking_sample_count, 0)
            // self.steps_per_class
            % len(order)
        ]

        # The first step of a run uses the gradient at the last iterate of the previous run.
        run_step = (observation.step - self.ranking_sample_count - 1) % self.steps_per_class
        velocity = jnp.where(run_step > 1, MOMENTUM, 0) * state.velocity + normalize_l2(
            observation.gradient
        )
        is_ranking = observation.step <= self.ranking_sample_count
        direction = jnp.where(is_ranking, sample_uniform(key, velocity.shape) - 0.5, -velocity)
        full_step = region.radius * region.steepest(direction)
        pgd_point = (
            observation.point
            + 2 * compute_cosine_decay(run_step / self.steps_per_class) * full_step
        )
        point = jnp.where(is_ranking | (run_step == 0), region.image + full_step, pgd_point)
        return point, State(clean_margins, sensitivities, target_class.astype(jnp.int32), velocity)


def create_low_rank_target_pgd(
    ranking_sample_count: int, class_count: int, steps_per_class: int
) -> LowRankTargetPGD:
    """Return a `LowRankTargetPGD` that ranks the classes and attacks the top `class_count`."""
    return LowRankTargetPGD(
        ranking_sample_count + 1 + class_count * steps_per_class,
        ranking_sample_count,
        steps_per_class,
    )
