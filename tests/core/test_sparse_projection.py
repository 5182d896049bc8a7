"""The Euclidean projections onto the L1 and L0 feasible sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import SHAPE, compute_perturbation_norms

import jaxadv as ja


def project_points(threat, images, points):
    threat = threat.checked(images.shape)

    def project_point(image, row, point):
        return threat.replace(radius=jnp.asarray(threat.radius)).around(image, row).project(point)

    return np.asarray(jax.jit(jax.vmap(project_point))(images, np.arange(len(images)), points))


def test_l1_projection_applies_soft_thresholding():
    images = np.zeros((1, 1, 2, 1), np.float32)
    actual = project_points(ja.L1(0.2), images, np.float32([0.3, 0.1]).reshape(images.shape))
    np.testing.assert_allclose(actual.ravel(), [0.2, 0], atol=1e-5)


@pytest.mark.parametrize("threat", [ja.L1, ja.L0])
def test_projection_is_optimal_with_box_constraints_and_mask(threat):
    rng = np.random.default_rng(0)
    images = rng.choice(np.float32([0, 0.1, 0.5, 0.9, 1]), (50, *SHAPE))
    # Rounding creates ties between magnitudes.
    points = images + rng.normal(0, 0.5, images.shape).astype(np.float32).round(1)
    radii, mask = rng.integers(0, 30, 50), rng.random(SHAPE) < 0.8
    actual = project_points(threat(radii, mask), images, points)

    deltas, clipped_deltas = points - images, (np.clip(points, 0, 1) - images) * mask
    if threat is ja.L0:
        gains = np.sort((deltas**2 - (deltas - clipped_deltas) ** 2).reshape(50, -1))[:, ::-1]
        expected_errors = np.sum(deltas**2, axis=(1, 2, 3)) - [
            image_gains[:radius].sum() for image_gains, radius in zip(gains, radii, strict=True)
        ]
    else:  # Bisect for the soft threshold at which the L1 norm equals the radius.
        low, high = np.zeros((2, 50, 1, 1, 1)) + np.reshape([0, 9], (2, 1, 1, 1, 1))
        for _ in range(50):
            threshold = (low + high) / 2
            magnitudes = np.clip(np.abs(deltas) - threshold, 0, np.abs(clipped_deltas))
            norms = magnitudes.sum(axis=(1, 2, 3), keepdims=True)
            is_outside = norms > radii[:, None, None, None]
            low, high = np.where(is_outside, threshold, low), np.where(is_outside, high, threshold)
        expected_errors = np.sum((deltas - np.sign(deltas) * magnitudes) ** 2, axis=(1, 2, 3))
    assert (compute_perturbation_norms(threat, actual, images) <= radii).all()
    np.testing.assert_array_equal(actual[:, ~mask], images[:, ~mask])
    actual_errors = np.sum((points - actual) ** 2, axis=(1, 2, 3))
    np.testing.assert_allclose(actual_errors, expected_errors, rtol=1e-4)
