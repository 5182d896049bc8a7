"""`attack` and `perturb` under JAX transformations, and with custom `Attack` subclasses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from problems import SHAPE, compute_perturbation_norms, make_linear_problem

import jaxadv as ja


def test_attack_under_jit_and_vmap_matches_eager_result(threat):
    problem = make_linear_problem(9, classes=3)
    radius = np.median(problem.compute_distances(threat)) * 1.01
    expected = problem.run_attack(ja.pgd(10), threat(radius), key=jax.random.key(3))

    def run_pgd(images, labels, radius):
        key = jax.random.key(3)
        return ja.attack(ja.pgd(10), problem.model, images, labels, threat(radius), key=key)

    jitted = jax.jit(run_pgd)(problem.images, problem.labels, radius)
    per_image = jax.vmap(run_pgd, (0, 0, None))(problem.images, problem.labels, radius)
    per_radius = jax.vmap(run_pgd, (None, None, 0))(*problem[1:], jnp.array([0, radius]))
    assert 0 < expected.success.sum() < 9
    assert not per_radius.success[0].any()
    for actual in (jitted, per_image, jax.tree.map(lambda values: values[1], per_radius)):
        np.testing.assert_array_equal(actual.success, expected.success)
        np.testing.assert_allclose(actual.images, expected.images, atol=1e-6)


def test_perturb_inside_training_step_does_not_change_gradients():
    class Network(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
            self.dense = nnx.Linear(np.prod(SHAPE), 2, rngs=nnx.Rngs(0))

        def __call__(self, images):
            return self.dense(self.norm(images).reshape(len(images), -1))

    _, images, labels = make_linear_problem()

    def perturb_images(network):
        return ja.perturb(ja.pgd(3), ja.as_model(network), images, labels, ja.Linf(0.01))

    def compute_loss(network, images):
        return optax.softmax_cross_entropy_with_integer_labels(network(images), labels).mean()

    def compute_adversarial_loss(network):
        return compute_loss(network, perturb_images(network))

    actual_gradients = jax.tree.leaves(nnx.jit(nnx.grad(compute_adversarial_loss))(Network()))
    expected_gradients = jax.tree.leaves(
        nnx.grad(compute_loss)(Network(), perturb_images(Network()))
    )
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


class RandomSignAttack(ja.Attack):
    """An attack that adds `radius`, with one random sign, to every pixel."""

    def update(self, state, observation, region, key):
        return region.image + jax.random.rademacher(key, ()) * region.radius, state


def compute_brightness_logits(params, images):
    brightness = images.mean(axis=(1, 2, 3))
    return jnp.stack([0.5 - brightness, brightness - 0.5], axis=1)


def test_restarts_accumulate_successes_per_image():
    images = 0.5 + np.linspace(-0.05, 0.05, 40, dtype=np.float32)[:, None, None, None]
    images, labels = np.broadcast_to(images, (40, *SHAPE)), np.arange(40) // 20
    arguments = ja.Model(compute_brightness_logits), images, labels, ja.Linf(0.1)
    assert 0.2 < ja.attack(RandomSignAttack(1), *arguments).success.mean() < 0.8
    assert ja.attack(RandomSignAttack(1, restarts=20), *arguments).success.all()
    perturbed_images = ja.perturb(RandomSignAttack(1, restarts=20), *arguments)
    assert (compute_brightness_logits(None, perturbed_images).argmax(axis=1) != labels).all()


class InfeasibleAttack(ja.Attack):
    """An attack whose iterates are NaN, infinite or far outside the feasible set."""

    def init(self, region, brief, key):
        return jnp.full_like(region.image, jnp.nan), ()

    def update(self, state, observation, region, key):
        step_size = jnp.where(observation.step == 1, jnp.inf, 1e3)
        return observation.point - step_size * observation.gradient, state


@pytest.mark.parametrize("grid", [False, True])
def test_attack_projects_infeasible_iterates(threat, grid):
    problem = make_linear_problem()
    radius = np.median(problem.compute_distances(threat))
    result = problem.run_attack(InfeasibleAttack(3), threat(radius, grid=grid))
    assert result.success.any()
    assert (compute_perturbation_norms(threat, result.images, problem.images) <= radius).all()
