"""A CIFAR-10 WideResNet in plain PyTorch, with the layer names of `ja.WideResNet`."""

from torch import nn


class PreActivationBlock(nn.Module):
    """A residual block with batch norm and the activation before each convolution."""

    def __init__(self, in_channels, out_channels, stride, activation):
        super().__init__()
        self.activation = activation
        self.bn1, self.bn2 = nn.BatchNorm2d(in_channels), nn.BatchNorm2d(out_channels)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        is_same_shape = in_channels == out_channels and stride == 1
        self.shortcut = (
            None if is_same_shape else nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        )

    def forward(self, x):
        y = self.activation(self.bn1(x))
        shortcut = self.shortcut(y) if self.shortcut else x
        return self.conv2(self.activation(self.bn2(self.conv1(y)))) + shortcut


class WideResNet(nn.Module):
    """The PyTorch equivalent of `ja.WideResNet`; `stride` is the stride of the stem convolution."""

    def __init__(self, depth, widen_factor, stride=1, activation=nn.ReLU):
        super().__init__()
        self.activation, self.blocks = activation(inplace=True), nn.Sequential()
        in_channels = 16 * stride
        self.conv1 = nn.Conv2d(3, in_channels, 3, stride, 1, bias=False)
        for stage_index in range(3):
            for block_index in range((depth - 4) // 6):
                out_channels = 16 * widen_factor << stage_index
                block_stride = 2 if stage_index > 0 and block_index == 0 else 1
                self.blocks.append(
                    PreActivationBlock(in_channels, out_channels, block_stride, self.activation)
                )
                in_channels = out_channels
        self.bn, self.fc = nn.BatchNorm2d(in_channels), nn.Linear(in_channels, 10)

    def forward(self, x):
        return self.fc(self.activation(self.bn(self.blocks(self.conv1(x)))).mean((2, 3)))
