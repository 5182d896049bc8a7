"""Content hashes that identify models and datasets, and detect corruption."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import PyTree

Function = TypeVar("Function", bound=Callable[..., Any])


def hash_arrays(arrays: PyTree) -> str:
    """Return the SHA-256 of the dtype, shape and bytes of each leaf of `arrays`, in order."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def hash_jaxpr(closed_jaxpr: ClosedJaxpr) -> str:
    """Return a hash of `closed_jaxpr` and its constants, which depends on the JAX version."""
    # Remove memory addresses, which differ between processes.
    text = re.sub(r"0x[0-9a-f]+", "", str(closed_jaxpr.jaxpr))
    return hash_arrays([np.frombuffer(text.encode(), np.uint8), list(iter_constants(closed_jaxpr))])


def iter_constants(jaxpr: Any) -> Iterator[Any]:
    """Yield the constants and literals of `jaxpr` and of the jaxprs nested in it.

    Each jitted function has separate constants, and the printed jaxpr omits array values.
    """
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for param in jax.tree.leaves(list(equation.params.values())):
            if isinstance(param, ClosedJaxpr | Jaxpr):
                yield from iter_constants(param)


def set_stored_name(name: str) -> Callable[[Function], Function]:
    """Return a decorator that sets the `__name__` of a function to `name`.

    Jaxprs, code hashes and settings.json contain a function's `__name__`, so a different name would
    invalidate the runs of earlier releases.
    """

    def rename_function(function: Function) -> Function:
        function.__name__ = name
        # Jaxprs print a callback's `__qualname__`. Leave that attribute unchanged for a top-level
        # function, because pickle uses it to look up the function.
        scope = function.__qualname__.rpartition(".")[0]
        if scope.endswith("<locals>"):
            function.__qualname__ = f"{scope}.{name}"
        return function

    return rename_function
