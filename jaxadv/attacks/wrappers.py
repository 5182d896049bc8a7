"""Wrappers that change how any attack evaluates a model: EOT, BPDA and bfloat16."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jaxtyping import PyTree

from jaxadv.compiler.bpda import substitute_gradient
from jaxadv.core.attack import Attack
from jaxadv.core.cascade import AttackMethod, Cascade, as_cascade, as_stage
from jaxadv.core.masking import Doubt
from jaxadv.core.model import Model
from jaxadv.errors import InputError
from jaxadv.fingerprint import set_stored_name

Differentiable = TypeVar("Differentiable", Model, Callable[..., Array])


def eot(method: AttackMethod, draws: int) -> AttackMethod:
    """Apply expectation over transformation, EOT (Athalye et al., arXiv 1707.07397), to `method`.

        loss, g = their means over `draws` passes of a stochastic model, each with a new key

    Args:
        method: An attack or a cascade. A stage that already uses more EOT samples is unchanged.
        draws: The number of EOT samples per step. The default for a stochastic model is 8.

    Returns:
        A copy of `method` with that number of EOT samples.

    Example:
        >>> def noisy_model(x, key):
        ...     return model(x) + 0.01 * jax.random.normal(key, (len(x), 3))
        >>> method = ja.eot(ja.fgsm(), 16)
        >>> print(ja.attack(method, noisy_model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """

    def set_sample_count(node: Any) -> Any:
        return node.replace(draws=max(draws, node.draws or draws)) if _is_attack(node) else node

    return jax.tree.map(set_sample_count, method, is_leaf=_is_attack)


def bpda(exact: Differentiable, smooth: Differentiable | None = None) -> Differentiable:
    """Apply backward pass differentiable approximation, BPDA (Athalye et al., arXiv 1802.00420).

    Args:
        exact: The forward computation: a `Model`, or a function whose first argument is images.
        smooth: Its differentiable approximation, of the same type. For a function, the default is
            the identity, which is the straight-through estimator.

    Returns:
        A function or a `Model` with the values of `exact` and the gradient of `smooth`.

    Example:
        >>> print(*jax.value_and_grad(ja.bpda(jnp.round))(0.7), jax.grad(jnp.round)(0.7))
        1.0 1.0 0.0
    """
    if isinstance(exact, Model):
        if not isinstance(smooth, Model):
            raise InputError(
                f"bpda got a Model as `exact`, but `smooth` has type {type(smooth).__name__}; pass "
                "a second Model as `smooth` to provide the gradient."
            )
        is_stochastic = exact.random or smooth.random
        return exact.replace(
            fn=_apply_with_surrogate_gradient, params=(exact, smooth), random=is_stochastic
        )

    # Stored model hashes include the names of this function's closure variables.
    @set_stored_name("approximated")
    def apply_with_bpda(images: Array, *args: Any, **kwargs: Any) -> Array:
        values = exact(lax.stop_gradient(images), *args, **kwargs)
        return substitute_gradient(smooth(images, *args, **kwargs) if smooth else images, values)

    return apply_with_bpda


def in_bfloat16(method: AttackMethod) -> Cascade:
    """Convert `method` to mixed precision: compute in bfloat16, and verify successes in float32.

    Args:
        method: An attack or a cascade.

    Returns:
        A cascade. It attacks an image again in float32 if its success fails verification, or if
        its final margin is within the bfloat16 rounding error.

    Example:
        >>> print(ja.attack(ja.in_bfloat16(ja.fgsm()), model, images, labels, ja.Linf(0.2)).success)
        [ True False]
    """
    cascade = as_cascade(method)
    stages = list(map(as_stage, cascade.stages))
    bfloat16_stages = [
        stage.replace(attack=stage.attack.replace(precision="bfloat16"))
        for stage in stages
        if not stage.only_if
    ]
    float32_stages = [stage.replace(only_if=stage.only_if or Doubt.CLOSE) for stage in stages]
    return cascade.replace(stages=(*bfloat16_stages, *float32_stages))


def _is_attack(node: Any) -> bool:
    return isinstance(node, Attack)


@set_stored_name("_borrowing")
def _apply_with_surrogate_gradient(models: PyTree, images: Array, *key: Array) -> Array:
    """Apply `models[0]` to `images`, with the gradient of `models[1]`."""
    exact, smooth = models
    return bpda(exact.__call__, smooth.__call__)(images, *key)
