"""The gradient-masking panel: PyTorch models on which plain gradient attacks overstate robustness.

Each `build_*` function works as `python -m jaxadv evaluate --model FILE:FUNCTION` from the
repository root, with the directory of the weights in the environment variable EXPERIMENT_MODELS.
"""

import functools
import os
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from experiments.common.defenses import (
    DifferentiableJpeg,
    Lambda,
    apply_aaa_linear,
    reduce_bit_depth,
)
from experiments.common.weights import DEFAULT_MODELS_DIRECTORY, MODELS_VARIABLE, load_weights


class PanelCase(NamedTuple):
    """A model and a threat, evaluated on the first `image_count` test images.

    Attributes:
        norm: The value of `--norm`.
        epsilon: The value of `--eps`.
        best_known_count: The robust points left by the union of reference attacks on continuous
            pixels, before `auto` was tuned on the panel; an upper bound. Depending on the case,
            these were APGD, Square, Sparse-RS, FMN, DDN, PDPGD, sigma-zero and an earlier `auto`.
            For AAA, rounding and JPEG they attacked the undefended network or used BPDA, and each
            adversarial example was verified on the defended model.
    """

    model_name: str
    norm: str
    epsilon: str
    image_count: int
    best_known_count: int

    @property
    def name(self):
        """The key of this case in the result files."""
        return f"{self.model_name} {self.norm} {self.epsilon}"


PANEL_CASES = [
    PanelCase("mnist_fast", "l0", "10", image_count=100, best_known_count=2),
    PanelCase("mnist_fast", "l1", "10", image_count=100, best_known_count=1),
    PanelCase("mnist_fast", "l2", "2", image_count=100, best_known_count=4),
    PanelCase("mnist_fast", "linf", "0.3", image_count=200, best_known_count=166),
    PanelCase("mnist_trades", "l0", "10", image_count=100, best_known_count=5),
    PanelCase("mnist_trades", "l2", "2", image_count=100, best_known_count=17),
    PanelCase("mnist_aaa", "linf", "0.3", image_count=100, best_known_count=82),
    PanelCase("cifar_aaa", "linf", "8/255", image_count=100, best_known_count=7),
    PanelCase("cifar_aaa", "linf", "2/255", image_count=100, best_known_count=47),
    PanelCase("cifar_round", "linf", "2/255", image_count=100, best_known_count=48),
    PanelCase("cifar_fake_quant", "linf", "2/255", image_count=100, best_known_count=47),
    PanelCase("cifar_jpeg", "linf", "2/255", image_count=100, best_known_count=47),
]


class TradesCnn(nn.Module):
    """The MNIST network of TRADES (Zhang et al.), with the layer names of its checkpoint."""

    def __init__(self):
        super().__init__()
        channel_pairs = [(1, 32), (32, 32), (32, 64), (64, 64)]
        feature_pairs = [(64 * 4 * 4, 200), (200, 200), (200, 10)]
        self.feature_extractor = nn.ModuleDict(
            {f"conv{index}": nn.Conv2d(*pair, 3) for index, pair in enumerate(channel_pairs, 1)}
        )
        self.classifier = nn.ModuleDict(
            {f"fc{index}": nn.Linear(*pair) for index, pair in enumerate(feature_pairs, 1)}
        )

    def forward(self, x):
        for index, convolution in enumerate(self.feature_extractor.values()):
            x = functional.relu(convolution(x))
            if index % 2:
                x = functional.max_pool2d(x, 2)
        x = functional.relu(self.classifier.fc1(x.flatten(1)))
        return self.classifier.fc3(functional.relu(self.classifier.fc2(x)))


def build_mnist_fast():
    """Return the MNIST network that Wong et al. trained with FGSM."""
    return _load_pretrained(_create_cnn_a(channel_count=1, image_size=28), "mnist_fast")


def build_mnist_trades():
    """Return the MNIST network that Zhang et al. trained with TRADES."""
    return _load_pretrained(TradesCnn(), "mnist_trades")


def build_mnist_aaa():
    """Return `mnist_fast` with AAA on its logits, which leaves its true robustness unchanged."""
    return nn.Sequential(build_mnist_fast(), Lambda(apply_aaa_linear))


def build_cifar(activations=None):
    """Return `cnn_a_adv` for images in [0, 1], with its three ReLUs replaced by `activations`."""
    mean = torch.tensor([125.3, 123.0, 113.9])[:, None, None] / 255
    std = torch.tensor([63.0, 62.1, 66.7])[:, None, None] / 255
    network = _create_cnn_a(channel_count=3, image_size=32, activations=activations)
    normalization = Lambda(lambda images: (images - mean) / std)
    return nn.Sequential(normalization, _load_pretrained(network, "cnn_a_adv"))


def build_cifar_aaa():
    """Return `cnn_a_adv` with AAA on its logits, which leaves its true robustness unchanged."""
    return nn.Sequential(build_cifar(), Lambda(apply_aaa_linear))


def build_cifar_round():
    """Return `cnn_a_adv` with its input rounded to 5 bits, which has a zero gradient."""
    return nn.Sequential(Lambda(functools.partial(reduce_bit_depth, bit_count=5)), build_cifar())


def build_cifar_fake_quant():
    """Return `cnn_a_adv` with 8-bit activations and PyTorch's straight-through gradient."""
    return build_cifar([_create_quantized_relu(scale) for scale in (0.0125, 0.02, 0.25)])


def build_cifar_jpeg():
    """Return `cnn_a_adv` with differentiable JPEG compression of its input."""
    return nn.Sequential(DifferentiableJpeg(), build_cifar())


def format_model_option(model_name):
    """Return the value of `--model` that loads the panel model `model_name`."""
    return f"{__file__}:build_{model_name}"


def _create_cnn_a(channel_count, image_size, activations=None):
    """Return CNN-A for square images of side `image_size` with `channel_count` channels.

    Its two convolutions and two dense layers have the checkpoints' layer indices. The three
    `activations` default to ReLUs.
    """
    activations = activations or [nn.ReLU() for _ in range(3)]
    return nn.Sequential(
        nn.Conv2d(channel_count, 16, kernel_size=4, stride=2, padding=1),
        activations[0],
        nn.Conv2d(16, 32, kernel_size=4, stride=2, padding=1),
        activations[1],
        nn.Flatten(),
        nn.Linear(32 * (image_size // 4) ** 2, 100),
        activations[2],
        nn.Linear(100, 10),
    )


def _create_quantized_relu(scale):
    """Return a layer that rounds to multiples of `scale`, clamped to the levels 0 to 255."""
    return Lambda(lambda x: torch.fake_quantize_per_tensor_affine(x, scale, 0, 0, 255))


def _load_pretrained(network, weights_name):
    """Return `network` with the weights `weights_name`, frozen and in eval mode."""
    weights = load_weights(os.environ.get(MODELS_VARIABLE, DEFAULT_MODELS_DIRECTORY), weights_name)
    network.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
    return network.requires_grad_(False).eval()
