"""Sigma-zero (Cina et al., arXiv 2402.01879), a minimum-norm attack in L0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from jaxadv.core.array_ops import IntScalar, Pixels, Scalar, compute_cosine_decay, divide_or_zero
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import MAX_TARGET_CLASSES, Goal, Logits
from jaxadv.core.region import Region
from jaxadv.core.tree import compute_tree_if

ADAM = optax.scale_by_adam()
SIGMA = 1e-3
INITIAL_THRESHOLD, THRESHOLD_RATE = 0.3, 0.01
FINAL_STEP_SIZE = 0.1


class State(NamedTuple):
    """The state of one sigma-zero attempt."""

    adam_state: optax.OptState
    threshold: Scalar  # the paper's sparsity threshold, tau
    # The target class of a final, linearized step; -1 before those steps.
    target_class: IntScalar
    clean_logits: Logits


class SigmaZero(Attack):
    """Descent on the margin plus a smooth approximation of the L0 norm, with hard thresholding.

    The descent often perturbs one redundant value, or does not reach the nearest class. Each of the
    final steps therefore tries the minimum-L0 perturbation that reaches one target class, under the
    linearization of the model at the current iterate.
    """

    norms = ("l0",)
    roams = True

    @property
    def name(self) -> str:
        return "sigma-zero"

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        threshold = jnp.float32(INITIAL_THRESHOLD)
        return region.start, State(ADAM.init(region.image), threshold, jnp.int32(-1), brief.logits)

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        targeted_loss = goal.shortfall_of(logits, jnp.maximum(state.target_class, 0))
        return jnp.where(state.target_class < 0, jax.nn.relu(goal.shortfall(logits)), targeted_loss)

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        perturbation = observation.point - region.image
        compute_l0_gradient = jax.grad(
            lambda perturbation: jnp.mean(perturbation**2 / (perturbation**2 + SIGMA))
        )
        gradient = observation.gradient + compute_l0_gradient(perturbation)
        direction, adam_state = ADAM.update(
            divide_or_zero(gradient, jnp.abs(gradient).max()), state.adam_state
        )

        step_size = FINAL_STEP_SIZE + (1 - FINAL_STEP_SIZE) * compute_cosine_decay(
            observation.step / self.steps
        )
        threshold = (
            state.threshold + jnp.where(observation.fooled, 1, -1) * THRESHOLD_RATE * step_size
        )
        threshold = jnp.clip(threshold, 0, 1)
        point = region.clip(observation.point - step_size * direction)
        is_above_threshold = (
            jnp.abs(point - region.image) >= threshold * (region.upper - region.lower).max()
        )
        point = compute_tree_if(
            state.target_class >= 0,
            lambda: region.image + observation.shortest_from(region.image, region),
            jnp.where(is_above_threshold, point, region.image),
        )

        # `brief.logits` may be softmax outputs, while `observation.logits` are the pre-softmax
        # logits.
        clean_logits, step_count = (
            jnp.where(observation.step == 0, observation.logits, state.clean_logits),
            jnp.int32(self.steps),
        )
        linearized_step_count = jnp.minimum(
            min(MAX_TARGET_CLASSES, observation.goal.rivals(len(clean_logits))), step_count // 10
        )
        rank = observation.step + 1 - (step_count - linearized_step_count)
        target_class = jnp.where(
            rank >= 0, observation.goal.rival(clean_logits, jnp.maximum(rank, 0)), -1
        )
        return point, State(adam_state, threshold, target_class, clean_logits)


def sigma_zero(steps: int = 1000) -> SigmaZero:
    """Build sigma-zero (Cina et al., arXiv 2402.01879), a minimum-norm attack in L0.

        Adam on x minimizes max(margin, 0) + mean(d^2 / (d^2 + 0.001)), where d = x - x0
        x = x0, wherever |d| is below a threshold

    The threshold increases while x is adversarial, and decreases otherwise. Unlike in the paper,
    the final steps each try the minimum-L0 adversarial perturbation of the linearized model. Use
    the attack with `L0(math.inf)`.

    Args:
        steps: The number of steps; there is no early stopping. Below a few hundred steps, `fmn`
            finds smaller perturbations.

    Returns:
        An attack that returns the smallest adversarial perturbation found.

    Example:
        >>> result = ja.attack(ja.sigma_zero(), model, images, labels, ja.L0(np.inf))
        >>> print(result.distance)
        [ 6. 13.]
    """
    return SigmaZero(steps, keep="smallest")
