"""Convert jaxadv's models and images to PyTorch, for the baselines."""

import numpy as np
import torch
import torchvision
from flax import nnx

TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def to_torch_resnet18(model):
    """Return torchvision's ResNet-18 with the weights and normalization of jaxadv's `model`."""
    return to_torch_module(model, torchvision.models.resnet18(num_classes=len(model.class_names)))


def to_torch_module(model, network):
    """Return `network` with the weights and normalization of `model`; layer names must match."""
    state_dict = {}
    for (*layer_path, name), variable in nnx.to_flat_state(model.params["network"]):
        array = np.asarray(variable[...])
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        key = ".".join([*map(str, layer_path), TORCH_NAMES.get(name, name)])
        state_dict[key] = torch.tensor(array)
    network.load_state_dict(state_dict)
    mean, std = (model.params[name][...].tolist() for name in ("mean", "std"))
    return add_normalization(network, mean, std)


def load_timm_model(name):
    """Return the pretrained timm model with hub name `name`, for images in [0, 1]."""
    import timm  # imported lazily, because only the ImageNet experiments require timm

    network = timm.create_model(f"hf-hub:{name}", pretrained=True)
    return add_normalization(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])


def add_normalization(network, mean, std):
    """Wrap `network` in a frozen `NormalizedNetwork`, in eval mode and `channels_last` format."""
    module = NormalizedNetwork(network, mean, std).eval().requires_grad_(False)
    return module.to(memory_format=torch.channels_last)


class NormalizedNetwork(torch.nn.Module):
    """A wrapper that normalizes the input of `network` and converts it to `channels_last`."""

    def __init__(self, network, mean, std):
        super().__init__()
        self.network = network
        self.mean, self.std = (torch.tensor(values)[:, None, None] for values in (mean, std))

    def forward(self, images):
        normalized_images = (images - self.mean) / self.std
        return self.network(normalized_images.contiguous(memory_format=torch.channels_last))


class PassCounter(torch.nn.Module):
    """A wrapper that counts the forward and backward passes of `network`, one per image."""

    def __init__(self, network):
        super().__init__()
        self.network, self.pass_counts = network, {"forward_passes": 0, "backward_passes": 0}

    def forward(self, images):
        logits = self.network(images)
        self._add_passes("forward_passes", logits)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: self._add_passes("backward_passes", gradient))
        return logits

    def _add_passes(self, key, batch):
        self.pass_counts[key] += len(batch)


def to_torch_images(images):
    """Return NHWC `images`, uint8 or float, as an NCHW float tensor; uint8 is divided by 255."""
    images = torch.tensor(np.asarray(images)).permute(0, 3, 1, 2)
    return images / 255 if images.dtype == torch.uint8 else images


def to_torch_labels(labels):
    """Return `labels` as an int64 tensor."""
    return torch.tensor(labels).long()


def to_torch_batches(dataset, batch_size):
    """Return `dataset` as a list of (images, labels) tensors of `batch_size`."""
    images, labels = to_torch_images(dataset.images), to_torch_labels(dataset.labels)
    return list(zip(images.split(batch_size), labels.split(batch_size), strict=True))
