"""Data augmentation: random crops, flips, affine transforms and color jitter."""

import jax
import numpy as np

from jaxadv.training import augment


def test_crop_flip_samples_every_offset_with_and_without_flip():
    image = np.arange(144, dtype=np.float32).reshape(1, 12, 12, 1)
    augmented_images = augment.augment_batch(
        "crop-flip", jax.random.key(0), image.repeat(3000, axis=0)
    )
    padded_image = np.pad(image[0, ..., 0], 4, mode="reflect")
    crops = np.lib.stride_tricks.sliding_window_view(padded_image, (12, 12)).reshape(-1, 12, 12)
    expected = {crop.tobytes() for crop in (*crops, *crops[:, :, ::-1])}
    assert {crop.tobytes() for crop in np.asarray(augmented_images)} == expected


def test_random_affine_preserves_center_and_color_jitter_preserves_pixel_range():
    keys = jax.random.split(jax.random.key(0), 50)
    image = np.zeros((33, 33, 3), np.float32)
    image[14:19, 14:19] = 1, 0.5, 0
    warped_images = np.asarray(jax.vmap(augment.apply_random_affine, (0, None))(keys, image))
    np.testing.assert_allclose(warped_images[:, 16, 16], np.tile(image[16, 16], (50, 1)), atol=1e-5)
    area_ratios = warped_images[..., 0].sum(axis=(1, 2)) / 25
    assert 0.6 < area_ratios.min() < 0.8 < 1.25 < area_ratios.max() < 1.5

    jittered_images = np.asarray(jax.vmap(augment.apply_color_jitter, (0, None))(keys, image))
    assert (jittered_images.min(), jittered_images.max()) == (0, 1)
    assert len(np.unique(jittered_images[:, 16, 16, 1])) == 50
