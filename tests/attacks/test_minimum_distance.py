"""The distances that DDN, Carlini-Wagner, the sparse attack and EPGD return."""

import math

import numpy as np
import pytest
from channel_models import GRAY_IMAGES, GRAY_LABELS, create_channel_model
from problems import SHAPE, make_linear_problem

import jaxadv as ja

UNBOUNDED_THREAT = ja.L2(math.inf)


@pytest.mark.parametrize("method", [ja.ddn(300), ja.carlini_wagner(2000, learning_rate=0.002)])
def test_attack_approaches_the_minimum_l2_distance_of_a_linear_model(method):
    problem = make_linear_problem()
    result = problem.run_attack(method, UNBOUNDED_THREAT)
    ratios = result.distance / problem.compute_distances(ja.L2)
    assert ratios.min() >= 0.999
    assert np.median(ratios) < 1.02


def test_sparse_attack_approaches_the_minimum_sum_of_pixel_norms():
    problem = make_linear_problem()
    boundary_normal = np.diff(problem.model.params["weights"]).reshape(SHAPE)
    # The optimal perturbation changes only the pixel with the largest gradient norm.
    optimal_sums = (
        problem.compute_distances(ja.L2)
        * np.linalg.norm(boundary_normal)
        / np.linalg.norm(boundary_normal, axis=-1).max()
    )
    result = problem.run_attack(ja.sparse(), ja.L2(1e3, bounds=(-math.inf, math.inf)))
    ratios = np.linalg.norm(result.images - problem.images, axis=-1).sum(axis=(1, 2)) / optimal_sums
    assert result.success.all()
    assert ratios.min() >= 0.999
    assert np.median(ratios) < 1.25


@pytest.mark.parametrize("method", [ja.ddn(9), ja.carlini_wagner(20), ja.sparse(9), ja.epgd(9)])
def test_failed_attack_returns_infinite_distance_and_clean_images(method):
    constant_model = create_channel_model(0, 0.0)
    result = ja.attack(method, constant_model, GRAY_IMAGES, GRAY_LABELS, UNBOUNDED_THREAT)
    assert not result.success.any()
    assert np.isinf(result.distance).all()
    np.testing.assert_array_equal(result.images, GRAY_IMAGES)
