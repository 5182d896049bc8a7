"""Small PyTorch models and defenses that `auto` was not tuned on, trained on first use."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from experiments.common.defenses import (
    Lambda,
    apply_aaa_sine,
    apply_k_winners,
    compress_jpeg,
    squeeze_features,
)
from experiments.common.torch_conversion import to_torch_images, to_torch_labels

BATCH_SIZE = 128


class ViT(nn.Module):
    """A vision transformer for 32 x 32 images, with 8 x 8 patches and two blocks."""

    def __init__(self, width=64):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, width, 8, 8)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(16, width))
        self.qkv_projections = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(2)
        )
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.GELU(),
                nn.Linear(2 * width, width),
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, x):
        x = self.patch_embedding(4 * x - 2).flatten(2).transpose(1, 2) + self.position_embedding
        for qkv_projection, mlp in zip(self.qkv_projections, self.mlps, strict=True):
            qkv = qkv_projection(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
            x = x + functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
            x = x + mlp(x)
        return self.head(x.mean(1))


def create_convnet(channel_count, image_size, create_activation):
    """Return a convnet for square images of side `image_size` with `channel_count` channels.

    It has three strided convolutions and two dense layers; `create_activation` builds each
    activation layer.
    """
    feature_count = 32 * math.ceil(image_size / 8) ** 2
    return nn.Sequential(
        Lambda(lambda x: 4 * x - 2),
        *(nn.Conv2d(channel_count, 16, 5, 2, 2), create_activation()),
        *(nn.Conv2d(16, 24, 3, 2, 1), create_activation()),
        *(nn.Conv2d(24, 32, 3, 2, 1), create_activation()),
        *(nn.Flatten(), nn.Linear(feature_count, 64), create_activation()),
        nn.Linear(64, 10),
    )


def create_saturating_mlp():
    """Return an MLP whose sigmoids saturate (Nayebi and Ganguli, arXiv 1703.09202)."""
    activation = Lambda(lambda x: torch.sigmoid(activation.gain * x))
    activation.gain = 1.0
    layers = nn.Linear(784, 128), activation, nn.Linear(128, 64), activation, nn.Linear(64, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def create_saturating_convnet():
    """Return a convnet whose tanh activations saturate, which makes it nearly binary."""
    activation = Lambda(lambda x: torch.tanh(activation.gain * x))
    activation.gain = 1.0
    return create_convnet(1, 28, lambda: activation)


def create_pgd_hook(epsilon, step_count):
    """Return a batch hook that runs Linf PGD from a random start.

    The PGD radius increases linearly to `epsilon` over the first half of training.
    """

    def perturb_batch(network, images, labels, progress):
        current_epsilon = epsilon * min(2 * progress, 1)
        step_size = 1.25 * current_epsilon / step_count**0.7
        perturbation = torch.empty_like(images).uniform_(-current_epsilon, current_epsilon)
        for _ in range(step_count):
            logits = network((images + perturbation.requires_grad_()).clamp(0, 1))
            loss = functional.cross_entropy(logits, labels)
            direction = torch.autograd.grad(loss, perturbation)[0].sign()
            perturbation = perturbation.detach() + step_size * direction
            perturbation = perturbation.clamp(-current_epsilon, current_epsilon)
        return (images + perturbation).clamp(0, 1)

    return perturb_batch


def add_gaussian_noise(network, images, labels, progress):
    """Add Gaussian noise to `images`, for training with logit squeezing (arXiv 1910.11585)."""
    return (images + 0.5 * torch.randn_like(images)).clamp(0, 1)


def update_gain(network, images, labels, progress):
    """Set the gain of a saturating network's activation to `30**progress`; return `images`."""
    network[2].gain = 30**progress
    return images


def keep_images(network, images, labels, progress):
    """Return `images` unchanged, for standard training."""
    return images


class TrainingRecipe(NamedTuple):
    """How a held-out model is built and trained.

    Attributes:
        batch_hook: Maps `(network, images, labels, progress)` to the images to train on, where
            `progress` is the completed fraction of training.
        logit_penalty: The weight of the logits' L2 norm in the loss (logit squeezing).
    """

    dataset_name: str
    create_network: Callable
    batch_hook: Callable
    epoch_count: int
    logit_penalty: float = 0


create_cifar_convnet = functools.partial(create_convnet, 3, 32)
create_mnist_convnet = functools.partial(create_convnet, 1, 28, nn.ReLU)
TRAINING_RECIPES = {
    "vit": TrainingRecipe("cifar", ViT, create_pgd_hook(4 / 255, 1), 3),
    "silu": TrainingRecipe(
        "cifar", lambda: create_cifar_convnet(nn.SiLU), create_pgd_hook(4 / 255, 1), 3
    ),
    "k-wta": TrainingRecipe(
        "cifar", lambda: create_cifar_convnet(lambda: Lambda(apply_k_winners)), keep_images, 2
    ),
    "pgd-digits": TrainingRecipe("mnist", create_mnist_convnet, create_pgd_hook(0.3, 4), 12),
    "squeezed-logits": TrainingRecipe("mnist", create_mnist_convnet, add_gaussian_noise, 15, 0.05),
    "saturating": TrainingRecipe("mnist", create_saturating_mlp, update_gain, 15),
    "steep-convnet": TrainingRecipe("mnist", create_saturating_convnet, update_gain, 10),
}
DEFENSES = {
    "feature-squeezing": lambda network: nn.Sequential(Lambda(squeeze_features), network),
    "jpeg": lambda network: nn.Sequential(Lambda(compress_jpeg), network),
    "smooth-jpeg": lambda network: nn.Sequential(
        Lambda(functools.partial(compress_jpeg, smooth_gradient=True)), network
    ),
    "aaa-sine": lambda network: nn.Sequential(network, Lambda(apply_aaa_sine)),
}


def build_model(name, training_sets, cache_directory):
    """Return the frozen model `name`, such as "silu" or, with a defense, "silu+aaa-sine".

    Load the weights from `cache_directory`. If the weights file does not exist, first train the
    model on the recipe's dataset in `training_sets`.
    """
    base_name, _, defense_name = name.partition("+")
    recipe = TRAINING_RECIPES[base_name]
    torch.manual_seed(0)
    network, weights_path = recipe.create_network(), Path(cache_directory, f"{base_name}.pt")
    if not weights_path.exists():
        _train_network(network, training_sets[recipe.dataset_name], recipe)
        weights_path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), weights_path)
    network.load_state_dict(torch.load(weights_path, weights_only=True))
    if recipe.batch_hook is update_gain:  # the gain is not in the state dict
        update_gain(network, None, None, progress=1)
    model = DEFENSES[defense_name](network) if defense_name else network
    return model.eval().requires_grad_(False)


def _train_network(network, dataset, recipe):
    images = to_torch_images(dataset.images[:]).contiguous()
    labels = to_torch_labels(dataset.labels)
    batches = [
        indices
        for _ in range(recipe.epoch_count)
        for indices in torch.randperm(len(labels)).split(BATCH_SIZE)
    ]
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for step_index, indices in enumerate(batches):
        progress = step_index / len(batches)
        logits = network(recipe.batch_hook(network, images[indices], labels[indices], progress))
        optimizer.zero_grad()
        loss = functional.cross_entropy(logits, labels[indices])
        (loss + recipe.logit_penalty * logits.norm(dim=1).mean()).backward()
        optimizer.step()
        schedule.step()
