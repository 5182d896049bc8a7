"""The adversarial patch threat model."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxadv.core.array_ops import Pixels
from jaxadv.core.norms.patch_norm import PATCH_NORM, find_bounding_box
from jaxadv.core.region import Region
from jaxadv.core.threat import Threat
from jaxadv.core.validation import is_traced
from jaxadv.errors import InputError


class Patch(Threat):
    """The patch threat model: any content in one `radius` x `radius` square, at any position.

    `radius` is the side length in pixels: one number, or one per image. `mask` selects the pixels
    that a patch may cover. `Result.parameters` contains the top row and left column of the square.
    See `Threat` for the other arguments.

    Example:
        >>> result = ja.attack(ja.patch_search(), model, images, labels, ja.Patch(2))
        >>> print(result.success, result.distance)
        [ True False] [ 2. inf]
    """

    norm = PATCH_NORM
    default_radius = 5.0
    parameter_names = ("top", "left")

    def checked(self, shape: tuple[int, ...]) -> Self:
        threat = super().checked(shape)
        sides = threat.radius
        if sides.shape[1:] != (1, 1, 1):
            raise InputError(
                f"`Patch.radius` has shape {sides.shape}, which varies by pixel; pass a scalar, or "
                "one side length per image."
            )
        if np.isinf(self.bounds).any():
            raise InputError(
                f"`Patch` requires finite `bounds`, but got bounds={self.bounds}; pass finite "
                "bounds."
            )
        if is_traced(sides):
            return threat
        is_invalid = (sides != np.floor(sides)) | (sides > min(shape[1:3]))
        if is_invalid.any():
            side = sides[is_invalid][0]
            reason = (
                f"does not fit images of {shape[1]} x {shape[2]}"
                if side > min(shape[1:3])
                else "is not an integer"
            )
            raise InputError(
                f"`Patch.radius` (the side length) is {side:g}, which {reason}; pass an integer "
                f"number of pixels, at most {min(shape[1:3])}."
            )
        return threat

    def around(self, image: Float[Array, "h w c"], row: Int[Array, ""]) -> Region:
        region = super().around(image, row)
        return _PatchRegion(**vars(region)).replace(
            norm=dataclasses.replace(PATCH_NORM, shape=image.shape)
        )


class _PatchRegion(Region):
    def get_parameters(self, point: Pixels) -> Float[Array, " 2"]:
        """Return the top row and left column of a square that covers the changes in `point`."""
        max_corner = jnp.array(self.image.shape[:2]) - self.radius
        return jnp.minimum(find_bounding_box(point - self.image)[0], max_corner).astype(jnp.float32)
