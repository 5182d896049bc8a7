"""Pre-activation ResNets: batch norm and activation precede each convolution."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from jaxadv.errors import InputError
from jaxadv.models.layers import ACTIVATIONS, Activation, make_batch_norm, make_conv, make_linear


class Block(nnx.Module):
    """Two 3 x 3 convolutions and a shortcut, with no activation after the residual sum."""

    def __init__(
        self, channels: int, width: int, stride: int, activation: Activation, rngs: nnx.Rngs
    ) -> None:
        self.activate = ACTIVATIONS[activation]
        self.bn1, self.conv1 = (
            make_batch_norm(channels, rngs),
            make_conv(channels, width, 3, stride, rngs),
        )
        self.bn2, self.conv2 = make_batch_norm(width, rngs), make_conv(width, width, 3, 1, rngs)
        has_same_shape = stride == 1 and channels == width
        self.shortcut = None if has_same_shape else make_conv(channels, width, 1, stride, rngs)

    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h2 w2 width"]:
        y = self.activate(self.bn1(x))
        shortcut = x if self.shortcut is None else self.shortcut(y)
        return self.conv2(self.activate(self.bn2(self.conv1(y)))) + shortcut


class _PreActivationNetwork(nnx.Module):
    """A network with a 3 x 3 stem and one stage per (width, block count) pair in `stages`.

    Each stage after the first halves the resolution.
    """

    def __init__(
        self,
        classes: int,
        channels: int,
        stem_width: int,
        stem_stride: int,
        stages: Sequence[tuple[int, int]],
        activation: Activation,
        rngs: nnx.Rngs,
    ) -> None:
        self.activate = ACTIVATIONS[activation]
        self.conv1, channels = make_conv(channels, stem_width, 3, stem_stride, rngs), stem_width
        self.blocks = nnx.List[Block]()
        for stage_index, (width, block_count) in enumerate(stages):
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                self.blocks.append(Block(channels, width, stride, activation, rngs))
                channels = width
        self.bn, self.fc = make_batch_norm(channels, rngs), make_linear(channels, classes, rngs)

    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n classes"]:
        x = self.conv1(x)
        for block in self.blocks:
            x = block(x)
        return self.fc(jnp.mean(self.activate(self.bn(x)), axis=(1, 2)))


class PreActResNet(_PreActivationNetwork):
    """A pre-activation ResNet (He et al., arXiv 1603.05027) for small images, in Flax NNX.

    By default it is the PreAct ResNet-18 of adversarial training (Rice et al., arXiv 2002.11569).

    Args:
        classes: The number of outputs.
        blocks: The number of blocks in each stage.
        width: The channel count of the first stage; each later stage doubles it.
        activation: "relu" or "silu".
        channels: The number of input channels.

    Example:
        >>> from flax import nnx
        >>> network = nnx.eval_shape(lambda: ja.PreActResNet(rngs=nnx.Rngs(0)))
        >>> print(sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param))))
        11172170
    """

    def __init__(
        self,
        classes: int = 10,
        *,
        blocks: Sequence[int] = (2, 2, 2, 2),
        width: int = 64,
        activation: Activation = "relu",
        channels: int = 3,
        rngs: nnx.Rngs,
    ) -> None:
        stages = [
            (width << stage_index, block_count) for stage_index, block_count in enumerate(blocks)
        ]
        super().__init__(classes, channels, width, 1, stages, activation, rngs)


class WideResNet(_PreActivationNetwork):
    """A WideResNet (Zagoruyko and Komodakis, arXiv 1605.07146), in Flax NNX; WRN-28-10 by default.

    Args:
        classes: The number of outputs.
        depth: The number of layers: 10, 16, 22, 28, 34, ...
        widen: The widening factor, which multiplies the stage widths 16, 32 and 64.
        stride: The stride of the first convolution, which has 16 * `stride` channels. Stride 2
            needs 25% of the FLOPs of stride 1, with nearly the same parameter count.
        activation: "relu" or "silu".
        channels: The number of input channels.

    Example:
        >>> from flax import nnx
        >>> network = nnx.eval_shape(lambda: ja.WideResNet(rngs=nnx.Rngs(0)))
        >>> print(sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param))))
        36479194
    """

    def __init__(
        self,
        classes: int = 10,
        *,
        depth: int = 28,
        widen: int = 10,
        stride: int = 1,
        activation: Activation = "relu",
        channels: int = 3,
        rngs: nnx.Rngs,
    ) -> None:
        if depth < 10 or depth % 6 != 4:
            raise InputError(f"WideResNet `depth` must be 10, 16, 22, 28, 34, ..., not {depth}.")
        stages = [(16 * widen << stage_index, (depth - 4) // 6) for stage_index in range(3)]
        super().__init__(classes, channels, 16 * stride, stride, stages, activation, rngs)
