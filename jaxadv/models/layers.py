"""Flax layers with PyTorch's padding, initialization and constants."""

from typing import Literal

from flax import nnx

Activation = Literal["relu", "silu"]
ACTIVATIONS = {"relu": nnx.relu, "silu": nnx.silu}

_HE_NORMAL = nnx.initializers.variance_scaling(2.0, "fan_out", "normal")
_UNIFORM = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def make_conv(
    in_channels: int, out_channels: int, kernel_size: int, stride: int, rngs: nnx.Rngs
) -> nnx.Conv:
    """Return a `kernel_size` x `kernel_size` convolution from `in_channels` to `out_channels`.

    The padding is explicit and symmetric, because "SAME" is asymmetric if `stride` is 2.
    """
    return nnx.Conv(
        in_channels,
        out_channels,
        (kernel_size, kernel_size),
        stride,
        padding=kernel_size // 2,
        use_bias=False,
        kernel_init=_HE_NORMAL,
        rngs=rngs,
    )


def make_linear(in_features: int, out_features: int, rngs: nnx.Rngs) -> nnx.Linear:
    """Return an `in_features` x `out_features` linear layer with PyTorch's kernel initializer."""
    return nnx.Linear(in_features, out_features, kernel_init=_UNIFORM, rngs=rngs)


def make_batch_norm(channel_count: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    """Return a batch norm layer for `channel_count` channels, with PyTorch's defaults.

    PyTorch's momentum of 0.1 is 0.9 in Flax.
    """
    return nnx.BatchNorm(channel_count, momentum=0.9, epsilon=1e-5, rngs=rngs)
