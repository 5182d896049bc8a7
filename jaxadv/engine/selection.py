"""Policies that select each image's best candidate and decide when its search stops.

Each stage has one policy. The search loop calls `score_candidate` at each step, and the cascade
calls `needs_search` to select rows. `is_better` compares verified candidates across stages or runs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxadv.core.attack import Attack

Mask = Bool[Array, " n"]
Scores = Float[Array, " n"]

# The number of consecutive steps in which all EOT samples must succeed to stop a search on a
# stochastic model.
REQUIRED_CONSECUTIVE_SUCCESSES = 4


class StepCandidate(NamedTuple):
    """The iterate that each slot evaluated in the current step."""

    success: Mask
    margin: Scores  # infinite if the iterate is infeasible
    loss: Scores
    measure_size: Callable[[], Scores]  # lazy, as not every threat defines a perturbation size
    is_last: Mask  # whether this is the final step of the attempt


class VerifiedCandidate(NamedTuple):
    """The metrics of a candidate after verification."""

    success_rate: Scores | np.ndarray
    distance: Scores | np.ndarray
    margin: Scores | np.ndarray


@dataclasses.dataclass(frozen=True)
class FirstSuccess:
    """The default policy and base class: stop at the first success.

    On a stochastic model, keep the iterate with the lowest margin, even if it is not a success,
    because it may still increase the error rate.
    """

    is_random: bool = False

    stops_at_success: ClassVar[bool] = True
    # Whether verified candidates are compared by margin instead of by success rate.
    compares_margins: ClassVar[bool] = False
    # Whether the iterates are only diagnostic queries, which may be infeasible.
    is_diagnostic: ClassVar[bool] = False

    @property
    def keeps_failures(self) -> bool:
        """Whether a candidate that is not a success may replace the clean image."""
        return self.is_random

    def score_candidate(self, candidate: StepCandidate) -> Scores:
        """Return a score to minimize; infinite if `candidate` should not be verified."""
        return candidate.margin if self.is_random else jnp.where(candidate.success, 0, jnp.inf)

    def is_search_finished(self, consecutive_successes: Array) -> Mask:
        """Return whether `consecutive_successes` suffices to stop each image's search."""
        required = REQUIRED_CONSECUTIVE_SUCCESSES if self.is_random else 1
        return (consecutive_successes >= required) & self.stops_at_success

    def needs_search(self, success: Mask, success_rate: Scores) -> Any:
        """Return whether a stage can improve each image, given `success` and `success_rate`."""
        return success_rate < 1


class MinimumNorm(FirstSuccess):
    """Run all steps, and keep the successful iterate with the smallest perturbation."""

    stops_at_success = False

    def score_candidate(self, candidate: StepCandidate) -> Scores:
        return jnp.where(candidate.success, candidate.measure_size(), jnp.inf)

    def needs_search(self, success: Mask, success_rate: Scores) -> Any:
        return ~success


class LowestMargin(FirstSuccess):
    """Keep the lowest-margin iterate, as a custom goal's score can improve after a success."""

    stops_at_success, compares_margins, keeps_failures = False, True, True

    def score_candidate(self, candidate: StepCandidate) -> Scores:
        return candidate.margin

    def needs_search(self, success: Mask, success_rate: Scores) -> Any:
        return True


@dataclasses.dataclass(frozen=True)
class LastIterate(FirstSuccess):
    """The policy for transfer attacks: keep the final iterate of the lowest-loss attempt."""

    may_leave_threat: bool = False

    stops_at_success, keeps_failures = False, True

    def score_candidate(self, candidate: StepCandidate) -> Scores:
        is_valid = candidate.is_last & ((candidate.margin < jnp.inf) | (not self.may_leave_threat))
        return jnp.where(is_valid, jnp.nan_to_num(candidate.loss), jnp.inf)

    def needs_search(self, success: Mask, success_rate: Scores) -> Any:
        return True


class DiagnosticOnly(FirstSuccess):
    """The policy of a gradient check, which returns no candidate."""

    stops_at_success, is_diagnostic = False, True

    def score_candidate(self, candidate: StepCandidate) -> Scores:
        return jnp.full_like(candidate.margin, jnp.inf)


Selection = FirstSuccess


def choose_selection(attack: Attack, is_random: bool, has_custom_goal: bool) -> Selection:
    """Return the policy for `attack.keep`."""
    if attack.keep == "last":
        return LastIterate(is_random, attack.roams)
    first = LowestMargin if has_custom_goal else FirstSuccess
    return {"first": first, "smallest": MinimumNorm, "none": DiagnosticOnly}[attack.keep](is_random)


def is_better(
    candidate: VerifiedCandidate,
    incumbent: VerifiedCandidate,
    compares_margins: bool,
    min_rate_gain: float = 0,
) -> Any:
    """Return a mask of the rows where `candidate` should replace `incumbent`."""
    if compares_margins:
        return candidate.margin < incumbent.margin
    is_smaller = (candidate.success_rate == 1) & (candidate.distance < incumbent.distance)
    return (candidate.success_rate > incumbent.success_rate + min_rate_gain) | is_smaller
