"""Black-box access: which outputs an attack observes, and its query budget."""

from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import Int

from jaxadv.core.attack import ModelAccess
from jaxadv.core.cascade import AttackMethod, as_cascade, list_attacks
from jaxadv.core.model import Ensemble, Model, ModelTraits
from jaxadv.core.validation import as_array, is_traced
from jaxadv.engine.verification import VERIFICATION_SAMPLE_COUNT
from jaxadv.errors import InputError
from jaxadv.models.adapters import get_plain_function
from jaxadv.models.black_box_adapter import BlackBox
from jaxadv.runtime.model_inspection import get_traits

# The logit count of a black box whose class count is unknown; detecting it would consume a query.
CLASS_CAPACITY = 1024


def validate_access(
    method: AttackMethod, norm: str, access: ModelAccess, queries: int | None
) -> None:
    """Raise an `InputError` if `method` needs more than `access` provides."""
    if access not in get_args(ModelAccess):
        raise InputError(f"access={access!r} is invalid; choose from {get_args(ModelAccess)}.")
    if access == "gradients":
        if queries is not None:
            raise InputError(
                f"queries={queries} needs access='scores' or access='labels', but got "
                "access='gradients'; change `access`, or omit `queries`."
            )
        return
    cascade = as_cascade(method)
    for attack in list_attacks(cascade, norm):
        if attack.uses_gradient or (attack.uses_scores and access == "labels"):
            required = "gradients" if attack.uses_gradient else "scores"
            raise InputError(
                f"The attack {cascade.name or attack.name} needs more than access={access!r} "
                f"provides: it requires {required}. Use the default attack, `black_box()`."
            )
    if cascade.self_test:
        raise InputError(
            f"`Cascade.self_test` is not supported with access={access!r}, because it would exceed "
            "the query budget; set self_test=()."
        )


def create_query_budgets(
    queries: int | None, image_count: int, traits: ModelTraits
) -> Int[np.ndarray, " n"] | None:
    """Return an array of `image_count` budgets equal to `queries`, or None if `queries` is None."""
    if queries is None:
        return None
    min_queries = 4 * VERIFICATION_SAMPLE_COUNT if traits.is_random else 3
    if not (min_queries <= queries < 2**31 and queries % 1 == 0):
        raise InputError(
            f"queries={queries} is invalid; it must be an integer of at least {min_queries} and "
            "below 2**31. The budget includes the clean and verification queries."
        )
    return np.full(image_count, queries, np.int32)


def wrap_black_boxes(
    model: Ensemble, shape: tuple[int, ...], access: ModelAccess, labels: Any, classes: int | None
) -> Ensemble:
    """Return `model` with each member that runs on the host wrapped in a query-counting `BlackBox`.

    The wrapper's logit count is the class count of any member. If that is unknown, it is a multiple
    of `CLASS_CAPACITY` that exceeds all `labels`.
    """

    def runs_on_host(member: Model) -> bool:
        if member.metered or get_plain_function(member):
            return True
        on_host = get_traits(Ensemble([member]), shape).has_host_callback
        inner = jax.tree.leaves(member.params, is_leaf=lambda part: isinstance(part, Model))
        if on_host and any(isinstance(part, Model) and get_plain_function(part) for part in inner):
            raise InputError(
                "`model` contains a nested NumPy function, whose queries cannot be counted with "
                f"access={access!r}; pass `model` as a single function from images to outputs."
            )
        return on_host

    def wrap_member(member: Model) -> Model:
        if member.aux is not None:
            raise InputError(
                f"`aux` is not supported for a black-box function (access={access!r}); omit `aux`."
            )
        width = (
            len(member.class_names or ())
            or classes
            or CLASS_CAPACITY * (max_label // CLASS_CAPACITY + 1)
        )
        black_box = BlackBox(
            get_plain_function(member) or jax.jit(member.__call__), access, width, max_label
        )
        # Set `rewrites=False`, because validating the rewrites of an ensemble would consume
        # queries.
        return member.replace(fn=black_box, params=None, random=False, rewrites=False, metered=True)

    label_arrays = [as_array(each) for each in labels if each is not None and not is_traced(each)]
    max_label = max(
        (int(a.max(initial=0)) for a in label_arrays if a.dtype.kind in "iu"), default=0
    )
    host_flags = list(map(runs_on_host, model.members))
    if traced_members := [m for m, flag in zip(model.members, host_flags, strict=True) if not flag]:
        classes = get_traits(Ensemble(traced_members), shape).class_count
    pairs = zip(model.members, host_flags, strict=True)
    return model.replace(
        members=tuple(wrap_member(m) if f and not m.metered else m for m, f in pairs)
    )
