"""Per-member-target PGD, for an ensemble whose members have different nearest wrong classes.

Successive-halving PGD uses one target class for all members, and there are too many combinations
of classes to enumerate. This attack samples them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int, PRNGKeyArray

from jaxadv.core.array_ops import (
    IntScalar,
    Pixels,
    Scalar,
    compute_cosine_decay,
    divide_or_zero,
    normalize_l2,
)
from jaxadv.core.attack import Attack, Brief, MemberLogits, MemberWeights, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal
from jaxadv.core.random import sample_uniform
from jaxadv.core.region import Region

# The probability ratio between consecutive target ranks, which follow a geometric distribution.
RANK_PROBABILITY_RATIO = 0.55
MOMENTUM = 0.7
# The maximum number of sampled target classes. Member `i` uses the target class of member `i %
# MAX_SAMPLED_MEMBERS`.
MAX_SAMPLED_MEMBERS = 16


class State(NamedTuple):
    """The state of per-member-target PGD on one image.

    `target_ranks` are indices into each member's sorted logits. A rank of -1 selects the incorrect
    class with the largest current logit.
    """

    target_ranks: Int[Array, " sampled_members"]
    target_classes: Int[Array, " sampled_members"]
    velocity: Pixels


class PerMemberTargetPGD(Attack):
    """Momentum PGD on the members with a positive margin, each with a sampled target class."""

    @property
    def name(self) -> str:
        return "own-targets"

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        rank_count = min(MAX_TARGET_CLASSES, brief.goal.rivals(len(brief.logits)))
        ranks = (
            jnp.int32(
                jnp.log1p(-sample_uniform(key, (MAX_SAMPLED_MEMBERS,)))
                / jnp.log(RANK_PROBABILITY_RATIO)
            )
            % rank_count
        )
        untargeted = jnp.full(MAX_SAMPLED_MEMBERS, -1, jnp.int32)
        return region.start, State(
            jnp.where(brief.attempt > 0, ranks, -1), untargeted, 0 * region.image
        )

    def ensemble_loss(
        self, member_logits: MemberLogits, weights: MemberWeights, goal: Goal, state: State
    ) -> Scalar:
        margins = jax.vmap(goal.margin)(member_logits)
        losses = jax.vmap(goal.gap_of)(
            member_logits, jnp.resize(state.target_classes, (len(member_logits),))
        )
        # Standardize each member's logits; otherwise the member with the largest logits dominates.
        logit_stds = jnp.nanstd(
            jnp.where(jnp.isfinite(member_logits), member_logits, jnp.nan), axis=1
        )
        losses = divide_or_zero(
            jnp.where(margins < 0, margins, losses), lax.stop_gradient(logit_stds)
        )
        loss_weights = lax.stop_gradient(jax.nn.relu(losses) + 1e-3 * jnp.abs(losses).max())
        return jnp.sum(divide_or_zero(loss_weights, loss_weights.sum()) * losses)

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        def get_target_class(member_index: IntScalar, rank: IntScalar) -> IntScalar:
            return jnp.where(
                rank < 0, -1, observation.goal.rival(observation.members[member_index], rank)
            )

        # Each member's class ranking is first available in the observation of step 0.
        is_first_step, member_count = (
            observation.step == 0,
            min(len(observation.members), MAX_SAMPLED_MEMBERS),
        )
        sampled_classes = jax.vmap(get_target_class)(
            jnp.arange(member_count), state.target_ranks[:member_count]
        )
        target_classes = jnp.where(
            is_first_step,
            state.target_classes.at[:member_count].set(sampled_classes),
            state.target_classes,
        )
        velocity = jnp.where(
            is_first_step, 0, MOMENTUM * state.velocity + normalize_l2(observation.gradient)
        )
        step_size = region.radius * compute_cosine_decay(observation.step / jnp.float32(self.steps))
        return observation.point + step_size * region.steepest(-velocity), State(
            state.target_ranks, target_classes, velocity
        )
