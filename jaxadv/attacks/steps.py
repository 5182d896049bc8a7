"""Step-size schedules for a `Descent`, relative to epsilon so that they apply to any radius."""

from collections.abc import Callable

from jax.tree_util import Partial

from jaxadv.core.array_ops import Scalar, compute_cosine_decay
from jaxadv.fingerprint import set_stored_name

# Maps the progress, the completed fraction of the steps in [0, 1), to the next step size.
Schedule = Callable[[Scalar], Scalar]


def constant(length: float) -> Schedule:
    """Build a constant schedule with a step size of `length` times epsilon.

    Returns:
        A function from the completed fraction of the steps to the next step size.

    Example:
        >>> print(ja.steps.constant(0.25)(0.5))
        0.25
    """
    return Partial(_get_constant_step, length)


def cosine(first: float) -> Schedule:
    """Build a cosine decay schedule from a step size of `first` times epsilon toward 0.

    Large initial steps explore the feasible set, and small final steps let the iterate converge.

    Returns:
        The function `first * (1 + cos(pi * progress)) / 2` of the completed fraction of steps.

    Example:
        >>> print([round(float(ja.steps.cosine(2.0)(progress)), 2) for progress in (0, 0.5, 0.9)])
        [2.0, 1.0, 0.05]
    """
    return Partial(_compute_cosine_step, first)


@set_stored_name("_constant")
def _get_constant_step(step_size: Scalar, progress: Scalar) -> Scalar:
    return step_size


@set_stored_name("_cosine")
def _compute_cosine_step(initial_step_size: Scalar, progress: Scalar) -> Scalar:
    return initial_step_size * compute_cosine_decay(progress)
