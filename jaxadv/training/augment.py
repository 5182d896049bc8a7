"""Random augmentation of training images, on the device."""

import dm_pix
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

Image = Float[Array, "h w c"]

MAX_SHIFT = 4
# The RGB-to-luma weights of ITU-R BT.601, as in torchvision's `ColorJitter`.
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def apply_random_crop_flip(key: PRNGKeyArray, image: Image) -> Image:
    """Crop `image` randomly, then flip it horizontally with probability 0.5."""
    shift_key, flip_key = jax.random.split(key)
    return dm_pix.random_flip_left_right(flip_key, apply_random_crop(shift_key, image))


def apply_random_crop(key: PRNGKeyArray, image: Image) -> Image:
    """Shift `image` by up to `MAX_SHIFT` pixels, with reflection padding."""
    padded = jnp.pad(
        image, ((MAX_SHIFT, MAX_SHIFT), (MAX_SHIFT, MAX_SHIFT), (0, 0)), mode="reflect"
    )
    top, left = jax.random.randint(key, (2,), 0, 2 * MAX_SHIFT + 1)
    return lax.dynamic_slice(padded, (top, left, 0), image.shape)


def apply_random_affine(key: PRNGKeyArray, image: Image) -> Image:
    """Apply a random affine transform about the center of `image`.

    The limits are 7 degrees of rotation, 10 degrees of shear, and 20% of scaling.
    """
    angle, shear, zoom = jax.random.uniform(key, (3,), minval=-1) * jnp.array([7, 10, 0.2])
    cos, sin = jnp.cos(jnp.radians(angle)), jnp.sin(jnp.radians(angle))
    inverse_shear = jnp.array([[1, 0], [jnp.tan(jnp.radians(shear)), 1]])
    output_to_source = (
        jnp.eye(3).at[:2, :2].set(jnp.array([[cos, -sin], [sin, cos]]) @ inverse_shear / (1 + zoom))
    )
    center = (jnp.array(image.shape) - 1) / 2
    return dm_pix.affine_transform(
        image, output_to_source, offset=center - output_to_source @ center, mode="constant"
    )


def apply_color_jitter(key: PRNGKeyArray, image: Image) -> Image:
    """Scale the brightness, contrast and saturation of `image` by up to 20% each."""
    brightness, contrast, saturation = jax.random.uniform(key, (3,), minval=0.8, maxval=1.2)

    def scale_deviation(baseline: Array | float, image: Image, factor: Array) -> Image:
        return jnp.clip(baseline + factor * (image - baseline), 0, 1)

    def to_grayscale(image: Image) -> Float[Array, "h w 1"]:
        weights = jnp.array(LUMA_WEIGHTS) if image.shape[-1] == 3 else 1
        return jnp.sum(image * weights, axis=-1, keepdims=True)

    image = scale_deviation(0.0, image, brightness)
    image = scale_deviation(to_grayscale(image).mean(), image, contrast)
    return scale_deviation(to_grayscale(image), image, saturation)


AUGMENTATIONS = {
    "none": (),
    "crop": (apply_random_crop,),
    "crop-flip": (apply_random_crop_flip,),
    "ioai": (apply_random_crop_flip, apply_random_affine, apply_color_jitter),
}


def augment_batch(
    name: str, key: PRNGKeyArray, images: Float[Array, "n h w c"]
) -> Float[Array, "n h w c"]:
    """Apply `AUGMENTATIONS[name]` to `images`, with an independent PRNG key for each image."""
    for index, transform in enumerate(AUGMENTATIONS[name]):
        keys = jax.random.split(jax.random.fold_in(key, index), len(images))
        images = jax.vmap(transform)(keys, images)
    return images
