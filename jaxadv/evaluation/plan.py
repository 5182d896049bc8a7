"""Validate an evaluation's arguments, order its threats, and describe its settings."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxadv.attacks.suites import autoattack
from jaxadv.core.cascade import AttackMethod, is_minimum_norm
from jaxadv.core.threat import Threat
from jaxadv.engine.arguments import TaskOptions, validate_method
from jaxadv.engine.task import Task
from jaxadv.errors import InputError
from jaxadv.evaluation.queries import identify_model
from jaxadv.fingerprint import hash_arrays
from jaxadv.storage.settings import describe_settings


def as_threats(value: Threat | Sequence[Threat]) -> list[Threat]:
    """Return `value`, one threat or a sequence of threats, as a non-empty list."""
    threats = list(value) if isinstance(value, Sequence) else [value]
    if not threats or not all(isinstance(threat, Threat) for threat in threats):
        raise InputError(
            f"`threat` is {value!r:.80}; pass a Threat such as jaxadv.Linf(8 / 255), or a "
            "non-empty list of threats."
        )
    return threats


def validate_options(
    method: AttackMethod, threats: list[Threat], audit: int, extras: TaskOptions
) -> None:
    """Raise an `InputError` if `audit` or an infinite radius conflicts with other arguments."""
    validate_method(method, threats[0].norm.name)
    if any(map(is_curve, threats)) and len(threats) > 1:
        raise InputError(
            f"`threat` contains {len(threats)} threats, but a threat with radius=inf already "
            "covers every radius; pass that threat alone."
        )
    if is_curve(threats[0]) and audit:
        raise InputError(
            f"audit={audit} is not supported if `threat` has radius=inf; omit `audit`."
        )
    if is_curve(threats[0]) and not is_minimum_norm(method):
        raise InputError(
            "`threat` has radius=inf, which requires an attack that finds the smallest "
            "perturbation (keep='smallest'); omit `attack` (--attack) to use minimum_norm()."
        )
    if audit < 0:
        raise InputError(f"audit={audit} is negative; pass an image count of at least 0.")
    if audit and (extras.goal is not None or extras.access != "gradients"):
        argument = f"access={extras.access!r}" if extras.goal is None else "a custom goal"
        raise InputError(
            f"audit={audit} runs AutoAttack, which does not support {argument}; omit `audit`."
        )
    if audit:
        validate_method(autoattack(), threats[0].norm.name)


def describe_run_settings(
    task: Task, data_digest: str, threats: list[Threat], audit: int, seed: int
) -> dict[str, Any]:
    """Return all settings that determine the results of `task` under `threats`, as JSON values."""
    # These settings are stored only if not None, because runs of earlier releases lack them.
    optional_settings = {
        "shift": getattr(task.threat, "shift", None),
        "goal": task.goals.custom_goals,
        "aux": None if task.goals.aux is None else hash_arrays(task.goals.aux),
        "start": None if task.starts is None else hash_arrays(task.starts),
        "access": None if task.access == "gradients" else task.access,
        "queries": task.queries,
    }
    return describe_settings(
        {
            **{name: value for name, value in optional_settings.items() if value is not None},
            "model": identify_model(task.model, task.images.shape[1:]),
            "data": data_digest,
            "labels": hash_arrays(task.goals.label),
            "images": len(task.images),
            "shape": task.images.shape[1:],
            "attack": task.attack,
            "norm": task.threat.norm.name,
            "eps": [np.asarray(threat.radius) for threat in threats],
            "mask": task.threat.mask,
            "bounds": task.threat.bounds,
            "grid": task.threat.grid,
            "target": task.goals.target,
            "audit": audit,
            "seed": seed,
        }
    )


def is_curve(threat: Threat) -> bool:
    """Return whether `threat` has an infinite radius, which requests minimum-norm perturbations."""
    radius = np.asarray(threat.radius)
    return radius.dtype.kind == "f" and bool(np.isinf(radius).any())


def argsort_threats(threats: list[Threat], shape: tuple[int, ...]) -> list[int]:
    """Return the indices of `threats` by ascending radius. Raise unless they are nested."""
    validated = [threat.checked(shape) for threat in threats]
    order = sorted(
        range(len(threats)), key=lambda i: (validated[i].radius.max(), validated[i].radius.mean())
    )
    for inner, outer in itertools.pairwise(order):
        if mismatch := _describe_threat_mismatch(validated[inner], validated[outer]):
            raise InputError(
                f"threat[{inner}] and threat[{outer}] have {mismatch}. Threats must be nested and "
                "differ only in radius; call evaluate once for each threat."
            )
    return order


def _describe_threat_mismatch(inner: Threat, outer: Threat) -> str | None:
    """Return why `inner` is not nested in `outer`, or None if it is."""
    if inner.norm != outer.norm:
        return f"different norms ({inner.norm.name} and {outer.norm.name})"
    for name in ("bounds", "grid", "shift"):
        inner_value, outer_value = getattr(inner, name, 0), getattr(outer, name, 0)
        if inner_value != outer_value:
            return f"{name}={inner_value} and {name}={outer_value}"
    if np.any(inner.mask != outer.mask):
        return "different masks"
    if excess_count := np.count_nonzero(inner.radius > outer.radius):
        return f"radii that are not nested (the first is larger in {excess_count} elements)"
    return None
