"""ResNets with torchvision's layers and parameter names (He et al., arXiv 1512.03385)."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from jaxadv.models.layers import ACTIVATIONS, Activation, make_batch_norm, make_conv, make_linear


class BasicBlock(nnx.Module):
    """Two 3 x 3 convolutions and a shortcut."""

    expansion = 1

    def __init__(
        self, channels: int, width: int, stride: int, activation: Activation, rngs: nnx.Rngs
    ) -> None:
        self.activate = ACTIVATIONS[activation]
        self.conv1, self.bn1 = (
            make_conv(channels, width, 3, stride, rngs),
            make_batch_norm(width, rngs),
        )
        self.conv2, self.bn2 = make_conv(width, width, 3, 1, rngs), make_batch_norm(width, rngs)
        self.downsample = _make_shortcut(channels, width, stride, rngs)

    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h2 w2 width"]:
        y = self.activate(self.bn1(self.conv1(x)))
        return self.activate(self.bn2(self.conv2(y)) + _apply_layers(self.downsample, x))


class Bottleneck(nnx.Module):
    """A residual block of 1 x 1, 3 x 3 and 1 x 1 convolutions; outputs 4 * `width` channels."""

    expansion = 4

    def __init__(
        self, channels: int, width: int, stride: int, activation: Activation, rngs: nnx.Rngs
    ) -> None:
        self.activate = ACTIVATIONS[activation]
        self.conv1, self.bn1 = make_conv(channels, width, 1, 1, rngs), make_batch_norm(width, rngs)
        self.conv2, self.bn2 = (
            make_conv(width, width, 3, stride, rngs),
            make_batch_norm(width, rngs),
        )
        self.conv3, self.bn3 = (
            make_conv(width, 4 * width, 1, 1, rngs),
            make_batch_norm(4 * width, rngs),
        )
        self.downsample = _make_shortcut(channels, 4 * width, stride, rngs)

    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h2 w2 4*width"]:
        y = self.activate(self.bn1(self.conv1(x)))
        y = self.activate(self.bn2(self.conv2(y)))
        return self.activate(self.bn3(self.conv3(y)) + _apply_layers(self.downsample, x))


class ResNet(nnx.Module):
    """A ResNet (He et al., arXiv 1512.03385) for normalized, channels-last images, in Flax NNX.

    It has torchvision's layers and parameter names, and is ResNet-18 by default.

    Args:
        classes: The number of outputs.
        stem: "imagenet" is torchvision's 7 x 7 stride-2 convolution and max-pool. "cifar" is one
            3 x 3 convolution, which preserves the resolution and needs about 15 times the compute.
            "cifar-pool" is that convolution and the max-pool.
        blocks: The number of blocks in each of the four stages; (3, 4, 6, 3) is ResNet-34.
        bottleneck: Use bottleneck blocks, which turns ResNet-34 into ResNet-50.
        width: The channel count of the first stage; each later stage doubles it.
        activation: "relu" or "silu".
        channels: The number of input channels.

    Example:
        >>> from flax import nnx
        >>> network = nnx.eval_shape(lambda: ja.ResNet(100, stem="cifar", rngs=nnx.Rngs(0)))
        >>> print(network.fc.kernel.shape)
        (512, 100)
    """

    def __init__(
        self,
        classes: int = 10,
        *,
        stem: Literal["imagenet", "cifar", "cifar-pool"] = "imagenet",
        blocks: Sequence[int] = (2, 2, 2, 2),
        bottleneck: bool = False,
        width: int = 64,
        activation: Activation = "relu",
        channels: int = 3,
        rngs: nnx.Rngs,
    ) -> None:
        self.stem, self.activate = stem, ACTIVATIONS[activation]
        kernel_size, stride = {"imagenet": (7, 2), "cifar": (3, 1), "cifar-pool": (3, 1)}[stem]
        self.conv1, self.bn1 = (
            make_conv(channels, width, kernel_size, stride, rngs),
            make_batch_norm(width, rngs),
        )

        block_class = Bottleneck if bottleneck else BasicBlock
        channels, stages = width, []
        for stage_index, block_count in enumerate(blocks):
            stages.append(nnx.List[nnx.Module]())
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                stages[-1].append(
                    block_class(channels, width << stage_index, stride, activation, rngs)
                )
                channels = block_class.expansion * width << stage_index
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = make_linear(channels, classes, rngs)

    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n classes"]:
        x = self.activate(self.bn1(self.conv1(x)))
        if self.stem != "cifar":
            x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = _apply_layers(stage, x)
        return self.fc(jnp.mean(x, axis=(1, 2)))


def _make_shortcut(channels: int, width: int, stride: int, rngs: nnx.Rngs) -> nnx.List:
    if stride == 1 and channels == width:
        return nnx.List()
    return nnx.List([make_conv(channels, width, 1, stride, rngs), make_batch_norm(width, rngs)])


def _apply_layers(layers: nnx.List, x: Array) -> Array:
    for layer in layers:
        x = layer(x)
    return x
