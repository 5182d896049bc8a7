"""Inception V3 with timm's parameter names (Szegedy et al., arXiv 1512.00567)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float


class ConvSpec(NamedTuple):
    """The specification of a convolution followed by batch norm and ReLU."""

    name: str
    out_channels: int
    kernel_size: tuple[int, int] = (1, 1)
    stride: int = 1
    is_unpadded: bool = False


# A branch is a sequence of convolutions, pooling functions, and lists of parallel convolutions.
Branch = Sequence[ConvSpec | Callable[[Array], Array] | list[ConvSpec]]


def _apply_average_pool(x: Array) -> Array:
    return nnx.avg_pool(x, (3, 3), padding="SAME")


def _apply_max_pool(x: Array) -> Array:
    return nnx.max_pool(x, (3, 3), (2, 2))


def _make_conv_sequence(prefix: str, *arguments: tuple) -> list[ConvSpec]:
    return [ConvSpec(f"{prefix}_{index}", *values) for index, values in enumerate(arguments, 1)]


def _make_block_a(pool_channels: int) -> list[Branch]:
    return [
        [ConvSpec("branch1x1", 64)],
        _make_conv_sequence("branch5x5", (48,), (64, (5, 5))),
        _make_conv_sequence("branch3x3dbl", (64,), (96, (3, 3)), (96, (3, 3))),
        [_apply_average_pool, ConvSpec("branch_pool", pool_channels)],
    ]


def _make_block_c(inner_channels: int) -> list[Branch]:
    vertical, horizontal = (inner_channels, (7, 1)), (inner_channels, (1, 7))
    return [
        [ConvSpec("branch1x1", 192)],
        _make_conv_sequence("branch7x7", (inner_channels,), horizontal, (192, (7, 1))),
        _make_conv_sequence(
            "branch7x7dbl", (inner_channels,), vertical, horizontal, vertical, (192, (1, 7))
        ),
        [_apply_average_pool, ConvSpec("branch_pool", 192)],
    ]


def _make_parallel_convs(name: str) -> list[ConvSpec]:
    return [ConvSpec(f"{name}a", 384, (1, 3)), ConvSpec(f"{name}b", 384, (3, 1))]


_DOWNSAMPLING_ARGUMENTS = (3, 3), 2, True  # kernel_size, stride, is_unpadded
_STEM: Branch = [
    ConvSpec("Conv2d_1a_3x3", 32, *_DOWNSAMPLING_ARGUMENTS),
    ConvSpec("Conv2d_2a_3x3", 32, (3, 3), is_unpadded=True),
    ConvSpec("Conv2d_2b_3x3", 64, (3, 3)),
    _apply_max_pool,
    ConvSpec("Conv2d_3b_1x1", 80),
    ConvSpec("Conv2d_4a_3x3", 192, (3, 3), is_unpadded=True),
    _apply_max_pool,
]
_BLOCK_B: list[Branch] = [
    [ConvSpec("branch3x3", 384, *_DOWNSAMPLING_ARGUMENTS)],
    _make_conv_sequence("branch3x3dbl", (64,), (96, (3, 3)), (96, *_DOWNSAMPLING_ARGUMENTS)),
    [_apply_max_pool],
]
_BLOCK_D: list[Branch] = [
    _make_conv_sequence("branch3x3", (192,), (320, *_DOWNSAMPLING_ARGUMENTS)),
    _make_conv_sequence(
        "branch7x7x3", (192,), (192, (1, 7)), (192, (7, 1)), (192, *_DOWNSAMPLING_ARGUMENTS)
    ),
    [_apply_max_pool],
]
_BLOCK_E: list[Branch] = [
    [ConvSpec("branch1x1", 320)],
    [ConvSpec("branch3x3_1", 384), _make_parallel_convs("branch3x3_2")],
    [
        *_make_conv_sequence("branch3x3dbl", (448,), (384, (3, 3))),
        _make_parallel_convs("branch3x3dbl_3"),
    ],
    [_apply_average_pool, ConvSpec("branch_pool", 192)],
]
_BLOCKS = {
    "Mixed_5b": _make_block_a(32),
    "Mixed_5c": _make_block_a(64),
    "Mixed_5d": _make_block_a(64),
    "Mixed_6a": _BLOCK_B,
    "Mixed_6b": _make_block_c(128),
    "Mixed_6c": _make_block_c(160),
    "Mixed_6d": _make_block_c(160),
    "Mixed_6e": _make_block_c(192),
    "Mixed_7a": _BLOCK_D,
    "Mixed_7b": _BLOCK_E,
    "Mixed_7c": _BLOCK_E,
}


class InceptionV3(nnx.Module):
    """Inception V3 over normalized, channels-last images, without the auxiliary head."""

    def __init__(self, classes: int = 1000, *, rngs: nnx.Rngs) -> None:
        channels = _add_branch(self, _STEM, 3, rngs)
        for name, branches in _BLOCKS.items():
            block = nnx.Module()
            channels = sum(_add_branch(block, branch, channels, rngs) for branch in branches)
            setattr(self, name, block)
        self.fc = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, x: Float[Array, "n h w 3"]) -> Float[Array, "n classes"]:
        x = _apply_branch(self, _STEM, x)
        for name, branches in _BLOCKS.items():
            x = jnp.concatenate(
                [_apply_branch(getattr(self, name), branch, x) for branch in branches], axis=-1
            )
        return self.fc(jnp.mean(x, axis=(1, 2)))


def _add_branch(parent: nnx.Module, branch: Branch, channels: int, rngs: nnx.Rngs) -> int:
    """Add the layers of `branch` to `parent`, and return the output channel count."""
    for element in branch:
        if isinstance(element, list):
            channels = sum(_add_branch(parent, [spec], channels, rngs) for spec in element)
        elif isinstance(element, ConvSpec):
            name, out_channels, kernel_size, stride, is_unpadded = element
            padding = "VALID" if is_unpadded else "SAME"
            conv = nnx.Conv(
                channels,
                out_channels,
                kernel_size,
                stride,
                padding=padding,
                use_bias=False,
                rngs=rngs,
            )
            batch_norm = nnx.BatchNorm(out_channels, momentum=0.9, epsilon=1e-3, rngs=rngs)
            setattr(parent, name, nnx.Dict(conv=conv, bn=batch_norm))
            channels = out_channels
    return channels


def _apply_branch(parent: nnx.Module, branch: Branch, x: Array) -> Array:
    for element in branch:
        if isinstance(element, list):
            x = jnp.concatenate([_apply_branch(parent, [spec], x) for spec in element], axis=-1)
        elif isinstance(element, ConvSpec):
            layers = getattr(parent, element.name)
            x = nnx.relu(layers["bn"](layers["conv"](x)))
        else:
            x = element(x)
    return x
