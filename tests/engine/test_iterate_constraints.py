"""How the engine quantizes an attack's iterates, and initializes and masks a cascade's stages."""

import math

import numpy as np
import pytest
from channel_models import GRAY_LABELS, create_channel_model
from problems import SHAPE, compute_perturbation_norms, make_linear_problem

import jaxadv as ja


class ConstantStepAttack(ja.Attack):
    offset: np.ndarray

    def update(self, state, observation, region, key):
        return observation.point + self.offset, state


@pytest.mark.parametrize(
    ("rounding", "expected_levels"),
    [("floor", (-2, 0, 1)), ("nearest", (-2, 1, 2)), ("toward", (-1, 0, 1))],
)
def test_rounding_mode_determines_the_quantized_perturbation(rounding, expected_levels):
    model, images = create_channel_model(0), np.full((2, *SHAPE), 100, np.uint8)
    method = ConstantStepAttack(1, np.float32([-1.7, 0.6, 1.7]) / 255, rounding=rounding)
    unbounded = ja.perturb(method, model, images, GRAY_LABELS, ja.L2(math.inf, grid=True))
    np.testing.assert_array_equal(unbounded * 255, images + np.array(expected_levels))
    bounded = ja.perturb(method, model, images, GRAY_LABELS, ja.L2(0.06, grid=True))
    assert (compute_perturbation_norms(ja.L2, bounded, images / np.float32(255)) <= 0.06).all()


def test_cascade_starts_each_stage_from_the_warm_up_output():
    images = np.stack([np.full(SHAPE, level, np.float32) for level in (0.57, 0.5, 0.2)])
    red, green = np.eye(3, dtype=np.float32)[:2]
    masked_stage = ja.Stage(ConstantStepAttack(1, 0.2 * (red + green)), red[None, None])
    cascade = ja.Cascade(
        [ConstantStepAttack(1, 0.05 * red), masked_stage],
        warm_up=ConstantStepAttack(1, 0.05 * green),
        proxy=create_channel_model(1),
    )
    result = ja.attack(cascade, create_channel_model(0), images, [0, 0, 0], ja.Linf(0.3))
    np.testing.assert_array_equal(result.success, [True, True, False])
    perturbations = (result.images - images)[:, 0, 0]
    np.testing.assert_allclose(perturbations, [[0.05, 0.05, 0], [0.2, 0, 0], [0, 0, 0]], atol=1e-6)
    np.testing.assert_array_equal(result.backward_passes, [4, 6, 6])


def test_per_image_stage_masks_remain_aligned_in_an_epsilon_sweep():
    problem = make_linear_problem()
    masks = np.random.default_rng(0).random(problem.images.shape) < 0.5
    cascade, threats = ja.Cascade([ja.Stage(ja.fgsm(), masks)]), [ja.Linf(0.01), ja.Linf(0.1)]
    report = ja.evaluate(problem.model, problem.to_dataset(), threats, attack=cascade)
    first_run, last_run = report.runs
    assert 0 < first_run.success_rate < last_run.success_rate
    np.testing.assert_array_equal(last_run.images[~masks], problem.images[~masks])
