"""The L2 attack of Carlini and Wagner (arXiv 1608.04644), with a per-image binary search for c."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, PRNGKeyArray, PyTree

from jaxadv.core.array_ops import Pixels, Scalar
from jaxadv.core.attack import Attack, Brief, MemberLogits, MemberWeights, Observation
from jaxadv.core.goal import Goal
from jaxadv.core.region import Region
from jaxadv.core.tree import select_tree
from jaxadv.errors import InputError

# The scale factor on the argument of arctanh, which keeps the result finite for a pixel at a bound
# of its range.
TANH_SCALE = 1 - 1e-6
ADAM = optax.scale_by_adam()


class RoundState(NamedTuple):
    """The state of one Adam run with a fixed margin weight c."""

    latent: Pixels  # the paper's w, the iterate in tanh space
    adam_state: optax.OptState
    has_succeeded: Bool[Array, ""]


class BinarySearch(NamedTuple):
    """The current margin weight c and its bounds."""

    constant: Scalar
    lower_bound: Scalar  # the largest c whose round found no adversarial example
    upper_bound: Scalar  # the smallest c whose round found an adversarial example

    def update_bounds(self, has_succeeded: Bool[Array, ""]) -> "BinarySearch":
        """Return the state with c as the upper bound if `has_succeeded`, else as the lower bound.

        The next c is the midpoint of the bounds, or 10 * c while there is no upper bound.
        """
        lower_bound = jnp.where(has_succeeded, self.lower_bound, self.constant)
        upper_bound = jnp.where(has_succeeded, self.constant, self.upper_bound)
        constant = jnp.where(
            jnp.isinf(upper_bound), 10 * self.constant, (lower_bound + upper_bound) / 2
        )
        return BinarySearch(constant, lower_bound, upper_bound)


class CarliniWagner(Attack):
    """Adam on |x - x0|^2 + c * max(margin, 0), for the clean image x0 and x in tanh space."""

    steps_per_round: int
    learning_rate: float
    first_constant: float

    norms = ("l2",)

    @property
    def name(self) -> str:
        return "carlini-wagner"

    def init(
        self, region: Region, brief: Brief, key: PRNGKeyArray
    ) -> tuple[Pixels, tuple[RoundState, BinarySearch]]:
        return region.start, (
            _init_round(region),
            BinarySearch(*jnp.float32([self.first_constant, 0, jnp.inf])),
        )

    def ensemble_loss(
        self, members: MemberLogits, weights: MemberWeights, goal: Goal, state: PyTree
    ) -> Scalar:
        return weights @ jax.nn.relu(jax.vmap(goal.shortfall)(members))

    def update(
        self,
        state: tuple[RoundState, BinarySearch],
        observation: Observation,
        region: Region,
        key: PRNGKeyArray,
    ) -> tuple[Pixels, tuple[RoundState, BinarySearch]]:
        (latent, adam_state, has_succeeded), binary_search = state
        gradient = (
            2 * (observation.point - region.image) + binary_search.constant * observation.gradient
        )
        (gradient,) = jax.vjp(lambda latent: _to_pixels(latent, region), latent)[1](gradient)
        direction, adam_state = ADAM.update(gradient, adam_state)
        round_state = RoundState(
            latent - self.learning_rate * direction, adam_state, has_succeeded | observation.fooled
        )

        is_round_end = (observation.step + 1) % self.steps_per_round == 0
        state = select_tree(
            is_round_end,
            (_init_round(region), binary_search.update_bounds(round_state.has_succeeded)),
            (round_state, binary_search),
        )
        return _to_pixels(state[0].latent, region), state


def _to_pixels(latent: Pixels, region: Region) -> Pixels:
    return region.lower + (region.upper - region.lower) * (jnp.tanh(latent) + 1) / 2


def _init_round(region: Region) -> RoundState:
    normalized_start = (region.start - region.lower) / jnp.maximum(
        region.upper - region.lower, 1e-12
    )
    latent = jnp.arctanh(TANH_SCALE * jnp.clip(2 * normalized_start - 1, -1, 1))
    return RoundState(latent, ADAM.init(latent), jnp.bool(False))


def carlini_wagner(
    steps: int = 1000, *, rounds: int = 5, learning_rate: float = 0.01, first_constant: float = 0.1
) -> CarliniWagner:
    """Build the Carlini-Wagner attack (arXiv 1608.04644), a minimum-norm attack in L2.

        Adam on w minimizes |x - x0|^2 + c * max(margin, 0), where x = (tanh(w) + 1) / 2

    A binary search finds c for each image. Use the attack with `L2(math.inf)`.

    Args:
        steps: The total number of steps over all rounds; there is no early stopping.
        rounds: The number of binary-search steps, each with a different c.
        learning_rate: Adam's learning rate, in tanh space.
        first_constant: The initial c, which weights the margin. It is multiplied by 10 until a
            round succeeds.

    Returns:
        An attack that returns the smallest adversarial perturbation found.

    Example:
        >>> result = ja.attack(ja.carlini_wagner(), model, images, labels, ja.L2(np.inf))
        >>> print(result.success, f"{result.distance[0]:.1f}")
        [ True  True] 0.6
    """
    if not 1 <= rounds <= steps / 2:
        raise InputError(
            f"carlini_wagner got rounds={rounds} and steps={steps}; `rounds` must be between 1 "
            "and `steps` / 2, so that each round has at least 2 steps."
        )
    steps_per_round = steps // rounds
    return CarliniWagner(
        steps_per_round * rounds - 1,
        steps_per_round,
        learning_rate,
        first_constant,
        keep="smallest",
    )
