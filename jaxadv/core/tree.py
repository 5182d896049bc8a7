"""Pytree utilities: conditional selection, and the base class of user-extensible dataclasses."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool

Tree = TypeVar("Tree")


class TypedPyTreeNode(struct.PyTreeNode):
    """A frozen dataclass and pytree node whose class is part of its tree structure.

    JAX treats two dataclasses with the same fields as the same structure, so its caches could
    occasionally return the compiled code of `Linf` for an `L2`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        # The stored code hash of a user's subclass includes the field name `_class`.
        cls.__annotations__ = {**cls.__annotations__, "_class": type}
        field = struct.field(pytree_node=False, default=cls, kw_only=True, repr=False)
        setattr(cls, "_class", field)  # noqa: B010 (hidden from type checkers)
        super().__init_subclass__(**options)


def select_tree(condition: Bool[Array, ""], on_true: Tree, on_false: Tree) -> Tree:
    """Return `on_true` if `condition` is true, else `on_false`: `jnp.where` on every leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def compute_tree_if(
    condition: Bool[Array, ""], compute_fn: Callable[[], Tree], default: Tree
) -> Tree:
    """Return `compute_fn()` if `condition` is true, else `default`.

    Under `vmap`, `compute_fn` is skipped if `condition` is false for the whole batch.
    """
    # Use a `while_loop` of at most one iteration, because a vmapped `lax.cond` always runs both
    # branches.
    should_repeat = jnp.bool(False)
    return lax.while_loop(
        lambda carry: carry[0], lambda _: (should_repeat, compute_fn()), (condition, default)
    )[1]
