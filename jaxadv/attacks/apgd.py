"""Auto-PGD (Croce and Hein, arXiv 2003.01690), with the checkpoints of the reference code."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import PRNGKeyArray

from jaxadv.attacks import losses
from jaxadv.core.array_ops import BoolScalar, IntScalar, Pixels, Scalar
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal, Logits
from jaxadv.core.region import Region
from jaxadv.core.tree import select_tree
from jaxadv.errors import InputError

Objective = Literal["ce", "dlr", "targeted"]

MOMENTUM = 0.25  # the weight of the previous update, which is 1 - alpha in the paper
# The paper's rho. The step size halves unless more than this fraction of the steps since the
# previous checkpoint decreased the loss.
MIN_DECREASE_FRACTION = 0.75
# The initial interval between checkpoints, its decrement and its minimum, in percent of `steps`.
INITIAL_INTERVAL, INTERVAL_DECREMENT, MIN_INTERVAL = 22, 3, 6


class Iterate(NamedTuple):
    """A point with its loss and gradient."""

    point: Pixels
    gradient: Pixels
    loss: Scalar


class Checkpoint(NamedTuple):
    """The next checkpoint, and the statistics for its two step-size halving conditions."""

    step_index: IntScalar
    interval: IntScalar
    # The number of steps since the last checkpoint that decreased the loss.
    decrease_count: IntScalar
    previous_best_loss: Scalar
    was_halved: BoolScalar  # whether the previous checkpoint halved the step size


class State(NamedTuple):
    """The state of one APGD attempt."""

    target_class: IntScalar  # used by the "targeted" objective only
    step_size: Scalar  # in units of epsilon
    previous_point: Pixels
    previous_loss: Scalar
    best: Iterate
    checkpoint: Checkpoint


class APGD(Attack):
    """Momentum PGD that halves the step size and resets to the best iterate if the loss stalls."""

    objective: Objective = struct.field(pytree_node=False)
    max_target_class_count: int = struct.field(pytree_node=False)

    norms = ("linf", "l2")

    @property
    def name(self) -> str:
        return "apgd-t" if self.objective == "targeted" else f"apgd-{self.objective}"

    def attempts(self, target_class_count: int) -> int:
        return self.restarts * (
            min(self.max_target_class_count, target_class_count)
            if self.objective == "targeted"
            else 1
        )

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        point, infinity = region.sample(key), jnp.float32(jnp.inf)
        target_class = brief.goal.rival(brief.logits, brief.attempt // self.restarts)
        interval = self._convert_percent_to_steps(INITIAL_INTERVAL)
        checkpoint = Checkpoint(interval, interval, jnp.int32(0), infinity, jnp.bool(True))
        return point, State(
            target_class,
            jnp.float32(2),
            point,
            -infinity,
            Iterate(point, point, infinity),
            checkpoint,
        )

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        if self.objective == "ce":
            return losses.log_odds(logits, goal)
        if self.objective == "dlr":
            return losses.logit_ratio(logits, goal)
        return losses.over_spread(goal.gaps(logits)[state.target_class], logits, (2, 3))

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        current = Iterate(observation.point, observation.gradient, observation.loss)
        best = select_tree(
            (observation.loss < state.best.loss) | (observation.step == 0), current, state.best
        )
        checkpoint = state.checkpoint._replace(
            decrease_count=state.checkpoint.decrease_count
            + (observation.loss < state.previous_loss)
        )

        is_stalled = ~checkpoint.was_halved & (best.loss >= checkpoint.previous_best_loss)
        should_halve = (observation.step == checkpoint.step_index) & (
            is_stalled | (checkpoint.decrease_count <= MIN_DECREASE_FRACTION * checkpoint.interval)
        )
        interval = jnp.maximum(
            checkpoint.interval - self._convert_percent_to_steps(INTERVAL_DECREMENT),
            self._convert_percent_to_steps(MIN_INTERVAL),
        )
        next_checkpoint = Checkpoint(
            checkpoint.step_index + interval, interval, jnp.int32(0), best.loss, should_halve
        )
        checkpoint = select_tree(
            observation.step == checkpoint.step_index, next_checkpoint, checkpoint
        )

        step_size = jnp.where(should_halve, state.step_size / 2, state.step_size)
        point, gradient, _ = select_tree(should_halve, best, current)
        pgd_point = region.project(point + step_size * region.radius * region.steepest(-gradient))
        momentum = jnp.where(observation.step == 0, 0, MOMENTUM)
        proposal = (
            point + (1 - momentum) * (pgd_point - point) + momentum * (point - state.previous_point)
        )
        return proposal, State(
            state.target_class, step_size, point, observation.loss, best, checkpoint
        )

    def _convert_percent_to_steps(self, percent: int) -> IntScalar:
        return jnp.maximum(jnp.int32(self.steps) * percent // 100, 1)


def apgd(
    steps: int = 100, *, loss: Objective = "ce", restarts: int = 1, rivals: int = MAX_TARGET_CLASSES
) -> APGD:
    """Build Auto-PGD (Croce and Hein, arXiv 2003.01690): adaptive-step PGD for Linf and L2.

        z = P(x + step * steepest(-g))
        x = P(x + 0.75 * (z - x) + 0.25 * (x - previous x))

    It starts from a random point with a step size of 2 eps. At each checkpoint where the loss has
    stalled, the step size halves and x is reset to the best iterate.

    Args:
        steps: The maximum number of steps per attempt.
        loss: "ce" is the cross-entropy, and "dlr" the difference of logits ratio. "targeted" uses
            that ratio against each target class in turn; any misclassification is still a success.
        restarts: The maximum number of attempts per image, or for "targeted" per target class.
        rivals: The number of target classes for "targeted", by descending clean logit.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> print(ja.attack(ja.apgd(), model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """
    if loss not in ("ce", "dlr", "targeted"):
        raise InputError(f"`loss` must be 'ce', 'dlr' or 'targeted', but `apgd` got {loss=}.")
    if rivals < 1:
        raise InputError(
            f"`rivals`, the number of target classes, must be at least 1, but `apgd` got {rivals=}."
        )
    return APGD(steps, loss, rivals, restarts=restarts)
