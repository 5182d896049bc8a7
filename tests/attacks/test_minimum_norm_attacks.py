"""Minimum-norm attacks and robustness curves in all four norms, and `auto` in L1 and L0."""

import math

import jax
import numpy as np
import pytest
from problems import compute_perturbation_norms, make_linear_problem

import jaxadv as ja


def make_large_margin_problem(class_count=4):
    """Return a `class_count`-class problem where L1 and L0 attacks must change several values."""
    problem = make_linear_problem(classes=class_count)
    problem.model.params["bias"][0] += 8
    return problem._replace(labels=problem.model(problem.images).argmax(axis=1))


def compute_exact_distances(problem, threat):
    if threat in (ja.L1, ja.L0):
        return problem.compute_sparse_distances(threat)
    return problem.compute_distances(threat)


@pytest.mark.parametrize("threat", [ja.Linf, ja.L2, ja.L1, ja.L0])
def test_curve_matches_closed_form_within_one_percent(threat):
    problem = make_large_margin_problem(class_count=10)
    expected, labels = compute_exact_distances(problem, threat), problem.labels.copy()
    labels[:3], expected[:3] = (labels[:3] + 1) % 10, 0
    dataset = ja.Dataset(problem.images, labels)
    (run,) = ja.evaluate(problem.model, dataset, threat(math.inf), batch_size=16).runs
    assert (run.distance >= 0.9999 * expected).all()
    assert (run.distance <= 1.01 * expected).all()
    assert run.median_distance == pytest.approx(np.median(expected), rel=0.01)
    for radius, accuracy in zip(*run.curve.values(), strict=True):
        assert accuracy == np.mean(run.distance > radius)
    assert (run.eps, run.curve["accuracy"][0]) == (None, pytest.approx(34 / 37))


@pytest.mark.parametrize("class_count", [2, 10])
def test_sigma_zero_finds_minimum_l0_norm(class_count):
    problem = make_large_margin_problem(class_count)
    expected = compute_exact_distances(problem, ja.L0)
    assert np.median(expected) > 2
    actual = problem.run_attack(ja.sigma_zero(), ja.L0(math.inf), batch_size=16).distance
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize("threat", [ja.L1, ja.L0])
def test_auto_reaches_linear_optimum_in_sparse_norms(threat, grid):
    problem = make_large_margin_problem()
    distances, is_attackable = compute_exact_distances(problem, threat), np.arange(37) % 2 == 1
    if threat is ja.L0:
        radii = distances - ~is_attackable
    else:
        radii = distances * np.where(is_attackable, 1.01, 0.998)
    # Disable the self-test, which would exhaust its budget on robust points this close to the
    # decision boundary. test_auto_strength.py covers the self-test.
    options = {"attack": ja.auto().replace(self_test=()), "batch_size": 16}
    (run,) = ja.evaluate(
        problem.model, problem.to_dataset(), threat(radii, grid=grid), **options
    ).runs
    np.testing.assert_array_equal(run.success, is_attackable)
    assert not run.inconclusive
    assert (compute_perturbation_norms(threat, run.images, problem.images) <= radii).all()
    if grid:
        np.testing.assert_array_equal(run.images, np.uint8(run.images * 255) / np.float32(255))


@pytest.mark.parametrize("threat", [ja.Linf, ja.L2, ja.L1, ja.L0])
def test_fmn_succeeds_with_few_steps(threat):
    problem = make_large_margin_problem(class_count=2)
    max_distances = 1.06 * compute_exact_distances(problem, threat) + (threat is ja.L0)
    for step_count in (1, 2, 5, 12, 20):
        result = problem.run_attack(ja.fmn(step_count), threat(math.inf), batch_size=16)
        assert (result.distance <= max_distances).all()


@pytest.mark.parametrize("method", [ja.pgd(), ja.epgd(), ja.auto()])
def test_curve_rejects_attack_that_stops_at_first_success(method):
    problem = make_linear_problem()
    with pytest.raises(ja.InputError, match="an attack that finds the smallest perturbation"):
        ja.evaluate(problem.model, problem.to_dataset(), ja.L2(math.inf), attack=method)


@pytest.mark.parametrize("threat", [ja.Linf, ja.L2, ja.L1])
def test_quantized_distance_does_not_exceed_norm_in_integer_levels(threat):
    problem = make_large_margin_problem()
    result = problem.run_attack(ja.fmn(20), threat(math.inf, grid=True), batch_size=16)
    levels, clean_levels = np.round(result.images * 255), np.round(problem.images * 255)
    expected = compute_perturbation_norms(threat, levels, clean_levels) / 255
    assert (np.asarray(result.distance, float) <= expected).all()
    np.testing.assert_allclose(result.distance, expected, rtol=1e-6)


def test_targeted_curve_excludes_images_of_target_class():
    problem = make_linear_problem(classes=3)
    (run,) = ja.evaluate(problem.model, problem.to_dataset(), ja.L2(math.inf), target=1).runs
    is_attacked = problem.labels != 1
    assert run.attacked_count == is_attacked.sum() < 37
    assert run.median_distance == np.median(run.distance[is_attacked])
    assert (run.curve["accuracy"][0], run.curve["accuracy"][-1]) == (1, 0)


def test_curve_rejects_random_model():
    problem = make_linear_problem()

    def compute_noisy_logits(images, key):
        return problem.model(images + 1e-3 * jax.random.normal(key, images.shape))

    with pytest.raises(ja.InputError, match="pass several radii"):
        ja.evaluate(compute_noisy_logits, problem.to_dataset(), ja.L2(math.inf))
