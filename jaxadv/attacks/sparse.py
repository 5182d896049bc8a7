"""A minimum-norm attack in the L2,1 norm, the sum of per-pixel L2 norms: the EPGD paper's score.

The extreme points of an L2,1 ball perturb a single pixel, so the projection after a large step
retains only the most influential pixels. The radius is controlled so that the loss tracks a
reference schedule and crosses zero near the last step, when the step size is small.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PRNGKeyArray, PyTree

from jaxadv.attacks import losses
from jaxadv.core.array_ops import Pixels, Scalar, compute_pixel_norms, divide_or_zero, normalize_l2
from jaxadv.core.attack import Attack, Brief, MemberLogits, MemberWeights, Observation
from jaxadv.core.goal import Goal, Logits
from jaxadv.core.quantization import MAX_GRAY_LEVEL
from jaxadv.core.region import Region

# The hyperparameters below were tuned on photos 61 to 66 of the NIPS 2017 dataset, which the
# documented results exclude.
MOMENTUM = 0.65
# The initial and final step size, as multiples of the radius.
INITIAL_STEP_SIZE, FINAL_STEP_SIZE = 10.0, 0.4
MAX_GROWTH_RATE, MAX_SHRINK_RATE = 0.06, 0.042  # limits on the change of log(radius) per step
# The number of steps after which `loss_scale` is fixed, because the loss initially decreases
# rapidly.
WARMUP_STEP_COUNT = 2
# `reference_loss / loss_scale` decays by SCHEDULE_AMPLITUDE to SCHEDULE_FINAL_LOSS, which it
# reaches at the fraction SCHEDULE_END of `steps`.
SCHEDULE_AMPLITUDE, SCHEDULE_FINAL_LOSS, SCHEDULE_END = 0.85, -0.02, 0.85
# The softmax temperature of the loss. A value above 1 distributes the gradient over many classes,
# which makes large steps effective.
TEMPERATURE = 1.5


class State(NamedTuple):
    """The state of one attempt of the sparse attack."""

    velocity: Pixels
    radius: Scalar  # the radius of the L2,1 ball
    loss_scale: Scalar  # the scale of the reference schedule


class GroupSparsePGD(Attack):
    """Projected descent on an L2,1 ball with an adaptive radius."""

    norms = ("l2",)

    @property
    def name(self) -> str:
        return "sparse"

    def size(self, perturbation: Pixels, region: Region) -> Scalar:
        return compute_pixel_norms(perturbation).mean()

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        return region.start, State(jnp.zeros_like(region.image), jnp.float32(0), jnp.float32(0))

    def ensemble_loss(
        self, members: MemberLogits, weights: MemberWeights, goal: Goal, state: PyTree
    ) -> Scalar:
        """Return the largest `goal.shortfall` over the logits `members`.

        The gradient is that of a weighted mean of all members' log-odds, which is smoother.
        """

        def compute_log_odds(logits: Logits) -> Scalar:
            return TEMPERATURE * losses.log_odds(logits / TEMPERATURE, goal)

        margins = lax.stop_gradient(jax.vmap(goal.shortfall)(members))
        # `member_weights` is nearly uniform at first. Near the decision boundary, it concentrates
        # on the member with the largest margin.
        member_weights = jax.nn.softmax(margins / (0.6 + 0.4 * jax.nn.relu(margins.max())))
        smooth_loss = member_weights @ jax.vmap(compute_log_odds)(members)
        return margins.max() + (smooth_loss - lax.stop_gradient(smooth_loss))

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        progress, is_first_step = observation.step / self.steps, observation.step == 0
        velocity = MOMENTUM * state.velocity + normalize_l2(observation.gradient)
        direction = divide_or_zero(velocity, compute_pixel_norms(velocity).sum())

        warmup_scale = jnp.maximum(jnp.abs(observation.loss), state.loss_scale / 2)
        loss_scale = jnp.where(
            observation.step <= WARMUP_STEP_COUNT, warmup_scale, state.loss_scale
        )
        reference_loss = loss_scale * (
            SCHEDULE_AMPLITUDE * jnp.maximum(1 - progress / SCHEDULE_END, 0) ** 1.2
            + SCHEDULE_FINAL_LOSS
        )
        tracking_error = jnp.clip(
            divide_or_zero(
                observation.loss - reference_loss, jnp.abs(reference_loss) + loss_scale / 10
            ),
            -1,
            1,
        )
        radius = jnp.where(
            is_first_step,
            # The distance along `direction` to the linearized boundary.
            divide_or_zero(jnp.abs(observation.loss), jnp.vdot(observation.gradient, direction)),
            state.radius
            * jnp.exp(
                tracking_error * jnp.where(tracking_error > 0, MAX_GROWTH_RATE, MAX_SHRINK_RATE)
            ),
        )
        max_pixel_norms = compute_pixel_norms(region.upper - region.lower)
        # With 8-bit quantization, a perturbation below a few gray levels rounds to the clean image.
        radius = jnp.clip(radius, region.grid * 4 / MAX_GRAY_LEVEL, max_pixel_norms.sum())

        step_size = radius * (INITIAL_STEP_SIZE + (FINAL_STEP_SIZE - INITIAL_STEP_SIZE) * progress)
        perturbation = (
            jnp.clip(observation.point - step_size * direction, region.lower, region.upper)
            - region.image
        )
        return region.image + _project_onto_l21_ball(perturbation, radius), State(
            velocity, radius, loss_scale
        )


def _project_onto_l21_ball(perturbation: Pixels, radius: Scalar) -> Pixels:
    """Soft-threshold the per-pixel norms of `perturbation` so that they sum to at most `radius`."""
    pixel_norms = compute_pixel_norms(perturbation)

    def update_threshold(_: Array, threshold: Scalar) -> Scalar:
        # Update `threshold` with one Newton step, as in Michelot's algorithm.
        excess = jnp.maximum(pixel_norms - threshold, 0).sum() - radius
        return jnp.maximum(threshold + divide_or_zero(excess, jnp.sum(pixel_norms > threshold)), 0)

    threshold = lax.fori_loop(0, 10, update_threshold, jnp.float32(0))
    return perturbation * jnp.maximum(1 - divide_or_zero(threshold, pixel_norms), 0)[..., None]


def sparse(steps: int = 100) -> GroupSparsePGD:
    """Build group-sparse PGD, original to jaxadv, which minimizes the EPGD score with few pixels.

        v = 0.65 * v + g / |g|
        x = x - step_size * v, projected so that the per-pixel L2 norms sum to at most r

    Here x is the iterate, g the gradient and v the velocity. The radius r is controlled so that the
    margin crosses zero near the last step. Use the attack with `L2(math.inf, grid=True)`.

    Args:
        steps: The number of steps; there is no early stopping. More steps reduce the score.

    Returns:
        An attack that returns the adversarial example with the lowest score.

    Example:
        >>> print(ja.attack(ja.sparse(), model, images, labels, ja.L2(np.inf, grid=True)).success)
        [ True  True]
    """
    return GroupSparsePGD(steps, rounding="nearest", keep="smallest")
