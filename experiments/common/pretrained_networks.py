"""Small third-party CIFAR-10 networks, in JAX and in PyTorch.

Each architecture is defined once, as a function of the layer operations of either framework.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxadv as ja
from experiments.common.weights import load_weights


def apply_cnn_a(ops, x):
    """Return the logits of CNN-A (two convolutions, two dense layers) for `x`, using `ops`."""
    for name in ("0", "2"):
        x = ops.relu(ops.apply_conv(x, name, stride=2))
    return ops.apply_linear(ops.relu(ops.apply_linear(ops.flatten_features(x), "5")), "7")


def apply_resnet2b(ops, x):
    """Return the logits of ResNet-2B (two residual blocks, no batch norm) for `x`, using `ops`."""
    x = ops.relu(ops.apply_conv(x, "conv1", stride=2))
    for block, stride in (("layer1.0", 2), ("layer1.1", 1)):
        residual = ops.apply_conv(
            ops.relu(ops.apply_conv(x, f"{block}.conv1", stride)), f"{block}.conv2"
        )
        x = ops.relu(residual + (ops.apply_conv(x, f"{block}.shortcut.0", 2) if stride == 2 else x))
    return ops.apply_linear(
        ops.relu(ops.apply_linear(ops.flatten_features(x), "linear1")), "linear2"
    )


def apply_resnet20(ops, x):
    """Return the logits of He et al.'s ResNet-20 for the images `x`, using the operations `ops`.

    The shortcut connections subsample and pad channels.
    """
    x = ops.relu(ops.apply_batch_norm(ops.apply_conv(x, "conv1"), "bn1"))
    for stage_index, block_index in np.ndindex(3, 3):
        block = f"layer{stage_index + 1}.{block_index}"
        stride = 2 if stage_index and not block_index else 1
        residual = ops.relu(
            ops.apply_batch_norm(ops.apply_conv(x, f"{block}.conv1", stride), f"{block}.bn1")
        )
        residual = ops.apply_batch_norm(ops.apply_conv(residual, f"{block}.conv2"), f"{block}.bn2")
        x = ops.relu(residual + (ops.subsample_and_pad(x, 4 << stage_index) if stride == 2 else x))
    return ops.apply_linear(ops.apply_global_avg_pool(x), "linear")


CNN_A = apply_cnn_a, np.array([125.3, 123.0, 113.9]) / 255, np.array([63.0, 62.1, 66.7]) / 255
# Each network's architecture, and the mean and standard deviation that normalize its input.
NETWORKS = {
    "cnn_a_adv": CNN_A,
    "cnn_a_adv4": CNN_A,
    "resnet2b": (apply_resnet2b, (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "resnet20": (apply_resnet20, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


@dataclasses.dataclass
class JaxOps:
    """Layer operations in JAX on channels-last inputs, with the names of the PyTorch functions."""

    weights: dict
    relu = staticmethod(jax.nn.relu)

    def apply_conv(self, x, name, stride=1):
        kernel = self.weights[f"{name}.weight"]
        padding = [(min(kernel.shape[2] - 1, 1),) * 2] * 2
        layout = ("NHWC", "OIHW", "NHWC")
        y = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)
        return y + self.weights.get(f"{name}.bias", 0)

    def apply_linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def apply_batch_norm(self, x, name):
        mean, variance, scale, bias = get_batch_norm_weights(self.weights, name)
        return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias

    def flatten_features(self, x):
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)

    def subsample_and_pad(self, x, padding):
        return jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(padding, padding)])

    def apply_global_avg_pool(self, x):
        return x.mean(axis=(1, 2))


def get_batch_norm_weights(weights, name):
    """Return the mean, variance, scale and bias of the batch norm layer `name`."""
    return (weights[f"{name}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))


def load_jax_model(models_directory, name):
    """Return a `ja.Model` for `name`, a key of `NETWORKS` or a name for `ja.load_model`."""
    if name not in NETWORKS:
        return ja.load_model(name)
    apply_network, mean, std = NETWORKS[name]

    def compute_logits(weights, images):
        return apply_network(JaxOps(weights), (images - np.float32(mean)) / np.float32(std))

    return ja.Model(compute_logits, jax.device_put(load_weights(models_directory, name)))


def load_torch_model(models_directory, name):
    """Return `name`, a key of `NETWORKS` or a bundled ResNet-18, as a PyTorch module.

    The module uses `channels_last` format, which is faster than NCHW for these networks.
    """
    # Imported here so that `load_jax_model` does not require PyTorch.
    import torch
    from torch.nn import functional

    from experiments.common.torch_conversion import add_normalization, to_torch_resnet18

    if name not in NETWORKS:
        return to_torch_resnet18(ja.load_model(name))
    apply_network, mean, std = NETWORKS[name]
    arrays = load_weights(models_directory, name)
    weights = {key: torch.tensor(array) for key, array in arrays.items()}
    for key, tensor in weights.items():
        if tensor.ndim == 4:
            weights[key] = tensor.contiguous(memory_format=torch.channels_last)

    class TorchNetwork(torch.nn.Module):
        relu = staticmethod(torch.relu)

        def forward(self, x):
            return apply_network(self, x)

        def apply_conv(self, x, name, stride=1):
            kernel, bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
            return functional.conv2d(x, kernel, bias, stride, min(kernel.shape[2] - 1, 1))

        def apply_linear(self, x, name):
            return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

        def apply_batch_norm(self, x, name):
            return functional.batch_norm(x, *get_batch_norm_weights(weights, name))

        def flatten_features(self, x):
            return x.flatten(1)

        def subsample_and_pad(self, x, padding):
            return functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, padding, padding))

        def apply_global_avg_pool(self, x):
            return x.mean(dim=(2, 3))

    return add_normalization(TorchNetwork(), list(map(float, mean)), list(map(float, std)))
