"""Convert labels, custom goals and per-image data to a `Goal` with one row for each image."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from jaxadv.core.goal import AbstractGoal, Goal
from jaxadv.core.model import Ensemble
from jaxadv.core.validation import as_array, as_classes, is_traced
from jaxadv.errors import InputError
from jaxadv.runtime.model_inspection import get_output_shape

# The relative margin that a success requires. It is over 10 times the largest logit difference
# between the rewritten network and PyTorch.
SUCCESS_TOLERANCE = 4e-5


def create_class_goals(labels: Any, target: ArrayLike | None, count: int, classes: int) -> Goal:
    """Return the classification goals; a scalar `target` applies to all images."""
    if labels is None:
        raise InputError(
            "`labels` is None; pass the true classes as `labels`, or pass a custom `goal`."
        )
    labels, slack = (
        as_classes(labels, count, classes),
        np.full(count, SUCCESS_TOLERANCE, np.float32),
    )
    if target is None:
        return Goal(labels, None, slack)
    targets = as_array(target)
    targets = targets.repeat(count) if targets.ndim == 0 else targets
    return Goal(labels, as_classes(targets, count, classes, "Targets"), slack)


def create_custom_goals(
    goal: AbstractGoal | Sequence[AbstractGoal], model: Ensemble, shape: tuple[int, ...]
) -> Goal:
    """Return the goals for custom criteria; a single `goal` applies to all members."""
    count, members = shape[0], model.members
    goals = tuple(goal if isinstance(goal, Sequence) else itertools.repeat(goal, len(members)))
    if len(goals) != len(members):
        raise InputError(
            f"`goal` has {len(goals)} entries, but `model` has {len(members)} members; pass a "
            "single goal, or one for each member."
        )
    for member_goal in goals:
        if not isinstance(member_goal, AbstractGoal):
            raise InputError(
                f"`goal` contains a value of type {type(member_goal).__name__}; expected an "
                "AbstractGoal such as jaxadv.goals.Toward(embeddings)."
            )
    goals = broadcast_per_image(goals, count, "goal")
    for member_goal, member in zip(goals, members, strict=True):
        member_goal.check(get_output_shape(member, shape))
    zeros: Any = np.zeros(count, np.float32)
    return Goal(
        zeros.astype(np.int32),
        None,
        zeros + np.float32(SUCCESS_TOLERANCE),
        custom_goals=goals,
        logit_offset=zeros,
    )


def broadcast_per_image(tree: PyTree, count: int, name: str) -> PyTree:
    """Broadcast each leaf to `count` rows; a scalar or a single row applies to all images."""

    def broadcast_leaf(leaf: Any) -> Any:
        array = as_array(leaf)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise InputError(
                f"Argument {name} contains an array of dtype {array.dtype}; the dtype must be "
                "numeric."
            )
        if array.shape[:1] not in ((), (1,), (count,)):
            raise InputError(
                f"`{name}` contains an array of shape {array.shape}; expected a row for each of "
                f"the {count} images, or a first axis of size 1 to broadcast."
            )
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        return (jnp if is_traced(array) else np).broadcast_to(array, (count, *array.shape[1:]))

    return jax.tree.map(broadcast_leaf, tree, is_leaf=_is_numeric_list)


def _is_numeric_list(node: Any) -> bool:
    return isinstance(node, list) and all(
        np.isscalar(each) or _is_numeric_list(each) for each in node
    )
