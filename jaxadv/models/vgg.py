"""VGG-16 with timm's parameter names (Simonyan and Zisserman, arXiv 1409.1556)."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from jaxadv.fingerprint import set_stored_name

STAGE_WIDTHS = ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3)
HIDDEN_WIDTH = 4096


class VGG16(nnx.Module):
    """VGG-16 over normalized, channels-last images of at least 224 x 224."""

    def __init__(self, classes: int = 1000, *, rngs: nnx.Rngs) -> None:
        # Include activations and pooling layers, so that the indices match PyTorch's layer names.
        self.features, channels = nnx.List[Any](), 3
        for widths in STAGE_WIDTHS:
            for width in widths:
                self.features.append(nnx.Conv(channels, width, (3, 3), padding=1, rngs=rngs))
                self.features.append(nnx.relu)
                channels = width
            self.features.append(_apply_max_pool)
        self.pre_logits = nnx.Dict(
            fc1=nnx.Conv(channels, HIDDEN_WIDTH, (7, 7), padding="VALID", rngs=rngs),
            fc2=nnx.Conv(HIDDEN_WIDTH, HIDDEN_WIDTH, (1, 1), rngs=rngs),
        )
        self.head = nnx.Dict(fc=nnx.Linear(HIDDEN_WIDTH, classes, rngs=rngs))

    def __call__(self, x: Float[Array, "n h w 3"]) -> Float[Array, "n classes"]:
        for layer in self.features:
            x = layer(x)
        x = nnx.relu(self.pre_logits["fc2"](nnx.relu(self.pre_logits["fc1"](x))))
        return self.head["fc"](jnp.mean(x, axis=(1, 2)))


@set_stored_name("_halve")
def _apply_max_pool(x: Array) -> Array:
    """Apply 2 x 2 max pooling with stride 2 to `x`."""
    return nnx.max_pool(x, (2, 2), (2, 2))
