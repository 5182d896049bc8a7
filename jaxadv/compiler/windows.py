"""The geometry of a sliding window, shared by convolution and pooling."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

Images = Float[Array, "n h w c"]
Kernel = Float[Array, "rows columns c o"]
Features = Float[Array, "n rows columns o"]


class WindowAxis(NamedTuple):
    """One spatial axis of a sliding window. A tap is one position within the window.

    Attributes:
        input_size: The number of input pixels, excluding padding.
        tap_count: The size of the window.
        stride: The distance between consecutive windows.
        pad_before: The padding before the first pixel.
        pad_after: The padding after the last pixel.
    """

    input_size: int
    tap_count: int
    stride: int
    pad_before: int
    pad_after: int

    @property
    def output_size(self) -> int:
        """The number of window positions."""
        padded_size = self.pad_before + self.input_size + self.pad_after
        return (padded_size - self.tap_count) // self.stride + 1

    @property
    def live_slice(self) -> slice:
        """The range of taps that overlap the unpadded input at some window position."""
        start = max(self.pad_before - (self.output_size - 1) * self.stride, 0)
        return slice(start, min(self.pad_before + self.input_size, self.tap_count))

    def get_input_slice(self, tap_index: int) -> slice:
        """Return the slice of the padded input that tap `tap_index` reads."""
        return slice(tap_index, tap_index + (self.output_size - 1) * self.stride + 1, self.stride)

    def trim_dead_taps(self) -> "WindowAxis":
        """Return the equivalent axis without the taps that read only padding."""
        live_slice = self.live_slice
        return self._replace(
            tap_count=live_slice.stop - live_slice.start,
            pad_before=self.pad_before - live_slice.start,
            pad_after=self.pad_after - (self.tap_count - live_slice.stop),
        )

    def get_gradient_axis(self) -> "WindowAxis":
        """Return the stride-1 `WindowAxis` that maps the output gradient to the input gradient.

        Each window covers the outputs that depend on one block of `stride` input pixels.
        """
        pad_before = (self.tap_count - 1 - self.pad_before) // self.stride
        lookahead = -(-self.pad_before // self.stride)
        block_count = -(-self.input_size // self.stride)
        return WindowAxis(
            self.output_size,
            pad_before + 1 + lookahead,
            1,
            pad_before,
            block_count - self.output_size + lookahead,
        )

    def get_block_tap_indices(self) -> Int[np.ndarray, "windows stride"]:
        """Return the tap index of each pixel in a stride block, for each overlapping window."""
        gradient_axis = self.get_gradient_axis()
        offsets = gradient_axis.pad_before - np.arange(gradient_axis.tap_count)
        return offsets[:, None] * self.stride + self.pad_before + np.arange(self.stride)

    def get_tap_indices(self) -> Int[np.ndarray, "inputs outputs"]:
        """Return the index of the tap that connects each input pixel to each output pixel.

        The index is outside [0, `tap_count`) if the output does not depend on the input.
        """
        return (
            np.arange(self.input_size)[:, None]
            + self.pad_before
            - self.stride * np.arange(self.output_size)
        )


def pad_axis(x: Array, dimension: int, before: int, after: int, fill_value: float = 0) -> Array:
    """Pad `dimension` of `x` with `fill_value`; a negative `before` or `after` crops instead."""
    padding = [(before, after, 0) if d == dimension else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill_value, x.dtype), padding)


def slice_taps(x: Array, dimension: int, axis: WindowAxis) -> list[Float[Array, "..."]]:
    """Return, for each tap of `axis`, the elements of `x` that it reads along `dimension`."""
    # Reshape the stride into a separate dimension, because a strided slice has a slow gradient.
    block_count = axis.output_size + (axis.tap_count - 1) // axis.stride
    x = pad_axis(
        x, dimension, axis.pad_before, block_count * axis.stride - axis.pad_before - axis.input_size
    )
    x = x.reshape(*x.shape[:dimension], block_count, axis.stride, *x.shape[dimension + 1 :])
    prefix = (slice(None),) * dimension
    offsets = (divmod(tap_index, axis.stride) for tap_index in range(axis.tap_count))
    return [x[(*prefix, slice(start, start + axis.output_size), phase)] for start, phase in offsets]


def extract_patches(
    x: Float[Array, "n h w c"], row_axis: WindowAxis, column_axis: WindowAxis
) -> Float[Array, "n rows columns taps*c"]:
    """Return each window of `x` as a vector, in the order of a flattened HWI kernel (im2col)."""
    geometry = row_axis.tap_count, row_axis.stride, column_axis.tap_count, column_axis.stride
    if geometry == (1, 1, 1, 1):
        return x
    x = jnp.concatenate(slice_taps(x, 2, column_axis), axis=-1)
    return jnp.concatenate(slice_taps(x, 1, row_axis), axis=-1)


def merge_blocks(
    blocks: Float[Array, "n rows block_h columns block_w c"], height: int, width: int
) -> Float[Array, "n height width c"]:
    """Merge a grid of `blocks` into images, and crop them to `height` and `width`."""
    batch_size, row_count, block_height, column_count, block_width, channel_count = blocks.shape
    return blocks.reshape(
        batch_size, row_count * block_height, column_count * block_width, channel_count
    )[:, :height, :width]
