"""`Task`: the validated inputs of one attack on one batch of images."""

from typing import Any, TypeVar

import jax
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from jaxadv.core.attack import ModelAccess
from jaxadv.core.cascade import Stage
from jaxadv.core.goal import Goal
from jaxadv.core.model import Ensemble, ModelTraits
from jaxadv.core.threat import Threat
from jaxadv.engine.forward import Active, BatchLogits, Images, Seed
from jaxadv.runtime.dual_mode import take_rows
from jaxadv.runtime.model_inspection import get_traits

# The `Task` fields with one row per image, and the `Threat` fields that may be per-image.
PER_IMAGE_FIELDS, THREAT_ARRAYS = (
    ("images", "goals", "clean", "starts", "queries"),
    ("radius", "mask"),
)

Margins = tuple[Float[Array | np.ndarray, " n"], Float[Array | np.ndarray, " n"]]
Mask = TypeVar("Mask", bound=Active | None)


class Task(struct.PyTreeNode):
    """The validated inputs of an attack.

    Attributes:
        attack: An `Attack`; a `Cascade` only until `run_cascade` splits it into stages.
        images: The clean images; in an evaluation, any row-indexable source of uint8 or floats.
        goals: The goal of each image.
        clean: The logits of the clean images; None until they are computed.
        starts: The initial iterates of the first attempts, from `start` or from a warm-up.
        margins: The clean margin and the minimum margin from searches before this task.
        queries: The maximum number of forward passes per image; within a search, of steps.
        access: The model outputs that the attack observes.
    """

    attack: Any
    model: Ensemble
    images: Images
    goals: Goal
    threat: Threat
    seed: Seed
    clean: BatchLogits | None = None
    starts: Images | None = None
    margins: Margins | None = None
    queries: Int[Array, " n"] | None = None
    access: ModelAccess = struct.field(pytree_node=False, default="gradients")

    @property
    def traits(self) -> ModelTraits:
        return get_traits(self.model, self.images.shape, self.goals)

    def take_rows(self, rows: Int[np.ndarray, " rows"]) -> "Task":
        """Return the task restricted to `rows`."""

        def take_mask_rows(node: Any) -> Any:
            if not isinstance(node, Stage) or node.mask is None:
                return node
            return node.replace(
                mask=self.threat.within(node.mask, self.images.shape).take(rows).mask
            )

        by_row = {name: getattr(self, name) for name in (*PER_IMAGE_FIELDS[1:], "margins")}
        return self.replace(
            attack=jax.tree.map(
                take_mask_rows, self.attack, is_leaf=lambda node: isinstance(node, Stage)
            ),
            images=take_rows(self.images, rows)
            if isinstance(self.images, Array)
            else self.images[rows],
            **jax.tree.map(lambda values: values[rows], by_row),
            threat=self.threat.take(rows),
        )

    def split_fields(self, active: Mask) -> tuple["Task", tuple["Task", Mask]]:
        """Return a task of the shared fields, and a task of the per-image fields with `active`."""
        arrays = {name: getattr(self.threat, name) for name in THREAT_ARRAYS}
        shared = {name: array if len(array) == 1 else None for name, array in arrays.items()}
        by_row = {name: None if len(array) == 1 else array for name, array in arrays.items()}
        shared_fields = dict.fromkeys(("attack", "model", "seed"))
        return (
            self.replace(**dict.fromkeys(PER_IMAGE_FIELDS), threat=self.threat.replace(**shared)),
            (self.replace(**shared_fields, threat=self.threat.replace(**by_row)), active),
        )

    def join_fields(self, rows: "Task") -> "Task":
        """Invert `split_fields`: merge the per-image fields of `rows` into this task."""

        def fill_missing_fields(first: Any, second: Any, names: tuple[str, ...]) -> Any:
            missing_fields = {
                name: getattr(second, name) for name in names if getattr(first, name) is None
            }
            return first.replace(**missing_fields)

        task = fill_missing_fields(self, rows, PER_IMAGE_FIELDS)
        return task.replace(threat=fill_missing_fields(self.threat, rows.threat, THREAT_ARRAYS))
