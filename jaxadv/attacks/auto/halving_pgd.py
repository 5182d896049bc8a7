"""Successive-halving PGD: targeted PGD that allocates its steps to the lowest-margin classes.

Each target class is attacked for two steps on its class margin. A longer run follows only if
`successive_halving` promotes the class. When no class qualifies, the gradient check runs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from jaxadv.attacks.auto.gradient_check import (
    CheckStatistics,
    init_check_statistics,
    sample_check_point,
)
from jaxadv.attacks.auto.successive_halving import (
    HALVING_ROUNDS,
    L2_HALVING_ROUNDS,
    HalvingState,
    RoundTable,
    get_round,
    init_halving_state,
)
from jaxadv.attacks.losses import spread
from jaxadv.compiler.bpda import substitute_gradient
from jaxadv.core.array_ops import (
    BoolScalar,
    IntScalar,
    Pixels,
    Scalar,
    compute_cosine_decay,
    divide_or_zero,
)
from jaxadv.core.attack import Attack, Brief, MemberLogits, MemberWeights, Observation
from jaxadv.core.goal import Goal, PerClassValues
from jaxadv.core.masking import Doubt
from jaxadv.core.random import sample_rademacher, sample_uniform
from jaxadv.core.region import Region
from jaxadv.core.tree import compute_tree_if, select_tree

# The maximum number of tracked classes, so that the cost of a step is independent of the class
# count.
MAX_CANDIDATE_CLASSES = 64
# The fraction of the clean margin below which `first_predicted_decrease` is too small for the stall
# test.
NEGLIGIBLE_FRACTION = 0.02
# The minimum ratio of the margin decrease to `first_predicted_decrease`; a lower ratio sets
# `Doubt.STALLED`.
MIN_ACHIEVED_FRACTION = 0.1
# The maximum ratio of `observation.noise` to `first_predicted_decrease` on a stochastic model.
MAX_NOISE_RATIO = 0.08
# With at least STABLE_EOT_SAMPLES samples and a gradient cosine similarity above
# STABLE_COSINE_SIMILARITY, noise affects only which iterate is selected, so the limit on the noise
# ratio rises to STABLE_MAX_NOISE_RATIO.
STABLE_EOT_SAMPLES, STABLE_COSINE_SIMILARITY, STABLE_MAX_NOISE_RATIO = 32, 0.9, 0.25


class State(NamedTuple):
    """The state of successive-halving PGD on one image."""

    candidate_classes: Int[Array, " candidates"]  # `halving` and `target_index` index this array
    halving: HalvingState
    target_index: IntScalar
    run_step: IntScalar  # reaches the round's `steps` only if no class qualifies for another run
    velocity: Pixels  # the PGD momentum; during the gradient check, the clean image's gradient
    first_predicted_decrease: Scalar
    is_checking: BoolScalar
    check_statistics: CheckStatistics
    masking_flags: IntScalar


class SuccessiveHalvingPGD(Attack):
    """Successive-halving PGD followed by the gradient check: the first stage of `auto`.

    Attributes:
        smoothing_sample_count: The number of noisy copies of the iterate to average gradients over.
        round_tables: The `HalvingRound` fields; index 1 is for L2, and index 0 for all other norms.
    """

    smoothing_sample_count: int = struct.field(pytree_node=False, default=0)
    round_tables: Float[np.ndarray, "2 rounds fields"] = struct.field(
        default_factory=lambda: np.array([HALVING_ROUNDS, L2_HALVING_ROUNDS], np.float32)
    )

    @property
    def name(self) -> str:
        return "race"

    @property
    def views(self) -> int:
        return self.smoothing_sample_count

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        margins, zero = brief.goal.gaps(brief.logits), jnp.int32(0)
        candidate_classes = _select_candidate_classes(margins, brief.goal.label)
        margins = _gather_candidates(margins, candidate_classes)
        target_index, velocity = jnp.argmin(margins).astype(jnp.int32), jnp.zeros_like(region.image)
        halving = init_halving_state(margins).start_run(target_index)
        return region.start, State(
            candidate_classes,
            halving,
            target_index,
            zero,
            velocity,
            jnp.float32(0),
            zero > 0,
            init_check_statistics(),
            zero,
        )

    def ensemble_loss(
        self, member_logits: MemberLogits, weights: MemberWeights, goal: Goal, state: State
    ) -> Scalar:
        margin = compute_class_margins(member_logits, goal, blend_gradients=~state.is_checking)[
            state.candidate_classes[state.target_index]
        ]
        if len(member_logits) > 1 or goal.target is not None:
            return margin
        # Use the DLR gradient, scaled to the units of `margin`. `dlr_weight` decays to 0 as
        # `margin` approaches 0, which leaves the gradient of `margin`.
        uses_dlr = (
            get_round(
                self.round_tables[0], state.halving.run_counts[state.target_index] - 1
            ).uses_dlr
            * ~state.is_checking
        )
        remaining_fraction = divide_or_zero(margin, state.halving.clean_margins[state.target_index])
        denominator = spread(_gather_candidates(member_logits[0], state.candidate_classes), (2, 3))
        dlr_weight = (
            uses_dlr
            * jnp.clip(divide_or_zero(margin, denominator), 0, 1)
            * jnp.clip(remaining_fraction, 0, 1) ** 2
        )
        return margin - lax.stop_gradient(dlr_weight) * (
            denominator - lax.stop_gradient(denominator)
        )

    def view(
        self, image: Pixels, state: State, region: Region, index: Array, key: PRNGKeyArray
    ) -> Pixels:
        noise = region.weights * (2 * sample_uniform(key, image.shape) - 1)
        return image + noise * divide_or_zero(region.radius, region.length(noise))

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        margins = compute_class_margins(observation.members, observation.goal)
        # Reinitialize at step 0: `brief.logits` in `init` may be softmax outputs, while with BPDA
        # `observation.members` precede the softmax.
        if len(margins) > MAX_CANDIDATE_CLASSES:
            target_class = state.candidate_classes[state.target_index]

            def reselect_candidates() -> tuple[Array, IntScalar]:
                candidates = _select_candidate_classes(
                    margins.at[target_class].set(-jnp.inf), observation.goal.label
                )
                return candidates, jnp.argmax(candidates == target_class).astype(jnp.int32)

            candidates, target_index = compute_tree_if(
                observation.step == 0,
                reselect_candidates,
                (state.candidate_classes, state.target_index),
            )
            state, margins = (
                state._replace(candidate_classes=candidates, target_index=target_index),
                margins[candidates],
            )
        halving = select_tree(
            observation.step == 0,
            init_halving_state(margins).start_run(state.target_index),
            state.halving._replace(min_margins=jnp.fmin(state.halving.min_margins, margins)),
        )
        round_table = self.round_tables[int(region.norm.name == "l2")]
        pgd_update = _take_pgd_step(
            state._replace(halving=halving), round_table, observation, region, key
        )

        statistics = state.check_statistics.add_observation(observation, region, state.velocity)
        clean_gradient = jnp.where(
            state.check_statistics.perturbation_count < 0, observation.gradient, state.velocity
        )
        check_state = state._replace(
            velocity=clean_gradient,
            check_statistics=statistics,
            masking_flags=_compute_masking_flags(
                state, statistics, observation, region, self.draws or 1
            ),
        )
        return select_tree(
            state.is_checking,
            (sample_check_point(region, observation.traits, key), check_state),
            pgd_update,
        )

    def finished(self, state: State) -> BoolScalar:
        return (
            state.is_checking if self.smoothing_sample_count else state.check_statistics.is_complete
        )

    def doubt(self, state: State) -> IntScalar | None:
        return None if self.smoothing_sample_count else state.masking_flags


def _take_pgd_step(
    state: State,
    round_table: RoundTable,
    observation: Observation,
    region: Region,
    key: PRNGKeyArray,
) -> tuple[Pixels, State]:
    """Return the next iterate and `state` after one PGD step on `observation.gradient`.

    At the end of a PGD run, start the next run, or the gradient check if no class is promoted.
    """
    run_step, current_round = (
        state.run_step,
        get_round(round_table, state.halving.run_counts[state.target_index] - 1),
    )
    velocity = (
        jnp.where(run_step > current_round.random_start, current_round.momentum, 0) * state.velocity
    )
    velocity += divide_or_zero(observation.gradient, jnp.abs(observation.gradient).sum())
    full_step = region.radius * region.steepest(-velocity)
    # The first step of a run reuses the gradient at the last iterate of the previous run, which
    # avoids one backward pass.
    random_corner = region.radius * region.weights * sample_rademacher(key, full_step.shape)
    first_point = region.image + jnp.where(current_round.random_start, random_corner, full_step)
    point = jnp.where(
        run_step == 0,
        first_point,
        observation.point
        + current_round.first_step
        * compute_cosine_decay(run_step / current_round.steps)
        * full_step,
    )

    predicted_decrease = jnp.vdot(
        observation.gradient,
        observation.shown - jnp.clip(region.image + full_step, region.lower, region.upper),
    )
    state = state._replace(
        halving=state.halving.record_prediction(
            state.target_index,
            predicted_decrease,
            jnp.where(run_step < current_round.steps, run_step, 0),
        ),
        run_step=run_step + 1,
        velocity=velocity,
        first_predicted_decrease=jnp.where(
            observation.step == 0, predicted_decrease, state.first_predicted_decrease
        ),
    )
    has_next_run, target_index = state.halving.select_next_class(round_table)
    next_run_state = state._replace(
        halving=state.halving.start_run(target_index),
        target_index=target_index,
        run_step=jnp.int32(0),
    )
    state = select_tree(has_next_run & (run_step + 1 >= current_round.steps), next_run_state, state)
    # The search ends only after the last iterate of the last run has been evaluated.
    is_finished = ~has_next_run & (run_step >= current_round.steps)
    nearest_index = jnp.argmin(state.halving.clean_margins).astype(jnp.int32)
    return select_tree(
        is_finished,
        (region.image, state._replace(is_checking=is_finished, target_index=nearest_index)),
        (point, state),
    )


def _select_candidate_classes(
    margins: PerClassValues, label: IntScalar
) -> Int[Array, " candidates"]:
    """Return the classes with the lowest `margins`, and `label`, which the DLR loss needs."""
    if len(margins) <= MAX_CANDIDATE_CLASSES:
        return jnp.arange(len(margins), dtype=jnp.int32)
    return lax.top_k(-margins.at[label].set(-jnp.inf), MAX_CANDIDATE_CLASSES)[1]


def _gather_candidates(
    values: PerClassValues, candidate_classes: Int[Array, " candidates"]
) -> PerClassValues:
    return values if len(values) <= MAX_CANDIDATE_CLASSES else values[candidate_classes]


def compute_class_margins(
    member_logits: MemberLogits, goal: Goal, blend_gradients: BoolScalar | bool = False
) -> PerClassValues:
    """Return each class margin's maximum over the ensemble members.

    If a member already satisfies `goal`, its class margins are replaced by their negative minimum.
    If `blend_gradients` is true, the gradient is a weighted mean over the members with a positive
    margin.
    """
    class_margins = jax.vmap(goal.gaps)(member_logits)
    if len(member_logits) == 1:
        return class_margins[0]
    margins, is_target = class_margins.min(axis=1, keepdims=True), class_margins < jnp.inf
    class_margins = jnp.where((margins < 0) & is_target, margins, class_margins)
    # Average the gradients, because the gradient of the maximum would oscillate between members.
    finite_margins, max_margins = jnp.where(is_target, class_margins, 0), class_margins.max(axis=0)
    weights = lax.stop_gradient(jax.nn.relu(finite_margins))
    mean_margins = jnp.sum(divide_or_zero(weights, weights.sum(axis=0)) * finite_margins, axis=0)
    return jnp.where(
        blend_gradients & (max_margins > 0),
        substitute_gradient(mean_margins, max_margins),
        max_margins,
    )


def _compute_masking_flags(
    state: State,
    statistics: CheckStatistics,
    observation: Observation,
    region: Region,
    eot_sample_count: int,
) -> IntScalar:
    """Return the gradient-masking flags from the check's `statistics` and the search's progress."""
    clean_margin, min_margin = (
        state.halving.clean_margins[state.target_index],
        state.halving.min_margins[state.target_index],
    )
    predicted_decrease = jnp.minimum(state.first_predicted_decrease, clean_margin)
    is_stalled = (predicted_decrease > NEGLIGIBLE_FRACTION * clean_margin) & (
        clean_margin - min_margin < MIN_ACHIEVED_FRACTION * predicted_decrease
    )
    # Also set `is_stalled` if a margin is below `-NEGLIGIBLE_FRACTION * clean_margin` although the
    # attack has not succeeded, which occurs when saturated outputs are equal.
    is_stalled |= (state.halving.min_margins.min() < -NEGLIGIBLE_FRACTION * clean_margin) & (
        not observation.traits.is_random
    )
    # Flag noise only if `first_predicted_decrease` exceeds `observation.noise / 10`, and the lowest
    # margin is below `10 * observation.noise`, so that noise can change the prediction.
    is_stable = (eot_sample_count >= STABLE_EOT_SAMPLES) & (
        statistics.cosine_sum > STABLE_COSINE_SIMILARITY * statistics.perturbation_count
    )
    max_noise_ratio = jnp.where(is_stable, STABLE_MAX_NOISE_RATIO, MAX_NOISE_RATIO)
    is_noisy = (observation.noise > max_noise_ratio * state.first_predicted_decrease) & (
        state.first_predicted_decrease > observation.noise / 10
    )
    is_noisy &= state.halving.min_margins.min() < 10 * observation.noise
    flags = (
        statistics.compute_flags() | is_stalled * Doubt.STALLED.value | is_noisy * Doubt.NOISY.value
    )
    flags |= observation.traits.overrides_gradient * Doubt.OVERRIDDEN.value
    return jnp.where((region.upper > region.lower).any(), flags, 0).astype(jnp.int32)
