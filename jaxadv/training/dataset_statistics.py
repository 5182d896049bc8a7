"""Prepare a dataset for training: validate it, compute its statistics, and split it."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxadv.core.validation import as_classes, as_floats, validate_images
from jaxadv.data.dataset import Dataset, LazyImageArray, scan_images, select_spaced_indices
from jaxadv.errors import InputError
from jaxadv.fingerprint import hash_arrays
from jaxadv.training.recipe import Recipe

MAX_CLASS_COUNT = 100_000
# The default validation split of adversarial training is 1 / `VALIDATION_DIVISOR` of the images, up
# to `MAX_VALIDATION_COUNT` images.
VALIDATION_DIVISOR, MAX_VALIDATION_COUNT = 20, 1000

RowIndices = Int[np.ndarray, " rows"]


class DatasetStatistics(NamedTuple):
    """A validated dataset, with its class count, per-channel statistics and hash."""

    dataset: Dataset
    class_count: int
    mean: list[float]
    std: list[float]
    digest: str


def compute_dataset_statistics(dataset: Dataset, recipe: Recipe) -> DatasetStatistics:
    """Validate `dataset` for training with `recipe`, and compute its statistics in one pass."""
    images = (
        dataset.images
        if isinstance(dataset.images, LazyImageArray)
        else validate_images(dataset.images)
    )
    if images.shape[3] not in (1, 3):
        raise InputError(
            f"Training requires 1 or 3 channels, but `dataset.images` has shape {images.shape}; "
            "convert the images to grayscale or RGB."
        )
    if len(images) - (recipe.validation or 0) < recipe.batch_size:
        detail = f" minus validation={recipe.validation}" if recipe.validation else ""
        raise InputError(
            f"The training set has {len(images)} images{detail}, fewer than "
            f"batch_size={recipe.batch_size}; decrease `batch_size`."
        )
    class_names, channel_count = dataset.class_names, images.shape[3]
    labels = np.asarray(
        as_classes(
            dataset.labels, len(images), len(class_names) if class_names else MAX_CLASS_COUNT
        )
    )
    class_count = len(class_names) if class_names else int(labels.max()) + 1
    if class_count < 2:
        raise InputError(
            f"All {len(images):,} images in `dataset` have the same label, {labels[0]}; training "
            "requires at least 2 classes."
        )

    moments = np.zeros((2, channel_count))

    def accumulate_moments(block: np.ndarray) -> None:
        pixels = as_floats(validate_images(block, (0, 1))).reshape(-1, channel_count).T.copy()
        moments[:] += pixels.sum(axis=1), (pixels**2).sum(axis=1)

    images, digest = scan_images(images, accumulate_moments)
    mean, mean_square = moments / np.prod(images.shape[:3])
    std = np.sqrt(np.maximum(mean_square - mean**2, 1 / 255**2))
    return DatasetStatistics(
        dataclasses.replace(dataset, images=images, labels=labels),
        class_count,
        mean.round(4).tolist(),
        std.round(4).tolist(),
        hash_arrays([np.frombuffer(bytes.fromhex(digest), np.uint8), labels]),
    )


def get_validation_count(recipe: Recipe, image_count: int) -> int:
    """Return the size of the validation split of `recipe` for `image_count` images."""
    if recipe.validation is not None or recipe.adversary == "none":
        return int(recipe.validation or 0)
    return min(
        image_count // VALIDATION_DIVISOR, MAX_VALIDATION_COUNT, image_count - recipe.batch_size
    )


def split_train_validation(
    labels: Int[np.ndarray, " n"], validation_count: int
) -> tuple[RowIndices, RowIndices]:
    """Return the training indices and `validation_count` validation indices, stratified by class.

    The split is independent of `Recipe.seed`, so runs on one dataset share a validation set.
    """
    # Unlike `default_rng`, `RandomState` is stable across NumPy versions.
    permutation = np.random.RandomState(0).permutation(len(labels))
    sorted_indices = permutation[np.argsort(labels[permutation], kind="stable")]
    validation_indices = np.sort(
        sorted_indices[select_spaced_indices(len(labels), validation_count)]
    )
    return np.setdiff1d(np.arange(len(labels)), validation_indices), validation_indices
