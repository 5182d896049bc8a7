"""Configurable projected steepest descent, and FGSM and PGD as configurations of it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import PRNGKeyArray, PyTree

from jaxadv.attacks import losses, starts
from jaxadv.attacks.steps import Schedule, constant, cosine
from jaxadv.attacks.transforms import Momentum, Transform
from jaxadv.core.array_ops import Pixels, Scalar
from jaxadv.core.attack import Attack, Brief, Observation
from jaxadv.core.goal import Goal, Logits
from jaxadv.core.region import Region
from jaxadv.core.validation import is_traced
from jaxadv.errors import InputError

Loss = Callable[[Logits, Goal], Scalar]
Initializer = Callable[[Region, PRNGKeyArray], Pixels]
State = tuple[Scalar, list[PyTree]]  # the next step size, and the state of each transform


class Descent(Attack):
    """Configurable projected steepest descent: the basis of FGSM, PGD and the transfer attacks.

        x = P(x + step(progress) * eps * steepest(-transforms(g)))

    Attributes:
        step: A step-size schedule from `jaxadv.steps`.
        objective: A loss from `jaxadv.losses`.
        start: An initializer from `jaxadv.starts`.
        transforms: Transforms from `jaxadv.transforms`, applied in order.

    Example:
        >>> method = ja.Descent(10, ja.steps.cosine(1.0), ja.losses.margin, ja.starts.uniform)
        >>> print(ja.attack(method, model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """

    step: Schedule
    objective: Loss = struct.field(pytree_node=False, default=losses.margin)
    start: Initializer = struct.field(pytree_node=False, default=starts.clean)
    transforms: tuple[Transform, ...] = ()

    norms = (*Attack.norms, "patch")

    @property
    def views(self) -> int:
        view_counts = [transform.views for transform in self.transforms if transform.views]
        return math.prod(view_counts) if view_counts else 0

    def init(self, region: Region, brief: Brief, key: PRNGKeyArray) -> tuple[Pixels, State]:
        transform_states = [transform.init(region) for transform in self.transforms]
        return self.start(region, key), (self._get_step_size(0, region), transform_states)

    def loss(self, logits: Logits, goal: Goal, state: State) -> Scalar:
        return self.objective(logits, goal)

    def view(
        self, image: Pixels, state: State, region: Region, index: Array, key: PRNGKeyArray
    ) -> Pixels:
        # The step size per pixel value, if the step changes all pixel values equally.
        elementwise_step = state[0] / region.norm.compute_norm(jnp.ones_like(image))
        keys = jax.random.split(key, len(self.transforms))
        for transform, transform_state, transform_key in zip(
            self.transforms, state[1], keys, strict=True
        ):
            index, copy_index = jnp.divmod(index, max(transform.views, 1))
            image = transform.view(
                image, transform_state, elementwise_step, copy_index, transform_key
            )
        return image

    def update(
        self, state: State, observation: Observation, region: Region, key: PRNGKeyArray
    ) -> tuple[Pixels, State]:
        gradient, transform_states = observation.gradient, []
        for transform, transform_state in zip(self.transforms, state[1], strict=True):
            gradient, transform_state = transform.update(gradient, transform_state, region)
            transform_states.append(transform_state)
        point = observation.point + state[0] * region.steepest(-gradient)
        return point, (self._get_step_size(observation.step + 1, region), transform_states)

    def _get_step_size(self, step_index: Array | int, region: Region) -> Scalar:
        return jnp.float32(self.step(jnp.float32(step_index) / self.steps) * region.radius)


def fgsm(*, loss: Loss = losses.log_odds) -> Descent:
    """Build the fast gradient sign method, FGSM (Goodfellow et al., arXiv 1412.6572), in any norm.

        x = P(x0 + eps * steepest(-g))

    Args:
        loss: The loss to minimize. The default has the gradient direction of the paper's
            cross-entropy.

    Returns:
        A single-step attack.

    Example:
        >>> print(ja.attack(ja.fgsm(), model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """
    return Descent(1, constant(1.0), loss)


def pgd(
    steps: int = 40,
    *,
    restarts: int = 1,
    random_start: bool = True,
    relative_step: float | None = None,
    loss: Loss = losses.margin,
) -> Descent:
    """Build projected gradient descent, PGD (Madry et al., arXiv 1706.06083), in any norm.

        x = P(x + step * eps * steepest(-g))

    Args:
        steps: The maximum number of steps per attempt.
        restarts: The maximum number of attempts per image, including the first.
        random_start: Whether each attempt starts from a uniform sample of the epsilon ball.
        relative_step: A constant step size as a fraction of epsilon: 0.25 gives 2/255 for an
            epsilon of 8/255. The default is a cosine decay from 2 * epsilon, which is stronger and
            requires no tuning.
        loss: The loss to minimize. The cross-entropy, which most libraries use, overestimates the
            robustness of a model trained with label smoothing.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> print(ja.attack(ja.pgd(), model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """
    if restarts > 1 and not random_start:
        raise InputError(
            f"restarts={restarts} with random_start=False would repeat the same attempt; pass "
            "random_start=True or restarts=1."
        )
    if relative_step is None:
        schedule = cosine(2.0)  # the first step size is 2 * epsilon, the ball's diameter
    elif is_traced(relative_step) or 0 < relative_step < math.inf:
        schedule = constant(relative_step)
    else:
        raise InputError(
            f"`relative_step` is {relative_step}, but must be finite and greater than 0."
        )
    initializer = starts.uniform if random_start else starts.clean
    return Descent(steps, schedule, loss, initializer, restarts=restarts)


def momentum_pgd(
    steps: int = 40,
    *,
    decay: float = 0.5,
    restarts: int = 1,
    random_start: bool = True,
    relative_step: float | None = None,
    loss: Loss = losses.margin,
) -> Descent:
    """Build PGD with momentum (Dong et al., arXiv 1710.06081). For MI-FGSM, see `transfer.mi_fgsm`.

        v = decay * v + g / mean |g|
        x = P(x + step * eps * steepest(-v))

    Args:
        steps, restarts, random_start, relative_step, loss: As in `pgd`.
        decay: The momentum coefficient, the paper's mu.

    Returns:
        An attack that stops at its first success.

    Example:
        >>> print(ja.attack(ja.momentum_pgd(), model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """
    base_attack = pgd(
        steps, restarts=restarts, random_start=random_start, relative_step=relative_step, loss=loss
    )
    return base_attack.replace(transforms=(Momentum(decay),))
