"""The Fast Minimum-Norm attack (Pintor et al., arXiv 2102.12827), in all four norms.

The paper's single descent converges to the first local minimum that it reaches. This variant has
three phases: it estimates the boundary distance of each target class, runs a short trial toward
each of the nearest classes, and refines the best trial. docs/sources.md lists the other
differences.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from jaxadv.core.array_ops import (
    IntScalar,
    Pixels,
    Scalar,
    compute_cosine_decay,
    compute_l2_norm,
    normalize_l2,
)
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal, Logits, PerClassValues
from jaxadv.core.region import Region
from jaxadv.core.tree import compute_tree_if, select_tree


class Hyperparameters(NamedTuple):
    """The hyperparameters for one norm. Step sizes are relative to the perturbation norm."""

    initial_step_size: float
    final_step_size: float
    momentum: float
    initial_radius_rate: float  # the paper's gamma, the relative change of the radius per step


# The hyperparameters per norm, tuned on test images 200 to 229 and 1,000 to 1,127, which the
# documented results exclude.
HYPERPARAMETERS = {
    "linf": Hyperparameters(1.0, 0.01, 0.5, 0.04),
    "l2": Hyperparameters(1.0, 0.01, 0.2, 0.04),
    "l1": Hyperparameters(3.0, 0.01, 0.7, 0.04),
    "l0": Hyperparameters(12.0, 3.0, 0.75, 0.06),
}
STEPS_PER_TRIAL = 18
# The initial radius of a trial, relative to the linear estimate of the boundary distance. That
# estimate is far too large on a plateau of the loss.
INITIAL_RADIUS_SCALE = 0.35
# A trial shorter than SHORT_TRIAL_THRESHOLD steps cannot reach the boundary from that initial
# radius, so it uses OVERSHOOT_FACTOR instead of INITIAL_RADIUS_SCALE.
SHORT_TRIAL_THRESHOLD, OVERSHOOT_FACTOR = 6, 1.05
# The first and last step size of a trial, relative to `initial_step_size`.
TRIAL_STEP_SCALES = 2.0, 0.6
# The damping of the Newton step that updates a trial's radius, and the bounds on the factor by
# which that step multiplies the radius.
NEWTON_DAMPING, NEWTON_FACTOR_BOUNDS = 0.7, (0.6, 2.0)
FINAL_RADIUS_RATE, MAX_RADIUS_RATE = 0.001, 0.3
# The growth factor of the radius's relative change per step, applied for each consecutive
# adversarial iterate or consecutive non-adversarial iterate.
RADIUS_RATE_GROWTH = 1.5


class BestIterate(NamedTuple):
    """The adversarial iterate with the smallest perturbation norm, and its class."""

    distance: Scalar
    point: Pixels
    target_class: IntScalar


class State(NamedTuple):
    """The state of one FMN attempt."""

    target_class: IntScalar
    radius: Scalar
    velocity: Pixels
    # The number of consecutive adversarial iterates, or the negated number of non-adversarial ones.
    consecutive_count: Scalar
    best: BestIterate
    clean_logits: Logits
    # The linear estimate of each class's boundary distance; infinite once its trial has started.
    distance_estimates: PerClassValues


class Phase(NamedTuple):
    """The position of a step in the schedule of estimation, trials and refinement."""

    is_estimation: Array
    is_trial: Array
    is_trial_start: Array
    precedes_trial: Array
    precedes_refinement: Array
    # A trial's initial radius, relative to the linear estimate of the boundary distance.
    initial_radius_scale: Scalar
    # The schedule's multiplier for the step size and for the relative change of the radius.
    decay: Scalar


class FMN(Attack):
    """Projected descent in a ball whose radius decreases on success and increases on failure."""

    roams = True

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        target_class, infinity = brief.goal.rival(brief.logits, 0), jnp.float32(jnp.inf)
        velocity, best = (
            jnp.zeros_like(region.image),
            BestIterate(infinity, region.image, target_class),
        )
        distance_estimates = jnp.full_like(brief.logits, infinity)
        return region.start, State(
            target_class, infinity, velocity, jnp.float32(0), best, brief.logits, distance_estimates
        )

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        return goal.shortfall_of(logits, state.target_class)

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        phase, state = self._get_phase(observation), _record_observation(state, observation, region)
        boundary_step = compute_tree_if(
            phase.is_estimation | phase.is_trial_start,
            lambda: observation.shortest_from(observation.shown, region),
            jnp.zeros_like(observation.point),
        )
        point, state = select_tree(
            phase.is_estimation,
            (
                observation.point,
                _record_distance_estimate(state, observation, region, boundary_step),
            ),
            _apply_descent_step(
                state, observation, region, phase, observation.shown - region.image + boundary_step
            ),
        )
        trial_start, best = (region.start, _start_next_trial(state)), state.best
        refinement_start = (
            best.point,
            _reset_descent(state, best.target_class)._replace(radius=best.distance),
        )
        proposal = select_tree(phase.precedes_trial, trial_start, (point, state))
        return select_tree(
            phase.precedes_refinement & (best.distance < jnp.inf), refinement_start, proposal
        )

    def _get_phase(self, observation: Observation) -> Phase:
        estimate_count = jnp.clip(
            self.steps // 10,
            1,
            min(MAX_TARGET_CLASSES, observation.goal.rivals(len(observation.logits))),
        )
        trial_count = jnp.clip(self.steps // STEPS_PER_TRIAL, 1, estimate_count)
        # Skip the estimation phase if there is only one target class to rank.
        estimate_count = jnp.where(estimate_count > 1, estimate_count, 0)
        trial_length = jnp.maximum(self.steps // jnp.maximum(2 * trial_count - 1, 3), 1)
        # The step index relative to the start of the trials and to the start of the refinement.
        trial_step, refinement_step = (
            observation.step - estimate_count,
            observation.step - estimate_count - trial_count * trial_length,
        )
        is_trial, (initial_scale, final_scale) = (
            (trial_step >= 0) & (refinement_step < 0),
            TRIAL_STEP_SCALES,
        )
        return Phase(
            is_estimation=trial_step < 0,
            is_trial=is_trial,
            is_trial_start=is_trial & (trial_step % trial_length == 0),
            precedes_trial=(trial_step >= -1)
            & (refinement_step < -1)
            & ((trial_step + 1) % trial_length == 0),
            precedes_refinement=refinement_step == -1,
            initial_radius_scale=jnp.where(
                trial_length < SHORT_TRIAL_THRESHOLD,
                jnp.float32(OVERSHOOT_FACTOR),
                INITIAL_RADIUS_SCALE,
            ),
            decay=jnp.where(
                is_trial,
                final_scale
                + (initial_scale - final_scale)
                * compute_cosine_decay(trial_step % trial_length / trial_length),
                compute_cosine_decay(
                    refinement_step
                    / jnp.maximum(self.steps - estimate_count - trial_count * trial_length, 1)
                ),
            ),
        )


def _record_observation(state: State, observation: Observation, region: Region) -> State:
    """Return `state` with `best` and `clean_logits` updated from `observation`."""
    distance, class_margins = (
        region.length(observation.shown - region.image),
        observation.goal.gaps(observation.logits),
    )
    current = BestIterate(
        distance, observation.point, _find_argmin(class_margins, state.target_class)
    )
    return state._replace(
        best=select_tree(
            observation.fooled & (distance < state.best.distance), current, state.best
        ),
        # `brief.logits` may be softmax outputs, while `observation.logits` are the pre-softmax
        # logits.
        clean_logits=jnp.where(observation.step == 0, observation.logits, state.clean_logits),
    )


def _record_distance_estimate(
    state: State, observation: Observation, region: Region, boundary_step: Pixels
) -> State:
    """Store the norm of `boundary_step` for the target class, and select the next class."""
    reaches_boundary = jnp.vdot(observation.gradient, boundary_step) <= -0.9 * observation.loss
    distance_estimates = state.distance_estimates.at[state.target_class].set(
        jnp.where(reaches_boundary, region.length(boundary_step), region.radius)
    )
    pending_margins = jnp.where(
        distance_estimates < jnp.inf, jnp.inf, observation.goal.gaps(state.clean_logits)
    )
    return state._replace(
        distance_estimates=distance_estimates,
        target_class=_find_argmin(pending_margins, state.target_class),
    )


def _start_next_trial(state: State) -> State:
    target_class = _find_argmin(state.distance_estimates, state.target_class)
    return _reset_descent(state, target_class)._replace(
        distance_estimates=state.distance_estimates.at[target_class].set(jnp.inf)
    )


def _reset_descent(state: State, target_class: IntScalar) -> State:
    return state._replace(
        target_class=target_class,
        velocity=jnp.zeros_like(state.velocity),
        consecutive_count=jnp.float32(0),
    )


def _find_argmin(values: PerClassValues, default: IntScalar) -> IntScalar:
    """Return the index of the minimum of `values`, or `default` if none is below infinity."""
    return jnp.where(values.min() < jnp.inf, values.argmin(), default).astype(jnp.int32)


def _apply_descent_step(
    state: State,
    observation: Observation,
    region: Region,
    phase: Phase,
    estimated_perturbation: Pixels,
) -> tuple[Pixels, State]:
    """Return the next iterate and state. A trial starts along `estimated_perturbation`."""
    hyperparameters, outcome_sign = (
        HYPERPARAMETERS[region.norm.name],
        jnp.where(observation.fooled, jnp.float32(1), -1),
    )
    state = state._replace(
        consecutive_count=outcome_sign
        + jnp.where(outcome_sign * state.consecutive_count > 0, state.consecutive_count, 0)
    )
    radius = _compute_next_radius(
        state, observation, region, phase, region.length(estimated_perturbation)
    )
    velocity = hyperparameters.momentum * state.velocity
    velocity += (1 - hyperparameters.momentum) * normalize_l2(observation.gradient * region.weights)
    if region.norm.name == "linf":
        direction = radius * jnp.sign(velocity)
    else:
        direction = compute_l2_norm(region.unweighted(observation.point - region.image)) * velocity
    step = (
        (hyperparameters.final_step_size + hyperparameters.initial_step_size * phase.decay)
        * region.weights
        * direction
    )
    point = jnp.where(
        phase.is_trial_start,
        region.image + OVERSHOOT_FACTOR * estimated_perturbation,
        observation.point - step,
    )

    # Switch to the class with the smallest margin relative to its clean margin.
    class_margins, clean_margins = (
        observation.goal.gaps(observation.logits),
        observation.goal.gaps(state.clean_logits),
    )
    relative_margins = jnp.where(
        (class_margins < jnp.inf) & (clean_margins > 0).all(),
        class_margins / clean_margins,
        class_margins,
    )
    target_class = jnp.where(
        phase.is_trial_start, state.target_class, _find_argmin(relative_margins, state.target_class)
    )
    state = state._replace(target_class=target_class, radius=radius, velocity=velocity)
    return region.replace(radius=radius).project(point), state


def _compute_next_radius(
    state: State, observation: Observation, region: Region, phase: Phase, estimated_distance: Scalar
) -> Scalar:
    """Return the next radius, by a Newton step if `phase.is_trial`, else by FMN's epsilon-step.

    At the start of a trial, the radius is a multiple of `estimated_distance`.
    """
    outcome_sign, best_distance = jnp.sign(state.consecutive_count), state.best.distance
    rate = FINAL_RADIUS_RATE + HYPERPARAMETERS[region.norm.name].initial_radius_rate * phase.decay
    rate = jnp.minimum(
        rate * RADIUS_RATE_GROWTH ** jnp.minimum(jnp.abs(state.consecutive_count) - 1, 20),
        MAX_RADIUS_RATE,
    )
    radial_slope = jnp.maximum(
        jnp.vdot(observation.gradient, region.image - observation.shown), 1e-30
    )
    newton_factor = jnp.clip(
        1 + NEWTON_DAMPING * observation.loss / radial_slope - 0.01 * outcome_sign,
        *NEWTON_FACTOR_BOUNDS,
    )
    radius = state.radius * jnp.where(phase.is_trial, newton_factor, 1 - outcome_sign * rate)
    radius = jnp.where(
        phase.is_trial_start, phase.initial_radius_scale * estimated_distance, radius
    )
    if region.norm.name == "l0":  # the L0 norm is an integer, so it decreases by at least 1
        radius = jnp.maximum(
            jnp.minimum(jnp.floor(radius) + ~observation.fooled, best_distance - 1), 1
        )
    return jnp.minimum(jnp.minimum(radius, best_distance * (1 + rate)), region.radius)


def fmn(steps: int = 100) -> FMN:
    """Build the Fast Minimum-Norm attack, FMN (Pintor et al., arXiv 2102.12827).

        r = r * (1 - rate if x is adversarial else 1 + rate)
        v = momentum * v + (1 - momentum) * g / |g|
        x = x - step_size * v, projected onto the ball of radius r      # sign(v) in Linf

    Here x is the iterate, g the gradient and v the velocity. Unlike the paper's version, the attack
    first runs short trials toward the nearest target classes, and then refines the best trial. It
    supports all four norms; use it with a radius of `math.inf`.

    Args:
        steps: The number of steps; there is no early stopping.

    Returns:
        An attack that returns the smallest adversarial perturbation found.

    Example:
        >>> result = ja.attack(ja.fmn(), model, images, labels, ja.Linf(np.inf))
        >>> print(np.asarray(result.distance).round(2))
        [0.1 0.3]
    """
    return FMN(steps, keep="smallest")
