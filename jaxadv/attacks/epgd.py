"""EPGD (Wu et al., arXiv 1906.03333): Algorithm 1, and Algorithm 2 with the values of Table 2."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from jaxadv.attacks import losses, masks
from jaxadv.core.array_ops import Pixels, Scalar, normalize_l2
from jaxadv.core.attack import Attack, Observation
from jaxadv.core.cascade import Cascade, Stage
from jaxadv.core.goal import Goal, Logits
from jaxadv.core.model import Ensemble, Model
from jaxadv.core.quantization import MAX_GRAY_LEVEL, Rounding
from jaxadv.core.region import Region

PAPER_IMAGE_SIZE = 299


class EPGD(Attack):
    """L2 descent whose step size decreases as the ensemble's target-class probability rises."""

    shortest: float  # the minimum step size, in gray levels
    longest: float  # the maximum step size, in gray levels
    confidence: float

    norms = ("l2",)

    def loss(self, logits: Logits, goal: Goal, state: PyTree) -> Scalar:
        return losses.log_odds(logits, goal)

    def update(
        self, state: PyTree, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, PyTree]:
        # An untargeted attack uses the most probable wrong class as the target. The sum over all
        # wrong classes can exceed `confidence` long before a success, after which quantization
        # would cancel every minimum-size step.
        is_target_class = observation.goal.wins(jnp.arange(len(observation.logits)))
        probability = observation.weights @ jnp.max(
            jax.nn.softmax(observation.members) * is_target_class, axis=1
        )
        confidence_ratio = jnp.minimum(probability / self.confidence, 1)  # equation 9
        step_size = self.longest - (self.longest - self.shortest) * confidence_ratio
        return observation.point - step_size / MAX_GRAY_LEVEL * normalize_l2(
            observation.gradient
        ), state


def epgd(
    steps: int = 40,
    *,
    shortest: float = 1,
    longest: float = 100,
    confidence: float = 0.5,
    reweight: bool = True,
    rounding: Rounding = "toward",
    size: tuple[int, int] = (PAPER_IMAGE_SIZE, PAPER_IMAGE_SIZE),
) -> EPGD:
    """Build efficient PGD for ensembles, EPGD (Wu et al., arXiv 1906.03333, Algorithm 1).

        step = longest - (longest - shortest) * min(p / confidence, 1)
        x = P(x - step / 255 * g / |g|)

    p is the weighted mean of the ensemble members' target-class probabilities. An untargeted attack
    uses each member's most probable incorrect class as the target. The loss is the log-odds.
    Epsilon is optional: use the attack with `L2(math.inf, grid=True)`.

    Args:
        steps: The maximum number of iterations, the paper's K.
        shortest: The minimum L2 step size, in gray levels (0 to 255) as in the paper.
        longest: The maximum L2 step size, in gray levels.
        confidence: The probability p at which the step size reaches its minimum, the paper's c.
        reweight: Whether to exclude the members for which the current iterate is adversarial. With
            False and a constant step size, this is the paper's PGD baseline.
        rounding: The 8-bit quantization mode; "toward" is the paper's equation 14.
        size: The image height and width. Above the paper's 299 x 299, the step sizes are scaled up
            to preserve the change per pixel.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> print(ja.attack(ja.epgd(), model, images, labels, ja.L2(np.inf, grid=True)).success)
        [ True  True]
    """
    scale = max(math.sqrt(math.prod(size)) / PAPER_IMAGE_SIZE, 1.0)
    step_size_range = scale * shortest, scale * longest
    return EPGD(steps, *step_size_range, confidence, reweight=reweight, rounding=rounding)


def epgd_cascade(
    size: tuple[int, int] = (PAPER_IMAGE_SIZE, PAPER_IMAGE_SIZE),
    proxy: Model | Ensemble | None = None,
    *,
    rounding: Rounding = "toward",
) -> Cascade:
    """Build EPGD's cascade (Wu et al., arXiv 1906.03333, Algorithm 2 with the values of Table 2).

    It runs `epgd` with increasing step sizes and a decreasing masked border until a stage succeeds.

    Args:
        size: The image height and width. Border widths are scaled from the paper's 299 pixels.
        proxy: The surrogate model for stage 0, the paper's third model. None omits stage 0.
        rounding: As in `epgd`.

    Returns:
        A cascade of three stages, preceded by a warm-up stage on `proxy` if it is given.

    Example:
        >>> print([stage.attack.longest for stage in ja.epgd_cascade().stages])
        [100.0, 300.0, 600.0]
    """

    def build_stage(
        min_step_size: int, max_step_size: int, border_width: int, step_count: int
    ) -> Stage:
        attack = epgd(
            step_count, shortest=min_step_size, longest=max_step_size, rounding=rounding, size=size
        )
        return Stage(attack, masks.border(size, border_width * min(size) // PAPER_IMAGE_SIZE))

    stages = build_stage(1, 100, 30, 40), build_stage(1, 300, 0, 40), build_stage(1, 600, 0, 40)
    return Cascade(stages, None if proxy is None else build_stage(50, 100, 50, 50), proxy)
