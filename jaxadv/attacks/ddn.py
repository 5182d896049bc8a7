"""Decoupled direction and norm (Rony et al., arXiv 1811.09600)."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from jaxadv.attacks import losses
from jaxadv.core.array_ops import (
    Pixels,
    Scalar,
    compute_cosine_decay,
    compute_l2_norm,
    normalize_l2,
)
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import Goal, Logits
from jaxadv.core.region import Region

# The final step size, as a fraction of the initial step size.
FINAL_STEP_SIZE = 0.01


class DDN(Attack):
    """Gradient steps on a sphere whose radius decreases on success and increases on failure."""

    first_radius: float
    radius_rate: float

    norms = ("l2",)

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, Scalar]:
        return region.start, jnp.float32(self.first_radius)

    def loss(self, logits: Logits, goal: Goal, state: PyTree) -> Scalar:
        return losses.log_odds(logits, goal)

    def update(
        self, state: Scalar, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, Scalar]:
        step_size = self.first_radius * (
            FINAL_STEP_SIZE
            + (1 - FINAL_STEP_SIZE) * compute_cosine_decay(observation.step / self.steps)
        )
        direction = (
            observation.point - region.image - step_size * normalize_l2(observation.gradient)
        )
        radius = state * jnp.where(observation.fooled, 1 - self.radius_rate, 1 + self.radius_rate)
        radius = jnp.minimum(radius, compute_l2_norm(region.upper - region.lower))
        return region.image + radius * normalize_l2(direction), radius


def ddn(steps: int = 100, *, first_radius: float = 1.0, change: float = 0.05) -> DDN:
    """Build decoupled direction and norm (Rony et al., arXiv 1811.09600), a minimum-L2 attack.

        d = x - x0 - step * g / |g|
        r = r * (1 - change if x is adversarial else 1 + change)
        x = P(x0 + r * d / |d|)

    The loss is the log-odds, and the step size follows a cosine decay. Use the attack with
    `L2(math.inf)`.

    Args:
        steps: The number of steps; there is no early stopping.
        first_radius: The initial L2 radius, which is also the initial step size.
        change: The relative change of the radius per step, the paper's gamma.

    Returns:
        An attack that returns the smallest adversarial perturbation found.

    Example:
        >>> result = ja.attack(ja.ddn(), model, images, labels, ja.L2(np.inf))
        >>> print(result.success, f"{result.distance[0]:.1f}")
        [ True  True] 0.6
    """
    return DDN(steps, float(first_radius), change, keep="smallest")
