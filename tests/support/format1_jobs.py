"""The calls that wrote `fixtures/format1/`, with the release of commit 46cbd56.

Each ran from inside that directory, once to completion and once killed in its `progress` callback.
Never regenerate these directories: they represent what users have on disk.

The stored settings hash the jaxpr of `compute_logits`, so do not change its operations.
"""

import numpy as np

import jaxadv as ja

CLASS_NAMES = ("ash", "beech", "cedar")
RADII = (0.03, 0.01)
RECIPE = ja.Recipe(epochs=2, batch_size=8, width=1, learning_rate=0.02, augmentation="none")


def compute_logits(params, images):
    return images.reshape(len(images), -1) @ params["weights"] + params["bias"]


def make_model(bias_offset=0):
    weights = np.random.RandomState(0).randn(48, 3).astype(np.float32)
    bias = np.float32([bias_offset, 0, 0]) - weights.sum(axis=0) / 2
    return ja.Model(compute_logits, {"weights": weights, "bias": bias}, CLASS_NAMES, (4, 4, 3))


def make_dataset():
    """Return a dataset of which `make_model()` misclassifies every tenth image."""
    images = np.random.RandomState(1).randint(64, 192, (100, 4, 4, 3)).astype(np.uint8)
    predictions = compute_logits(make_model().params, images / 255).argmax(axis=1)
    return ja.Dataset(images, (predictions + (np.arange(100) % 10 == 0)) % 3, CLASS_NAMES)


def run_evaluation(directory, **options):
    model, dataset, threats = make_model(), make_dataset(), [*map(ja.Linf, RADII)]
    return ja.evaluate(model, dataset, threats, batch_size=1, out=directory, **options)


def run_pgd_evaluation(directory, **options):
    return run_evaluation(directory, attack=ja.pgd(5), **options)


def run_photo_attack(directory, **options):
    models = {"affine": make_model(2)}
    return ja.attack_photos("photos", models, directory, target="beech", **options)


def run_training(directory, **options):
    return ja.train(make_dataset()[:16], directory, RECIPE, **options)
