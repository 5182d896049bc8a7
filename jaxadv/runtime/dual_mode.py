"""Array helpers that use NumPy on concrete values, and JAX under a trace.

Code that uses them needs no compilation in an eager call, and is pure under the caller's `jit`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxadv.core.validation import is_tracing

Carry = TypeVar("Carry")


def get_namespace() -> ModuleType:
    """Return `jax.numpy` under a JAX trace, and `numpy` otherwise."""
    return jnp if is_tracing() else np


def to_namespace(values: PyTree) -> PyTree:
    """Convert `values` to `get_namespace()` arrays. Conversion to NumPy blocks on the devices."""
    return jax.tree.map(get_namespace().asarray, values)


def run_while(
    condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """Apply `body` to `carry` while `condition(carry)` is true, and return the final `carry`.

    The loop is a `lax.while_loop` under a JAX trace, and a Python loop otherwise.
    """
    if is_tracing():
        return lax.while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry


def set_rows(array: Any, rows: Any, values: Any) -> Any:
    """Return `array` with the in-bounds `rows` set to `values`; NumPy updates it in place."""
    if is_tracing():
        return jnp.asarray(array).at[rows].set(values, mode="drop")
    is_inside = rows < len(array)
    array[rows[is_inside]] = values[is_inside]
    return array


def take_rows(values: PyTree, rows: Any) -> PyTree:
    """Return `rows` of each array in `values`, clipping out-of-bounds indices to the last row."""

    def take_from_array(array: Any) -> Any:
        if _needs_jax(array):
            return jnp.asarray(array).at[rows].get(mode="clip", wrap_negative_indices=False)
        return np.asarray(array)[np.minimum(rows, len(array) - 1)]

    return jax.tree.map(take_from_array, values)


def select_rows(condition: Any, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Return rows from `if_true` where `condition` is true, and from `if_false` elsewhere."""

    def select_from_arrays(first: Any, second: Any) -> Any:
        xp = jnp if _needs_jax(first) else np
        return xp.where(condition.reshape(-1, *[1] * (first.ndim - 1)), first, second)

    return jax.tree.map(select_from_arrays, if_true, if_false)


def slice_array(array: Any, index: Any) -> Any:
    """Return `array[index]`."""
    return array[index] if _needs_jax(array) else np.asarray(array)[index]


def _needs_jax(array: Any) -> bool:
    """Return whether a JAX trace is active or `array` is on an accelerator.

    In all other cases, NumPy can read `array` without a copy.
    """
    return is_tracing() or (isinstance(array, Array) and jax.default_backend() != "cpu")
