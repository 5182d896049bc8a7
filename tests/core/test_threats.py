"""Perturbed images satisfy the Linf and L2 threat constraints exactly, without a tolerance."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from problems import SHAPE, compute_affine_logits, compute_perturbation_norms, make_linear_problem

import jaxadv as ja


def create_robust_model(direction):
    """Return a linear model that always predicts class 0, with margin gradient `-direction`."""
    weights = np.stack([0 * direction.ravel(), direction.ravel()], axis=1).astype(np.float32)
    return ja.Model(compute_affine_logits, {"weights": weights, "bias": np.float32([1e4, 0])})


@pytest.mark.parametrize(("radius", "level_count"), [(8 / 255, 8), (2 / 225, 2), (2.6 / 255, 2)])
def test_quantized_linf_shifts_every_gray_level_by_an_integer(method, radius, level_count):
    images = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    for sign in (1, -1):
        model = create_robust_model(np.full(256, sign))
        actual = ja.perturb(method, model, images, [0], ja.Linf(radius, grid=True))
        expected = np.clip(images.astype(int) + sign * level_count, 0, 255).astype(np.uint8)
        np.testing.assert_array_equal(actual, expected / np.float32(255))


@pytest.mark.parametrize("grid", [False, True])
def test_perturb_satisfies_random_radii_masks_and_bounds_exactly(method, threat, grid):
    rng = np.random.default_rng(0)
    shape = (64, *SHAPE)
    images = np.clip(rng.integers(-60, 316, shape), 0, 255).astype(np.uint8) / np.float32(255)
    radii, mask = 10 ** rng.uniform(-5, 0, 64), rng.random(shape) < 0.7
    radii[0] = 0
    random_threat = threat(radii, mask, grid=grid)
    model = create_robust_model(rng.standard_normal(SHAPE))
    perturbed = np.asarray(ja.perturb(method, model, images, np.zeros(64, int), random_threat))

    assert (compute_perturbation_norms(threat, perturbed, images) <= radii).all()
    assert ((perturbed >= 0) & (perturbed <= 1)).all()
    np.testing.assert_array_equal(perturbed[~mask], images[~mask])
    if grid:
        quantized = np.uint8(np.round(perturbed * 255)) / np.float32(255)
        np.testing.assert_array_equal(perturbed, quantized)


def test_perturb_clips_to_custom_bounds(threat):
    perturbed = ja.perturb(ja.pgd(5), *make_linear_problem(), threat(0.2, bounds=(0.375, 0.625)))
    assert perturbed.min() == 0.375
    assert perturbed.max() == 0.625


def test_l2_perturbation_reaches_epsilon_with_a_one_percent_mask(method):
    images, mask = np.full((3, 20, 20, 3), 0.5, np.float32), np.zeros((20, 20), bool)
    mask[:2, :2] = True
    model = create_robust_model(np.random.default_rng(0).standard_normal(images.shape[1:]))
    perturbed = np.asarray(ja.perturb(method, model, images, [0, 0, 0], ja.L2(0.3, mask)))
    np.testing.assert_allclose(compute_perturbation_norms(ja.L2, perturbed, images), 0.3, rtol=1e-3)
    np.testing.assert_array_equal(perturbed[:, ~mask], images[:, ~mask])


@pytest.mark.parametrize("radius", [0.02, 0.3])
def test_quantized_l2_perturbation_reaches_95_percent_of_epsilon(radius):
    problem = make_linear_problem()
    perturbed = ja.perturb(ja.fgsm(), *problem, ja.L2(radius, grid=True))
    assert (compute_perturbation_norms(ja.L2, perturbed, problem.images) > 0.95 * radius).all()


def test_quantized_success_remains_adversarial_after_a_png_round_trip(method, threat):
    model, images, labels = make_linear_problem(1)
    boundary_normal = model.params["weights"] @ np.where(labels == [0, 1], 1, -1)
    margin = np.abs(np.diff(model(images))).item()
    radius = 1 / 255 if threat is ja.Linf else 0.03
    # Move the decision boundary to an Linf distance of 0.3 gray levels from the image.
    model.params["bias"][labels] -= margin - 0.3 / 255 * np.abs(boundary_normal).sum()
    result = ja.attack(method, model, images, labels, threat(radius, grid=True))
    png_file = io.BytesIO()
    Image.fromarray(np.uint8(result.images[0] * 255)).save(png_file, "png")
    assert result.success[0]
    assert model(np.asarray(Image.open(png_file))[None] / 255).argmax() != labels[0]

    # An epsilon below one gray level allows no quantized perturbation.
    result = ja.attack(method, model, images, labels, threat(0.9 / 255, grid=True))
    assert not result.success[0]


def test_region_samples_uniformly_from_the_epsilon_ball(threat):
    images = np.full((2000, 1, 2, 1), 0.5, np.float32)
    region = threat(0.1).checked(images.shape).around(jnp.asarray(images[0]), 0)
    samples = jax.vmap(region.sample)(jax.random.split(jax.random.key(0), 2000))
    # In two dimensions, a ball of half the radius has a quarter of the area.
    inner_fraction = np.mean(compute_perturbation_norms(threat, samples, images) < 0.05)
    assert inner_fraction == pytest.approx(0.25, abs=0.03)


def test_one_dimensional_radius_applies_per_image():
    images, radii = np.full((32, 32, 32, 3), 0.5, np.float32), np.linspace(0.01, 0.1, 32)
    model = create_robust_model(np.ones(images.shape[1:]))
    perturbed = ja.perturb(ja.fgsm(), model, images, np.zeros(32, int), ja.Linf(radii))
    expected = np.broadcast_to(radii[:, None, None, None], images.shape)
    np.testing.assert_allclose(perturbed - images, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("invalid_threat", "message"),
    [
        (ja.Linf(8), "did you mean 8/255"),
        (ja.L2(-1), "must be 0 or more"),
        (ja.L2(np.nan), "must be 0 or more"),
        (ja.Linf("8/255"), "is not numeric"),
        (ja.Linf(np.zeros(6)), "does not match images of shape"),
        (ja.Linf(np.zeros((37, 1, 1))), "does not match images of shape"),
        (ja.Linf(np.zeros((3, 6, 6))), "does not match images of shape"),
        (ja.Linf(0.1, mask=np.full((6, 6), 255)), "only 0 and 1"),
        (ja.Linf(0.1, bounds=(1, 0)), r"pass \(low, high\) with low < high"),
        (8 / 255, r"is not a Threat; .* jaxadv\.Linf"),
    ],
)
def test_attack_rejects_an_invalid_threat(invalid_threat, message):
    with pytest.raises(ja.InputError, match=message):
        make_linear_problem().run_attack(ja.pgd(), invalid_threat)
