"""Loop fusion barriers. On CPU, some XLA releases fuse across `optimization_barrier`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from jaxadv.compiler.jaxpr_graph import NO_INLINE_NAME


def call_without_inlining(fn: Callable[..., Array], x: Array, *static_args: Any) -> Array:
    """Return `fn(x, *static_args)`, computed in a call that XLA does not inline."""
    return set_xla_metadata(_jit_function(fn, static_args)(x), inlineable="false")


def materialize_array(x: Array) -> Array:
    """Return `x`, forcing XLA to write it to memory before any consumer runs, without a copy."""
    return call_without_inlining(_return_input, x)


def _return_input(x: Array) -> Array:
    return x


@functools.lru_cache(maxsize=1024)
def _jit_function(
    fn: Callable[..., Array], static_args: tuple[Any, ...]
) -> Callable[[Array], Array]:
    """Return `fn` jitted with `static_args`, cached so that identical layers are traced once."""

    def call_function(x: Array) -> Array:
        return fn(x, *static_args)

    call_function.__name__ = NO_INLINE_NAME
    return jax.jit(call_function)
