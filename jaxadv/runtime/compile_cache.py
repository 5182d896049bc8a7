"""A bounded cache of the traces and compiled programs of models.

JAX retains every executable of a jitted function. Each executable uses hundreds of memory mappings,
and Linux allows 65,530 per process. Each cached program therefore has a separate `jit` wrapper,
which is freed on eviction.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.extend.backend import register_backend_cache
from jaxtyping import PyTree

from jaxadv.compiler.verification_mode import verification_mode
from jaxadv.core.model import Model, list_foreign_networks

# The limit on the total weight size of the PyTorch modules that cache entries reference. Above the
# limit, adding an entry evicts the entries that reference other modules.
MAX_FOREIGN_BYTES = 4 * 10**9
# JAX's options that change a traced or compiled program.
TRACED_OPTIONS = (
    "jax_enable_x64",
    "jax_default_device",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


class _WeakFunction(weakref.ref):
    """A callable weak reference to a model's function."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def function(self) -> Any:
        return super().__call__()


class _Entry(NamedTuple):
    value: Any
    functions: list[_WeakFunction]
    # The weight size in bytes of each `ForeignNetwork` that the entry references.
    foreign_bytes: dict[Any, int]


class CompileCache:
    """An LRU cache of `capacity` entries that also evicts entries of garbage-collected models."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._lock = capacity, threading.Lock()
        self.entries: collections.OrderedDict[Any, _Entry] = collections.OrderedDict()
        # Register the cache, so that `jax.clear_caches` clears it.
        register_backend_cache(self, "jaxadv")

    def get(self, tree: PyTree, key: Hashable, create: Callable[[PyTree], Any]) -> Any:
        """Return the value cached under `key`, the structure of `tree` and its leaf types.

        On a cache miss, call `create` on `tree` with each leaf replaced by a `ShapeDtypeStruct`.
        """
        weak_tree = _weaken_functions(tree)
        leaves, structure = jax.tree.flatten(weak_tree)
        types = tuple((t.shape, t.dtype, t.weak_type) for t in map(jax.typeof, leaves))
        key = (
            key,
            structure,
            types,
            verification_mode.state.value,
            *(getattr(jax.config, name) for name in TRACED_OPTIONS),
        )
        if (entry := self.entries.get(key)) is None:
            abstract = [jax.ShapeDtypeStruct(s, dtype, weak_type=w) for s, dtype, w in types]
            entry = _Entry(
                create(jax.tree.unflatten(structure, abstract)),
                [m.fn for m in _find_models(weak_tree) if isinstance(m.fn, _WeakFunction)],
                {
                    jax.tree.structure(part): _count_bytes(part)
                    for part in list_foreign_networks(tree)
                },
            )
            with self._lock:
                self._evict_entries(entry)
        with self._lock:
            self.entries[key] = entry
            self.entries.move_to_end(key)
        return entry.value

    def cache_clear(self) -> None:
        with self._lock:
            self.entries.clear()

    def _evict_entries(self, new_entry: _Entry) -> None:
        for key, entry in list(self.entries.items()):
            holds_other_network = entry.foreign_bytes.keys() - new_entry.foreign_bytes.keys()
            if (
                len(self.entries) >= self.capacity
                or any(reference.function is None for reference in entry.functions)
                or (holds_other_network and self._count_foreign_bytes() > MAX_FOREIGN_BYTES)
            ):
                del self.entries[key]

    def _count_foreign_bytes(self) -> int:
        return sum(collections.ChainMap(*(e.foreign_bytes for e in self.entries.values())).values())


def _weaken_functions(tree: PyTree) -> PyTree:
    """Return `tree` with weak references to the model functions that are compared by identity.

    After the caller releases such a function, no lookup can match its cache entry again.
    """

    def weaken_function(part: Any) -> Any:
        function_type = type(part.fn) if _is_model(part) else None
        if function_type and function_type.__eq__ is object.__eq__:
            return (
                part.replace(fn=_WeakFunction(part.fn)) if function_type.__weakrefoffset__ else part
            )
        return part

    return jax.tree.map(weaken_function, tree, is_leaf=_is_model)


def _count_bytes(tree: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _find_models(tree: PyTree) -> list[Model]:
    return list(filter(_is_model, jax.tree.leaves(tree, is_leaf=_is_model)))


def _is_model(part: Any) -> bool:
    return isinstance(part, Model)
