"""`for_photos`: the differentiable equivalent of PIL's resize and crop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxadv as ja


def return_images(params, images):
    return images


@pytest.mark.parametrize("size", [(299, 299), (50, 333), (224, 225), (700, 480)])
def test_resize_is_bitwise_equal_to_pil(size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    model = ja.Model(return_images, None, None, (224, 224, 3), ja.Crop("bicubic", 0.875))
    image = Image.fromarray(pixels)
    width, height = (int(256 * side / min(size)) for side in image.size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    resized_image = image.resize((width, height), Image.Resampling.BICUBIC)
    expected_images = {
        "paper": image.resize((224, 224), Image.Resampling.BILINEAR),
        "timm": resized_image.crop((left, top, left + 224, top + 224)),
    }
    canvas = np.pad(pixels, ((0, 700 - size[0]), (0, 480 - size[1]), (0, 0)), constant_values=9)
    for preprocess, expected in expected_images.items():
        photo_model = ja.for_photos(model, size, preprocess, canvas=(700, 480))
        actual = jax.jit(ja.Model.__call__)(photo_model, canvas[None] / np.float32(255))[0]
        np.testing.assert_array_equal(actual, np.asarray(expected) / np.float32(255))


def test_resize_gradient_bypasses_rounding():
    model = ja.for_photos(ja.Model(return_images, input_shape=(8, 8, 3)), (20, 16), "paper")
    images = jax.random.uniform(jax.random.key(0), (1, 20, 16, 3))

    def compute_gradient(resize_fn):
        return jax.jit(jax.grad(lambda x: jnp.sum(resize_fn(x) * jnp.arange(8.0)[:, None])))(images)

    expected = compute_gradient(lambda x: jax.image.resize(x, (1, 8, 8, 3), "bilinear"))
    np.testing.assert_allclose(compute_gradient(model), expected, atol=1e-4)
