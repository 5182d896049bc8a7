"""The retry of a search whose success fails verification."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import SHAPE

import jaxadv as ja

IMAGES = np.float32(np.random.default_rng(0).integers(20, 60, (40, *SHAPE)) / 255)


def compute_exact_logits(images):
    return 10 + jnp.stack([0 * images[:, 0, 0, 0], images.mean(axis=(1, 2, 3)) - 0.3], axis=1)


# Under differentiation, the forward pass overestimates the logit of class 1 by 0.01.
compute_biased_logits = jax.custom_vjp(compute_exact_logits)
compute_biased_logits.defvjp(
    lambda images: (compute_exact_logits(images) + np.float32([0, 0.01]), images),
    lambda images, cotangents: jax.vjp(compute_exact_logits, images)[1](cotangents),
)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_attack_retries_with_larger_margin_after_failed_verification(transform):
    model = ja.as_model(lambda images: compute_biased_logits(images))

    def run_fmn(images):
        return ja.attack(ja.fmn(), model, images, np.zeros(len(IMAGES), int), ja.Linf(math.inf))

    result = transform(run_fmn)(IMAGES)
    assert result.success.all()
    np.testing.assert_allclose(result.distance, 0.3 - IMAGES.mean(axis=(1, 2, 3)), atol=0.07)
