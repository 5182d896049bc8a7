"""Transfer attacks and their transforms, compared with the published formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import compute_perturbation_norms, make_linear_problem
from scipy import ndimage

import jaxadv as ja
from jaxadv.attacks import transforms
from jaxadv.core.random import sample_uniform

PROBLEM = make_linear_problem(4, classes=3)
SINUSOIDAL_MODEL = PROBLEM.model.replace(
    fn=lambda params, x: jnp.sin(9 * x).reshape(len(x), -1) @ params["weights"] / 9
)


def compute_cross_entropy(images):
    return optax.softmax_cross_entropy_with_integer_labels(SINUSOIDAL_MODEL(images), PROBLEM.labels)


def test_si_ni_fgsm_matches_published_update_rule():
    def compute_multiscale_loss(images):
        return sum(compute_cross_entropy(images / 2**exponent) for exponent in range(5)).sum()

    method = ja.transfer.si_ni_fgsm(3).replace(objective=ja.losses.cross_entropy)
    expected, velocity = PROBLEM.images, 0
    for _ in range(3):
        gradient = jax.grad(compute_multiscale_loss)(expected + 0.025 * velocity)
        velocity += gradient / jnp.abs(gradient).mean(axis=(1, 2, 3), keepdims=True)
        expected = expected + 0.025 * jnp.sign(velocity)
    actual = ja.perturb(method, SINUSOIDAL_MODEL, PROBLEM.images, PROBLEM.labels, ja.Linf(0.1))
    assert np.mean(np.abs(actual - expected) < 1e-5) > 0.99


def test_translation_smoothing_has_gaussian_impulse_response():
    impulse = jnp.zeros((9, 9, 1)).at[4, 4].set(1)
    response = transforms.TranslationSmoothing(3.0).update(impulse, (), None)[0]
    kernel = np.pad(np.exp(-(np.arange(-3, 4) ** 2) / 2), 1)
    np.testing.assert_allclose(response[..., 0], np.outer(kernel, kernel), atol=1e-6)


def test_input_diversity_downscales_half_of_samples():
    transform, keys = transforms.InputDiversity(), jax.random.split(jax.random.key(0), 400)
    views = jax.vmap(lambda key: transform.view(jnp.ones((40, 40, 1)), (), 0.0, 0, key))(keys)
    area_fractions = np.asarray(views).mean(axis=(1, 2, 3))
    assert np.mean(area_fractions == 1) == pytest.approx(0.55, abs=0.1)
    assert 0.78 < area_fractions.min() < 0.85


def shuffle_blocks_with_scipy(image, samples, max_degrees, max_zoom):
    """Split `image` into blocks, then permute, rotate and scale them by the uniform `samples`."""

    def split_and_permute(array, axis, size_samples, sort_keys):
        """Return the segments in output order; in `array` they are ordered by `sort_keys`."""
        ends = np.round(np.cumsum(1 + size_samples) / np.sum(1 + size_samples) * array.shape[axis])
        lengths, order = np.diff(ends, prepend=0).astype(int), np.argsort(sort_keys)
        segments = np.split(array, np.cumsum(lengths[order])[:-1], axis)
        return [segments[index] for index in np.argsort(order)]

    def warp_block(block, block_samples):
        angle = np.deg2rad(max_degrees) * (2 * block_samples[0] - 1)
        scales = max_zoom ** (2 * block_samples[1:] - 1)
        cos, sin, center = np.cos(angle), np.sin(angle), (np.array(block.shape) - 1) / 2
        matrix = np.array([[cos, sin], [-sin, cos]]) * scales
        offset = center - matrix @ center
        return ndimage.affine_transform(block, matrix, offset, order=0, mode="grid-constant")

    def shuffle_strip(row, strip):
        blocks = split_and_permute(strip, 1, samples[2, row], samples[3, row])
        return np.hstack(
            [warp_block(block, samples[4:, row, column]) for column, block in enumerate(blocks)]
        )

    strips = split_and_permute(image, 0, *samples[:2, 0])
    return np.vstack([shuffle_strip(row, strip) for row, strip in enumerate(strips)])


@pytest.mark.parametrize(("degrees", "zoom"), [(0.0, 1.0), (24.0, 1.0), (24.0, 1.6)])
def test_block_shuffle_matches_scipy_and_excludes_padding(degrees, zoom):
    image = np.arange(1, 1 + 23 * 31, dtype=np.float32).reshape(23, 31)
    padded = np.pad(image, ((0, 9), (0, 1)), constant_values=-1)[..., None] * np.float32([1, 2])
    transform = transforms.BlockShuffle(1, 3, degrees, zoom, filled=(23 / 32, 31 / 32))
    compute_view = jax.jit(transforms.BlockShuffle.view)
    for key in map(jax.random.key, range(4)):
        actual = np.asarray(compute_view(transform, padded, (), 0.0, 0, key))[:23, :31]
        samples = np.asarray(jax.jit(sample_uniform, static_argnums=1)(key, (7, 3, 3)), float)
        expected = shuffle_blocks_with_scipy(image, samples, degrees, zoom)
        assert not np.array_equal(expected, image)
        # Nearest-neighbor interpolation may round a tie differently at one pixel.
        assert np.sum(actual != expected[..., None] * [1, 2]) <= 2


def test_mef_matches_published_recurrence():
    @jax.jit
    def compute_normalized_gradient(images):
        gradient = jax.grad(lambda x: compute_cross_entropy(x).sum())(images)
        return gradient / jnp.abs(gradient).mean(axis=(1, 2, 3), keepdims=True)

    method = ja.transfer.mef(4, copies=1)
    flatness, momentum = method.transforms
    method = method.replace(transforms=(flatness.replace(noise=0.0), momentum))
    images = expected = PROBLEM.images
    direction = velocity = 0
    for _ in range(4):
        gradient = np.asarray(compute_normalized_gradient(expected + 0.15 * 0.2 * direction))
        direction, velocity = gradient - 0.9 * direction, gradient + 0.5 * velocity
        expected = np.clip(expected + 0.05 * np.sign(velocity), images - 0.2, images + 0.2)
    actual = ja.perturb(method, SINUSOIDAL_MODEL, images, PROBLEM.labels, ja.Linf(0.2))
    assert np.mean(np.abs(actual - expected) < 1e-5) > 0.99


def test_flatness_samples_uniformly_within_two_epsilons_inside_mask():
    @jax.jit
    def sample_noise(image):
        threat = ja.Linf(0.1, np.arange(40)[:, None] + np.zeros(40) >= 10).checked((1, 40, 40, 3))
        transform = transforms.Flatness()
        state = transform.init(threat.around(image, 0))
        return transform.view(image, state, 0.0, 0, jax.random.key(0)) - image

    noise = np.asarray(sample_noise(np.full((40, 40, 3), 0.5, np.float32)))
    assert not noise[:10].any()
    quantiles = np.linspace(0, 1, 9)
    np.testing.assert_allclose(np.quantile(noise[10:], quantiles), 0.4 * quantiles - 0.2, atol=0.01)


def test_composed_transforms_verify_ensemble_success_on_untransformed_image():
    method = ja.transfer.recipe(
        transforms.Nesterov(),
        transforms.Flatness(1),
        transforms.InputDiversity(),
        transforms.ScaleCopies(2),
        transforms.TranslationSmoothing(1.0),
    )
    ensemble = ja.Ensemble([PROBLEM.model, PROBLEM.model])
    distances = PROBLEM.compute_distances(ja.Linf)
    radii = distances * np.array([0.99, 0.99, 9, 9])
    result = ja.attack(method, ensemble, *PROBLEM[1:], ja.Linf(radii))
    np.testing.assert_array_equal(result.success, radii > distances)
    assert (compute_perturbation_norms(ja.Linf, result.images, PROBLEM.images) <= radii).all()
    assert not result.rejected.any()
