"""XLA compiler options, and compilation in background threads."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from typing import Any, Literal

import jax
from jaxtyping import PyTree

from jaxadv.core.validation import is_tracing
from jaxadv.progress import report_phase
from jaxadv.runtime.compile_cache import CompileCache

# The XLA optimization effort on a CPU. docs/design.md lists each level's compile and run time.
Effort = Literal["full", "quick", "least"]
OPTIMIZATION_LEVELS = {"quick": 2, "least": 0}
# The maximum input element count at which a helper program is compiled without optimization,
# because optimizing it would take longer than running it.
MAX_UNOPTIMIZED_VALUES = 2**21

_threads = concurrent.futures.ThreadPoolExecutor(4, thread_name_prefix="jaxadv-compile")
_jitted_functions = CompileCache(64)


def get_compiler_options(effort: Effort = "full") -> dict[str, Any]:
    """Return the XLA compiler options for a top-level program at the optimization `effort`.

    An `xla_backend_optimization_level` in XLA_FLAGS takes precedence over `effort`.
    """
    if jax.default_backend() != "cpu":
        return {}
    # By default, XLA's loops use only half of each AVX-512 register.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if effort == "full" or "xla_backend_optimization_level" in os.environ.get("XLA_FLAGS", ""):
        return options
    options["xla_backend_optimization_level"] = OPTIMIZATION_LEVELS[effort]
    options["xla_cpu_parallel_codegen_split_count"] = 1
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


class Executable:
    """A lowered program that compiles in a background thread.

    The caller can trace the next program concurrently, and Ctrl-C interrupts waiting for it.
    """

    def __init__(self, lowered: jax.stages.Lowered, description: str) -> None:
        self._lowered: jax.stages.Lowered | None = lowered
        self._description = description
        self._future = _threads.submit(lowered.compile)

    def __call__(self, *arrays: Any) -> Any:
        if lowered := self._lowered:
            with report_phase(f"Compiling {self._description}"):
                if self._future.exception():  # retry once, as out-of-memory errors may be transient
                    self._future = _threads.submit(lowered.compile)
                self._future.result()
            self._lowered = None
        return self._future.result()(*arrays)


def run_jitted(fn: Callable[..., Any], arrays: tuple[PyTree, ...], *static: Any) -> Any:
    """Return `fn(*arrays, *static)` under `jit`, with matrix products at full precision.

    Use it for helper functions, and for any function under the caller's `jit` or `vmap`.
    """
    options = {}  # JAX accepts options only for the outermost `jit`
    if not is_tracing():
        value_count = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(arrays))
        options = get_compiler_options(
            "least" if value_count <= MAX_UNOPTIMIZED_VALUES else "quick"
        )
    create = functools.partial(_create_jitted_function, fn, static, options)
    jitted = _jitted_functions.get(arrays, (fn, static, tuple(options.items())), create)
    return jitted(jax.tree.leaves(arrays))


def _create_jitted_function(
    fn: Callable[..., Any], static: tuple[Any, ...], options: dict[str, Any], types: PyTree
) -> Callable[..., Any]:
    structure = jax.tree.structure(types)

    # Pass only leaves, as JAX's global caches would keep a model in the pytree structure alive.
    def call_with_leaves(leaves: list[Any]) -> Any:
        # Set the precision for all of `fn`, as JAX traces custom gradient rules after the model.
        with jax.default_matmul_precision("highest"):
            return fn(*jax.tree.unflatten(structure, leaves), *static)

    call_with_leaves.__name__ = fn.__name__
    return jax.jit(call_with_leaves, compiler_options=options)
