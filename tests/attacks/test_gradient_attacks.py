"""FGSM, PGD, momentum PGD and APGD, compared with closed forms and reference implementations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from problems import SHAPE, compute_perturbation_norms, make_linear_problem

import jaxadv as ja


@pytest.mark.parametrize("is_targeted", [False, True])
def test_attack_reaches_linear_optimum(method, threat, is_targeted):
    problem = make_linear_problem()
    distances = problem.compute_distances(threat)
    options = {"target": 1 - problem.labels} if is_targeted else {}
    feasible = problem.run_attack(method, threat(distances * 1.002 + 1e-5), **options)
    infeasible = problem.run_attack(method, threat(distances * 0.998), **options)
    assert feasible.success.all()
    assert not infeasible.success.any()
    np.testing.assert_array_equal(infeasible.images, problem.images)
    assert np.isinf(infeasible.distance).all()
    expected_norms = compute_perturbation_norms(threat, feasible.images, problem.images)
    np.testing.assert_allclose(feasible.distance, expected_norms, 1e-5)


def test_attack_reaches_linear_optimum_with_per_pixel_radius(method, threat):
    problem = make_linear_problem()
    weights = np.random.default_rng(1).choice([0, 0.25, 1], (*SHAPE[:2], 1))
    radii = problem.compute_distances(threat, weights)[:, None, None, None] * weights
    assert problem.run_attack(method, threat(radii * 1.01)).success.all()
    assert not problem.run_attack(method, threat(radii * 0.998)).success.any()


def test_l2_pgd_reaches_optimum_with_active_box_constraints():
    problem = make_linear_problem(8)
    images = np.random.default_rng(2).choice(np.float32([0, 0.02, 0.98, 1]), problem.images.shape)
    weights = problem.model.params["weights"]
    direction = (weights[:, 1] - weights[:, 0]).reshape(SHAPE)
    # The optimum is clip(images + t * direction). Bisect for the t whose norm equals the radius.
    low, high = np.zeros(8), np.ones(8)
    for _ in range(40):
        midpoint = (low + high) / 2
        expected = np.clip(images + midpoint[:, None, None, None] * direction, 0, 1)
        is_feasible = compute_perturbation_norms(ja.L2, expected, images) < 0.5
        low, high = np.where(is_feasible, midpoint, low), np.where(is_feasible, high, midpoint)
    actual = ja.perturb(ja.pgd(60), problem.model, images, np.zeros(8, int), ja.L2(0.5))
    actual_gain, expected_gain = (
        np.sum((x - images) * direction, axis=(1, 2, 3)) for x in (actual, expected)
    )
    np.testing.assert_allclose(actual_gain, expected_gain, rtol=2e-3)


def test_log_odds_step_matches_cross_entropy_step():
    problem = make_linear_problem(classes=5)
    for options in ({}, {"target": (problem.labels + 1) % 5}):
        actual, expected = (
            ja.perturb(ja.fgsm(loss=loss), *problem, ja.L2(0.1), **options)
            for loss in (ja.losses.log_odds, ja.losses.cross_entropy)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_momentum_pgd_matches_published_update_rule():
    def compute_sinusoidal_logits(params, images):
        return jnp.sin(40 * images).reshape(len(images), -1) @ params["weights"]

    problem = make_linear_problem(4, classes=3)
    model = problem.model.replace(fn=compute_sinusoidal_logits)

    def compute_loss(images):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), problem.labels).sum()

    expected, velocity = problem.images, 0
    for _ in range(5):
        gradient = jax.grad(compute_loss)(expected)
        velocity = 0.9 * velocity + gradient / jnp.abs(gradient).sum(axis=(1, 2, 3), keepdims=True)
        expected = expected + 0.1 / 5 * jnp.sign(velocity)
    method = ja.momentum_pgd(
        5, decay=0.9, random_start=False, relative_step=1 / 5, loss=ja.losses.log_odds
    )
    actual = ja.perturb(method, model, problem.images, problem.labels, ja.Linf(0.1))
    assert np.mean(np.abs(actual - expected) < 1e-5) > 0.99


def test_apgd_halves_step_size_at_reference_checkpoints():
    method, image = ja.apgd(), jnp.full(SHAPE, 0.5)
    region = ja.Linf(0.1).checked((1, *SHAPE)).around(image, 0)
    goal, logits, key = ja.Goal(0), jnp.array([1.0, 0.0]), jax.random.key(0)
    point, state = method.init(region, ja.Brief(goal, logits, 0), key)

    def update_with_constant_loss(state, step_index):
        observation = ja.Observation(
            point, point, logits, None, None, False, 1.0, 0.0, image, step_index, goal, None
        )
        state = method.update(state, observation, region, key)[1]
        return state, state.step_size

    step_sizes = np.asarray(lax.scan(update_with_constant_loss, state, jnp.arange(100))[1])
    assert (np.flatnonzero(np.diff(step_sizes)) + 1).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
