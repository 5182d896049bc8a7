"""Host callbacks: calls to Python functions from a traced function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn

from jaxadv.fingerprint import set_stored_name


# Stored model hashes include the names `on_host`, `call_function` and `fn`.
def on_host(fn: Callable[..., Any], results: Any, *args: Array) -> Any:
    """Call `fn` on the host with `args` as NumPy arrays; `results` specifies the output types.

    The call is traced as a callback. Outside the user's `jit`, `runtime` calls `fn` directly.
    """

    def call_directly(*inputs: Any) -> list[np.ndarray]:
        values = jax.tree.leaves(fn(*map(np.asarray, inputs)))
        pairs = zip(values, jax.tree.leaves(results), strict=True)
        # Copy the outputs, because `fn` may overwrite its buffers before XLA has read them.
        return [np.array(value, expected.dtype) for value, expected in pairs]

    def call_function(*inputs: Any) -> Any:
        return fn(*inputs)

    # Use `buffer_callback` on CPU: `pure_callback` copies its arguments on a second thread, and
    # deadlocks if no second thread is available.
    @set_stored_name("fill")
    def fill_outputs(context: Any, outputs: Any, *inputs: Any) -> None:
        values = jax.tree.leaves(fn(*map(np.asarray, inputs)))
        for output, value in zip(jax.tree.leaves(outputs), values, strict=True):
            np.asarray(output)[...] = value

    for callback in (fill_outputs, call_function):
        callback.call_directly = call_directly  # type: ignore[union-attr]
    if jax.default_backend() != "cpu":
        return jax.pure_callback(call_function, results, *args, vmap_method="sequential")
    return buffer_callback(fill_outputs, results, vmap_method="sequential")(*args)


def find_host_function(equation: JaxprEqn) -> Callable[..., list[np.ndarray]] | None:
    """Return the NumPy function that `equation` calls, or None unless `on_host` created it."""
    callback = equation.params.get("callback")
    return getattr(getattr(callback, "callback_func", callback), "call_directly", None)
