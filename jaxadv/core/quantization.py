"""8-bit quantization: the 256 gray levels that an image file can store."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Num

MAX_GRAY_LEVEL = 255
# The rounding tolerance in gray levels; in float32, (8 / 255) * 255 can be slightly less than 8.
LEVEL_TOLERANCE = 1e-4
# The maximum distance from an integer gray level at which a float pixel counts as quantized.
GRID_TOLERANCE = 1e-3

# The rounding mode. "fitted" rescales a perturbation so that rounding preserves its norm. "floor",
# "nearest" and "toward" (toward the clean image) are equations 12 to 14 of the EPGD paper.
Rounding = Literal["fitted", "floor", "nearest", "toward"]


def round_levels(levels: Float[Array, "..."], rounding: Rounding) -> Float[Array, "..."]:
    """Round `levels`, a perturbation in units of gray levels, to integers by `rounding`."""
    if rounding == "floor":
        return jnp.floor(levels + LEVEL_TOLERANCE)
    if rounding == "toward":
        return jnp.sign(levels) * jnp.floor(jnp.abs(levels) + LEVEL_TOLERANCE)
    return jnp.floor(levels + 0.5)


def from_levels(levels: Num[Array, "..."]) -> Float[Array, "..."]:
    """Return `levels / 255`, bit-identical to a decoded image file. This is not differentiable."""
    # Use a lookup table, because XLA compiles the division to a multiplication by 1/255, whose
    # result differs in the last bit.
    table = jnp.asarray(
        np.arange(MAX_GRAY_LEVEL + 1, dtype=np.float32) / np.float32(MAX_GRAY_LEVEL)
    )
    return table.at[levels.astype(jnp.int32)].get(mode="clip", wrap_negative_indices=False)
