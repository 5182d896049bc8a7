"""Losses that an attack minimizes. Each takes one image's logits and its goal, targeted or not."""

import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp

from jaxadv.core.array_ops import Scalar
from jaxadv.core.goal import Goal, Logits


def margin(logits: Logits, goal: Goal) -> Scalar:
    """Compute the margin loss of Carlini and Wagner (arXiv 1608.04644), without clamping.

    Returns:
        The largest logit of a class that does not satisfy `goal`, minus the largest logit of a
        class that satisfies it. The margin is negative for an adversarial example.

    Example:
        >>> print(ja.losses.margin(jnp.array([4.0, 3.0, 0.0]), ja.Goal(label=0)))
        1.0
    """
    return goal.margin(logits)


def log_odds(logits: Logits, goal: Goal) -> Scalar:
    """Compute the log-odds of attack failure, a cross-entropy loss that does not saturate.

    Its gradient is parallel to that of the cross-entropy, but does not underflow to zero at high
    confidence, so large logits cannot cause gradient masking.

    Returns:
        The logsumexp over the classes that do not satisfy `goal`, minus the logsumexp over the
        classes that satisfy it.

    Example:
        >>> logits, goal = jnp.array([200.0, 0.0]), ja.Goal(label=0)
        >>> print(jax.grad(ja.losses.log_odds)(logits, goal))
        [ 1. -1.]
    """
    target_logits, other_logits = goal.sides(logits)
    return logsumexp(other_logits) - logsumexp(target_logits)


def logit_ratio(logits: Logits, goal: Goal) -> Scalar:
    """Compute the difference of logits ratio, DLR (Croce and Hein, arXiv 2003.01690).

    Returns:
        margin / (largest logit - third largest), which is invariant to the scale of `logits`; with
        two classes, the margin.

    Example:
        >>> print(ja.losses.logit_ratio(jnp.array([4.0, 3.0, 0.0]), ja.Goal(label=0)))
        0.25
    """
    return over_spread(goal.margin(logits), logits, (2,))


def over_spread(gap: Scalar, logits: Logits, ranks: tuple[int, ...]) -> Scalar:
    """Divide the margin `gap` by the DLR denominator, for invariance to the scale of `logits`.

    Returns:
        `gap / spread(logits, ranks)`, or `gap` if that denominator is 0.

    Example:
        >>> print(ja.losses.over_spread(2.0, jnp.array([4.0, 3.0, 0.0]), ranks=(2,)))
        0.5
    """
    denominator = spread(logits, ranks)
    denominator = jnp.where(denominator > 0, denominator, 1)
    # The quotient rule is expanded, because autodiff squares the denominator, which may underflow.
    detached = lax.stop_gradient(denominator)
    return (gap - lax.stop_gradient(gap / detached) * (denominator - detached)) / detached


def spread(logits: Logits, ranks: tuple[int, ...]) -> Scalar:
    """Compute the denominator of the DLR loss.

    Returns:
        The largest logit minus the mean of the logits at the zero-based `ranks`; 0 if at most
        `max(ranks)` logits are finite.

    Example:
        >>> print(ja.losses.spread(jnp.array([4.0, 3.0, 0.0]), ranks=(1, 2)))
        2.5
    """
    if len(logits) <= max(ranks):
        return jnp.float32(0)
    top_logits = lax.top_k(logits, max(ranks) + 1)[0]
    difference = top_logits[0] - sum(top_logits[rank] for rank in ranks) / len(ranks)
    return jnp.where(jnp.isfinite(difference), difference, 0)


def cross_entropy(logits: Logits, goal: Goal) -> Scalar:
    """Compute the standard softmax cross-entropy loss, negated for an untargeted `goal`.

    Returns:
        -log p(target) for a targeted `goal`, and log p(label) for an untargeted one.

    Example:
        >>> print(f"{ja.losses.cross_entropy(jnp.zeros(3), ja.Goal(label=0, target=1)):.3f}")
        1.099
    """
    if goal.target is None:
        return logits[goal.label] - logsumexp(logits)
    return logsumexp(logits) - logits[goal.target]
