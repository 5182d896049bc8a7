"""Gradient-masking defenses in PyTorch modules whose exact robustness is computable."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="requires the torch extra")

import torch.nn.functional as F
from torch_problems import IMAGES, LABELS, PROBLEM, LinearModule

import jaxadv as ja
from jaxadv.compiler.bpda import run_with_bpda
from jaxadv.runtime.model_inspection import get_traits

THRESHOLD_COUNT, EPSILON = 16, 1.3 / 255
THRESHOLDS = (torch.arange(1, THRESHOLD_COUNT + 1) - 0.5) / THRESHOLD_COUNT


def encode_thermometer_with_where(x):
    return sum(
        torch.where(~(x < threshold) & (x < 2), 1 / THRESHOLD_COUNT, 0.0)
        for threshold in THRESHOLDS.tolist()
    )


def encode_thermometer_with_one_hot(x):
    level_indices = (x * THRESHOLD_COUNT + 0.5).long()
    return 1 - F.one_hot(level_indices, THRESHOLD_COUNT + 1).cumsum(-1)[..., :-1].float().mean(-1)


# All defenses except the first two quantize the input to 17 gray levels.
DEFENSES = {
    "distillation": lambda body, x: (1000 * body(x)).softmax(1),
    "detached input": lambda body, x: body(x.detach()),
    "uint8": lambda body, x: body((x * THRESHOLD_COUNT + 0.5).to(torch.uint8) / THRESHOLD_COUNT),
    "thermometer": lambda body, x: body((x[..., None] > THRESHOLDS).float().mean(-1)),
    "thermometer with where": lambda body, x: body(encode_thermometer_with_where(x)),
    "thermometer with one_hot": lambda body, x: body(encode_thermometer_with_one_hot(x)),
}


def compute_expected_success(module, labels):
    """Return whether each image has an adversarial example within `EPSILON` for `module`."""
    weights = module.body[2].weight.detach()
    # Logit differences are monotonic in each pixel, so the worst case for each class is a vertex of
    # the Linf ball.
    vertices = (
        IMAGES + EPSILON * (class_weights - weights[labels]).sign().view(IMAGES.shape)
        for class_weights in weights
    )
    return torch.stack([module(x.clamp(0, 1)).argmax(1) != labels for x in vertices]).any(0)


@pytest.mark.parametrize("name", ["distillation", "thermometer"])
def test_auto_finds_exact_robust_accuracy_under_gradient_masking(name):
    module = LinearModule(DEFENSES[name]).eval()
    labels = module(IMAGES).argmax(1)
    expected_success = compute_expected_success(module, labels)
    assert 5 < expected_success.sum() < len(LABELS) - 5
    (run,) = ja.evaluate(module, ja.Dataset(IMAGES, labels), ja.Linf(EPSILON)).runs
    assert run.inconclusive is None
    np.testing.assert_array_equal(run.success, expected_success)


@pytest.mark.parametrize("name", DEFENSES)
def test_bpda_gradient_sign_matches_undefended_module(name):
    model, images = ja.as_model(LinearModule(DEFENSES[name])), PROBLEM.images[:2]

    def sum_first_logits(images):
        return run_with_bpda(model, images, jax.random.key(0), "rounding")[1][:, 0].sum()

    expected_signs = np.sign(PROBLEM.model.params["weights"][:, 0])
    gradient = jax.jit(jax.grad(sum_first_logits))(images)
    np.testing.assert_array_equal(np.sign(gradient).reshape(2, -1), [expected_signs] * 2)


@pytest.mark.parametrize("logit_scale", [15, 70, 100])
def test_nearly_saturated_softmax_is_detected_as_output_transform(logit_scale):
    model = ja.as_model(LinearModule(lambda body, x: (logit_scale * body(x)).softmax(1)))
    assert get_traits(ja.Ensemble([model]), PROBLEM.images.shape).has_output_transform


def test_comparison_used_as_mask_is_not_detected_as_rounding():
    module = LinearModule(lambda body, x: body(x * (x > 0.5).float() + x.where(x < 0.4, 0)))
    assert not get_traits(ja.Ensemble([ja.as_model(module)]), PROBLEM.images.shape).has_rounding
