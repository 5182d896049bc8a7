"""The logits and accuracies of the bundled CIFAR-10 checkpoints."""

import jax
import numpy as np
import pytest

import jaxadv as ja

# The batch size; it divides the size of the test set, so each model compiles once.
BATCH_SIZE = 100

# Override optimization level 0 from conftest.py: for 10,000 images, run time exceeds compile time.
# The model is an argument, so that XLA does not constant-fold its weights.
compute_optimized_logits = jax.jit(
    ja.accelerate(ja.Model.__call__), compiler_options={"xla_backend_optimization_level": 2}
)


def test_bundled_model_logits_match_with_and_without_rewrites(bundled):
    dataset = ja.load_dataset("cifar10-sample")
    actual = ja.predict(bundled, dataset.images)
    expected = jax.jit(ja.Model.__call__)(bundled, dataset.images / np.float32(255))
    np.testing.assert_allclose(actual, expected, atol=5e-5)
    assert np.mean(actual.argmax(axis=1) == dataset.labels) >= 0.85


@pytest.mark.parametrize(
    ("name", "min_accuracy"), [("resnet18", 0.87), ("resnet18-robust", 0.68), ("robust", 0.7)]
)
def test_bundled_model_reaches_min_accuracy_on_cifar10_test_set(real_cifar10, name, min_accuracy):
    model, images = ja.load_model(f"cifar10-{name}"), real_cifar10.images
    logits = np.concatenate(
        [
            compute_optimized_logits(model, images[start : start + BATCH_SIZE] / np.float32(255))
            for start in range(0, len(images), BATCH_SIZE)
        ]
    )
    assert np.mean(logits.argmax(axis=1) == real_cifar10.labels) >= min_accuracy
