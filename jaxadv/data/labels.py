"""Map a dataset's labels to a model's class indices."""

import numpy as np
from jaxtyping import Int

from jaxadv.core.validation import as_classes
from jaxadv.data.classes import find_class_by_name, is_class_name
from jaxadv.data.dataset import Dataset
from jaxadv.errors import InputError


def map_labels_to_classes(
    dataset: Dataset, model_names: tuple[str, ...] | None, class_count: int
) -> tuple[Int[np.ndarray, " n"], tuple[str, ...] | None]:
    """Return the labels of `dataset` as the model's class indices, and the class names.

    The returned class names are `model_names`. If `model_names` is None, they may be
    `dataset.class_names`, provided that it has `class_count` entries.
    """
    dataset_names = dataset.class_names
    labels = as_classes(dataset.labels, len(dataset), len(dataset_names) if dataset_names else None)
    numeric_names = [str(label) for label in np.unique(labels)]
    # The model's class names may be numbers, as with torchvision's directory order 0, 1, 10, 2.
    if not dataset_names and set(numeric_names) <= set(model_names or ()):
        dataset_names, labels = tuple(numeric_names), np.unique(labels, return_inverse=True)[1]
    if not dataset_names:
        if labels.min() > 0 and labels.max() == class_count:
            raise InputError(
                f"The labels range from {labels.min()} to {class_count}, but the model's class "
                f"indices range from 0 to {class_count - 1}. If labels start at 1, pass "
                "--first-label 1."
            )
        return as_classes(dataset.labels, len(dataset), class_count), model_names
    if dataset_names == model_names:
        return labels, model_names

    used_labels = np.unique(labels)
    unknown_names = [
        dataset_names[label]
        for label in used_labels
        if not is_class_name(dataset_names[label], model_names, class_count)
    ]
    if not unknown_names:
        mapping = np.zeros(len(dataset_names), np.int32)
        mapping[used_labels] = [
            find_class_by_name(dataset_names[label], model_names, class_count)
            for label in used_labels
        ]
        return mapping[labels], model_names
    if model_names is None and len(dataset_names) == class_count:
        return labels, dataset_names  # assume sorted order, as in torchvision and Keras
    description = f"such as {model_names[0]!r}" if model_names else "without names"
    raise InputError(
        f"The model has {class_count} classes {description}, and none matches "
        f"{unknown_names[0]!r}, one of the {len(dataset_names)} classes in {dataset.name}. List "
        "the model's classes in order, with the dataset's names, using --classes a,b,c or "
        "--classes FILE; or pass --classes imagenet."
    )
