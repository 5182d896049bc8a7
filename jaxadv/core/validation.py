"""Validate and convert user inputs. The values of traced arrays are not validated."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jaxtyping import ArrayLike, Shaped

from jaxadv.core.quantization import GRID_TOLERANCE, MAX_GRAY_LEVEL, from_levels
from jaxadv.errors import InputError

MAX_CHANNELS = 4

with jax.ensure_compile_time_eval():
    _EAGER_STATE = get_opaque_trace_state()


def is_traced(*values: Any) -> bool:
    """Return whether any leaf of `values` is a JAX tracer, as under `jit` or `vmap`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_tracing() -> bool:
    """Return whether a JAX transformation is active, so that closures may contain tracers."""
    return get_opaque_trace_state() != _EAGER_STATE


def is_key(value: Any) -> bool:
    """Return whether `value` is a typed JAX PRNG key."""
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a PyTorch tensor, without importing PyTorch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_channels_first(images: Any) -> bool:
    """Return whether `images`, one image or a batch, is a channels-first PyTorch tensor."""
    return is_tensor(images) and images.ndim in (3, 4) and images.shape[-3] <= MAX_CHANNELS


def as_array(value: Any) -> Any:
    """Return `value` as a NumPy array, or as a JAX array if it is traced.

    Using NumPy avoids XLA compilation during validation.
    """
    if is_tensor(value):  # a tensor may be on any device, or have a dtype that NumPy lacks
        is_low_precision = value.is_floating_point() and value.itemsize < 4
        return (value.float() if is_low_precision else value).numpy(force=True)
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def as_images(images: Any, keep_on_device: bool = False) -> Any:
    """Apply `as_array` to one image or a batch, converting a PyTorch tensor to channels-last.

    If `keep_on_device` is true, a float32 array on the accelerator is not copied to the host.
    """
    if (
        keep_on_device
        and isinstance(images, Array)
        and images.dtype == np.float32
        and not is_traced(images)
    ):
        devices = images.devices()
        if (
            devices == {jax.local_devices()[0]}
            and jax.default_backend() != "cpu"
            and not is_tracing()
        ):
            return images
    return as_array(images.movedim(-3, -1) if is_channels_first(images) else images)


def match_input_framework(input_images: Any, values: Any, are_images: bool = False) -> Any:
    """Return `values` as a tensor on the device of `input_images`, if that is a PyTorch tensor.

    If `are_images` is true, the returned tensor is channels-first.
    """
    if not is_channels_first(input_images) or is_traced(values):
        return values
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(np.array(values)).to(input_images.device)
    if not are_images:
        return tensor.long() if tensor.dtype == torch.int32 else tensor
    # Promote the dtype, because rounding to a lower precision could move an image outside the
    # feasible set.
    dtype = torch.promote_types(tensor.dtype, input_images.dtype)
    return tensor.movedim(-1, -3).to(dtype, memory_format=torch.contiguous_format, copy=True)


def validate_images(
    images: ArrayLike,
    bounds: tuple[float, float] | None = None,
    grid: bool = False,
    keep_on_device: bool = False,
) -> Shaped[Array, "n h w c"]:
    """Return `images` as a uint8 or float batch, or raise `InputError`.

    If `bounds` is given, the pixels must lie within `bounds`. If `grid` is also true, they must be
    quantized to 8 bits.
    """
    batch = as_images(images, keep_on_device)
    if batch.ndim != 4 or 0 in batch.shape[1:]:
        raise InputError(f"`images` must have shape (N, H, W, C), but has shape {batch.shape}.")
    if batch.shape[-1] > MAX_CHANNELS:
        raise InputError(
            f"`images` has shape {batch.shape}, with {batch.shape[-1]} channels, expected at most "
            f"{MAX_CHANNELS}; move the channels last with `images.transpose(0, 2, 3, 1)`."
        )
    if batch.dtype != np.uint8 and not jnp.issubdtype(batch.dtype, jnp.floating):
        raise InputError(f"`images` has dtype {batch.dtype}; pass uint8, or floats in [0, 1].")
    if batch.dtype == np.uint8 and bounds and (-np.inf < bounds[0] < 0 or 1 < bounds[1] < np.inf):
        raise InputError(
            f"uint8 images are scaled to [0, 1], but bounds={bounds}; pass float images."
        )
    is_always_in_range = batch.dtype == np.uint8 and bounds and bounds[0] <= 0 and bounds[1] >= 1
    if batch.size and bounds and not is_always_in_range and not is_traced(batch):
        _validate_range(as_floats(np.array([batch.min(), batch.max()])), bounds)
        if grid and batch.dtype != np.uint8:
            for image_index, image in enumerate(np.asarray(batch)):
                if _is_off_grid(image):
                    raise InputError(
                        f"grid=True requires 8-bit images, but images[{image_index}] contains "
                        "values that are not multiples of 1/255; round the images to uint8."
                    )
    return batch


def as_floats(images: Any) -> Any:
    """Return validated `images` as float32, dividing uint8 values by 255."""
    if images.dtype == np.uint8:
        return from_levels(images) if is_traced(images) else images / np.float32(MAX_GRAY_LEVEL)
    return images.astype(np.float32, copy=False)


def _validate_range(extremes: np.ndarray, bounds: tuple[float, float]) -> None:
    low, high = extremes
    if not np.isfinite(extremes).all():
        raise InputError(
            f"The values of `images` contain NaN or infinity (minimum {low}, maximum {high}); pass "
            "finite values."
        )
    if low < np.float32(bounds[0]) or high > np.float32(bounds[1]):
        raise InputError(
            f"The values of `images` span {low:.7g} to {high:.7g}, but must be within `bounds`, "
            f"[{bounds[0]:g}, {bounds[1]:g}]. Pass unnormalized images (uint8, or divided by 255), "
            "and normalize inside the model."
        )


def _is_off_grid(image: np.ndarray) -> bool:
    levels = as_floats(image) * MAX_GRAY_LEVEL
    return np.abs(levels - np.round(levels)).max() > GRID_TOLERANCE


def as_classes(
    labels: ArrayLike, image_count: int, class_count: int | None, name: str = "Labels"
) -> Any:
    """Return `image_count` int32 class indices from `labels`: a vector, a column or one-hot rows.

    `name` identifies the argument in error messages.
    """
    y = as_array(labels)
    if not (jnp.issubdtype(y.dtype, jnp.number) or y.dtype == bool):
        raise InputError(
            f"{name} have dtype {y.dtype}, expected a numeric dtype; pass zero-based class indices."
        )
    if y.ndim == 2 and y.shape[1] > 1 and class_count in (None, y.shape[1]):
        if not is_traced(y) and not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise InputError(f"{name} of shape {y.shape} are not one-hot; pass class indices.")
        y = y.argmax(axis=1)
    if y.shape not in ((image_count,), (image_count, 1)):
        raise InputError(
            f"{name} have shape {y.shape}, expected ({image_count},); pass one for each of "
            f"{image_count} images."
        )
    if y.size and not is_traced(y):
        max_index = np.iinfo(np.int32).max if class_count is None else class_count - 1
        is_invalid = (y < 0) | (y > np.int64(max_index)) | (y != np.floor(y.astype(float)))
        if is_invalid.any():
            raise InputError(
                f"{name} include {y[is_invalid][0]}, but class indices must be integers from 0"
                + (f" to {max_index}." if class_count else ".")
            )
    return y.reshape(image_count).astype(np.int32)
