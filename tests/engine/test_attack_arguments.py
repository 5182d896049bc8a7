"""Validation of the images, labels, targets and model passed to `attack`."""

import jax
import numpy as np
import pytest
from problems import SHAPE, compute_affine_logits, make_linear_problem

import jaxadv as ja

PROBLEM = make_linear_problem()


def test_target_equal_to_label_raises_eagerly_and_fails_under_jit():
    def run_attack(labels):
        return ja.attack(ja.fgsm(), *PROBLEM[:2], labels, ja.Linf(0.1), target=labels).success

    with pytest.raises(ja.InputError, match="37 entries of target equal their true label"):
        run_attack(PROBLEM.labels)
    assert not jax.jit(run_attack)(PROBLEM.labels).any()


@pytest.mark.parametrize("label", [-1, 2])
def test_out_of_range_label_raises_eagerly_and_fails_under_jit(label):
    def run_attack(labels):
        return PROBLEM._replace(labels=labels).run_attack(ja.fgsm(), ja.Linf(0.1)).success

    with pytest.raises(ja.InputError, match=f"include {label}, .* from 0 to 1"):
        run_attack(np.full(37, label))
    assert not jax.jit(run_attack)(np.full(37, label)).any()


@pytest.mark.parametrize(
    ("transform_images", "message"),
    [
        (lambda x: (x - 0.5) * 25, r"span -2.* to 2.*normalize inside the model"),
        (lambda x: x * 255, "divided by 255"),
        (lambda x: x * np.nan, "contain NaN"),
        (lambda x: (x * 255).astype(int), "pass uint8, or floats"),
        (lambda x: x.transpose(0, 3, 1, 2), "channels last"),
        (lambda x: x[0], r"\(N, H, W, C\)"),
        (lambda x: x[:5], "one for each of 5 images"),
        (lambda x: x + 1e-3, "requires 8-bit images"),
    ],
)
def test_attack_rejects_invalid_images(transform_images, message):
    problem = PROBLEM._replace(images=transform_images(PROBLEM.images))
    with pytest.raises(ja.InputError, match=message):
        problem.run_attack(ja.pgd(), ja.Linf(0.1, grid=True))


def test_attack_rejects_uint8_images_with_bounds_beyond_the_unit_range():
    problem = PROBLEM._replace(images=np.zeros((37, *SHAPE), np.uint8))
    with pytest.raises(ja.InputError, match="pass float images"):
        problem.run_attack(ja.pgd(), ja.Linf(1.0, bounds=(0, 255)))


def test_attack_and_evaluate_reject_a_batch_dependent_model():
    model = PROBLEM.model.replace(fn=lambda p, x: compute_affine_logits(p, x - x.mean(axis=0)))
    message = "depend on its batch.*evaluation mode"
    with pytest.raises(ja.InputError, match=message):
        PROBLEM._replace(model=model).run_attack(ja.pgd(), ja.Linf(0.1))
    with pytest.raises(ja.InputError, match=message):
        ja.evaluate(model, PROBLEM.to_dataset(), ja.Linf(0.1), batch_size=1)
