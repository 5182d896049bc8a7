"""Resize and crop photos to a model's input shape, with PIL or bit-identically in JAX."""

import dataclasses
from collections.abc import Callable
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PyTree, UInt8

from jaxadv.compiler.bpda import substitute_gradient
from jaxadv.core.model import Crop, Model
from jaxadv.core.quantization import MAX_GRAY_LEVEL, from_levels
from jaxadv.data.resize import Resize, Size, create_crop_resize, describe_crop_resize, to_pil_image
from jaxadv.errors import InputError

Preprocess = Literal["own", "paper", "timm"]

# The number of fractional bits in PIL's fixed-point resize weights for 8-bit images.
FRACTION_BITS = 22
SPLIT_BITS = FRACTION_BITS // 2
# The exclusive upper bound on PyTorch's fixed-point resize weights. PyTorch uses the largest number
# of fractional bits that satisfies this bound.
TORCH_WEIGHT_LIMIT = 2**15


def _evaluate_triangle_kernel(x: np.ndarray) -> np.ndarray:
    return np.maximum(1 - x, 0)


def _evaluate_cubic_kernel(x: np.ndarray) -> np.ndarray:
    """Evaluate Keys' cubic kernel with a = -0.5 at the distances `x`."""
    outer_lobe = -0.5 * (((x - 5) * x + 8) * x - 4)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, outer_lobe, 0))


def _evaluate_lanczos_kernel(x: np.ndarray) -> np.ndarray:
    return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)


KERNELS = {
    "bilinear": _evaluate_triangle_kernel,
    "bicubic": _evaluate_cubic_kernel,
    "lanczos": _evaluate_lanczos_kernel,
}


def select_crop(model: Model, preprocess: Preprocess) -> Crop:
    """Return the resize and crop settings that `preprocess` selects for `model`."""
    if preprocess not in get_args(Preprocess):
        raise InputError(f"Unknown preprocess={preprocess!r}; choose 'own' or 'paper'.")
    if preprocess == "timm" and not model.crop:
        raise InputError(
            "preprocess='timm' requires `Model.crop`, which is None; use 'own' or 'paper'."
        )
    crop = Crop(mode="squash") if preprocess == "paper" else Crop(*model.crop or ())
    if crop.filter not in (*KERNELS, "nearest"):
        raise InputError(
            f"The resize filter {crop.filter!r} is not supported in attacks on photos; use "
            "preprocess='paper'."
        )
    return crop


def make_resize(model: Model, size: Size, preprocess: Preprocess) -> Resize:
    """Return the `Resize` from a photo of `size` to the input shape of `model`."""
    output_size = (model.input_shape[0], model.input_shape[1]) if model.input_shape else size
    return create_crop_resize(size, output_size, select_crop(model, preprocess))


def describe_preprocessing(model: Model, preprocess: Preprocess) -> str:
    """Describe the resize and crop for a report. `model` must have an `input_shape`."""
    height, width, channels = model.input_shape or ()
    return describe_crop_resize((height, width), select_crop(model, preprocess)) + ", in grey" * (
        channels == 1
    )


def as_grayscale_model(model: Model) -> Model:
    """Adapt the RGB `model` to grayscale input, so all three channels are perturbed equally."""
    shape = model.input_shape and (*model.input_shape[:2], 1)
    return (
        model
        if shape and shape == model.input_shape
        else model.replace(fn=_GreyThen(model.fn), input_shape=shape)
    )


def preprocess_with_pil(
    photo: UInt8[np.ndarray, "h w c"], model: Model, preprocess: Preprocess
) -> UInt8[np.ndarray, "h2 w2 c"]:
    """Return `photo` resized and cropped for `model` by PIL or the model's library."""
    return make_resize(model, photo.shape[:2], preprocess).resize_image(
        to_pil_image(photo), photo.shape[2]
    )


def for_photos(
    model: Model, size: Size, preprocess: Preprocess = "own", *, canvas: Size | None = None
) -> Model:
    """Make a model's preprocessing differentiable: PIL's resize, with BPDA through its rounding.

    Args:
        model: A model with an `input_shape`.
        size: The height and width of the photos.
        preprocess: "own" uses the model's resize and crop, as `evaluate` does; "timm" is the same,
            but requires `model.crop`. "paper" resizes the whole photo bilinearly.
        canvas: The height and width of a padded input, with the photo in its top left corner. All
            photo sizes with the same `canvas` share compiled code.

    Returns:
        A `Model` that takes full-size photos. The wrapped model receives exactly the pixels that
        PIL outputs.

    Example:
        >>> small = ja.as_model(model, input_shape=(2, 2, 3))
        >>> whole = ja.for_photos(small, size=(4, 4))
        >>> print(whole.input_shape, np.argmax(ja.predict(whole, images), axis=1))
        (4, 4, 3) [0 2]
    """
    resize, canvas = make_resize(model, size, preprocess), canvas or size
    matrices = [
        np.pad(
            _compute_resize_weights(size[axis], resize, axis),
            ((0, 0), (0, canvas[axis] - size[axis])),
        )
        for axis in (0, 1)
    ]
    channels = model.input_shape[2] if model.input_shape else 3
    border = resize.create_padding(channels).astype(np.float32) if any(resize.crop.fill) else None
    params = (*map(jnp.asarray, matrices), border), model.params
    return model.replace(
        fn=_ResizeThen(model.fn),
        params=params,
        input_shape=(*canvas, channels),
        crop=None,
    )


def _compute_resize_weights(
    input_size: int, resize: Resize, axis: int
) -> Float[np.ndarray, "output input"]:
    """Return the resampling matrix for `axis`, in units of 2**-FRACTION_BITS; border rows are 0."""
    resized_size, indices = resize.resized_size[axis], resize.get_pixel_indices(axis)
    scale, bits = input_size / resized_size, FRACTION_BITS
    centers = (np.arange(resized_size)[:, None] + 0.5) * scale
    if resize.crop.filter == "nearest":
        # PIL and PyTorch round ties differently, so get the source indices from `crop.library`.
        weights = (
            np.arange(input_size)
            == _find_nearest_indices(input_size, resized_size, resize.crop)[:, None]
        ).astype(float)
    else:
        # PIL antialiases by widening the kernel when it downscales.
        distances = np.abs(np.arange(input_size) - centers + 0.5) * (1 / max(scale, 1))
        weights = KERNELS[resize.crop.filter](distances)
    weights /= weights.sum(axis=1, keepdims=True)
    while (
        resize.crop.library == "transformers"
        and weights.max() * 2**bits + 0.5 >= TORCH_WEIGHT_LIMIT
    ):
        bits -= 1
    weights = np.trunc(weights * 2**bits + np.copysign(0.5, weights)) * 2 ** (FRACTION_BITS - bits)
    is_in_bounds = (indices >= 0) & (indices < resized_size)
    return weights.take(indices, axis=0, mode="clip").astype(np.float32) * is_in_bounds[:, None]


def _find_nearest_indices(
    input_size: int, resized_size: int, crop: Crop
) -> Int[np.ndarray, " resized_size"]:
    """Return each output pixel's source index in a resize from `input_size` to `resized_size`.

    The indices are found by resizing, as `crop` specifies, a row of indices encoded as RGB.
    """
    encoded = (np.arange(input_size)[None, :, None] >> np.array([0, 8, 16])).astype(np.uint8)
    resized = Resize(crop, (1, resized_size), (1, resized_size)).resize_image(
        to_pil_image(encoded), 3
    )
    return resized[0] @ np.array([1, 2**8, 2**16])


@dataclasses.dataclass(frozen=True)
class _GreyThen:
    """Grayscale-to-RGB conversion followed by `fn`. Stored model hashes include the class name."""

    fn: Callable[..., Array]

    def __call__(self, params: PyTree, images: Float[Array, "n h w 1"], *key: Array) -> Array:
        if images.shape[3] != 1:
            raise InputError(
                f"The model expects grayscale images (1 channel), got shape {images.shape[1:]}."
            )
        return self.fn(params, jnp.repeat(images, 3, axis=3), *key)


@dataclasses.dataclass(frozen=True)
class _ResizeThen:
    """A differentiable resize followed by `fn`. Stored model hashes include the class name."""

    fn: Callable[..., Array]

    def __call__(self, params: PyTree, images: Float[Array, "n h w c"], *key: Array) -> Array:
        (row_weights, column_weights, border), model_params = params
        levels = substitute_gradient(images * MAX_GRAY_LEVEL, jnp.round(images * MAX_GRAY_LEVEL))
        # Resize the width and then the height, as PIL does; each is a channels-first matmul.
        levels = _resize_last_axis(levels.transpose(0, 3, 1, 2), column_weights)
        levels = _resize_last_axis(levels.swapaxes(2, 3), row_weights)
        levels = levels.transpose(0, 3, 2, 1)
        levels = levels if border is None else levels + border
        return self.fn(
            model_params, substitute_gradient(levels / MAX_GRAY_LEVEL, from_levels(levels)), *key
        )


def _resize_last_axis(
    levels: Float[Array, "... input"], weights: Float[Array, "output input"]
) -> Float[Array, "... output"]:
    # Split `weights` into high and low bits, so that every sum is exact in float32.
    high_sums, low_sums = (
        jnp.matmul(lax.stop_gradient(levels), matrix.T, precision="highest").astype(jnp.int32)
        for matrix in jnp.divmod(weights, 2**SPLIT_BITS)
    )
    exact_levels = (
        (high_sums << SPLIT_BITS) + low_sums + (1 << FRACTION_BITS - 1)
    ) >> FRACTION_BITS
    return substitute_gradient(
        levels @ (weights.T / 2**FRACTION_BITS), jnp.clip(exact_levels, 0, MAX_GRAY_LEVEL)
    )
