"""A step of PGD adversarial training in plain PyTorch, as a baseline."""

import torch
import torchvision
from torch.nn.functional import cross_entropy

from experiments.common.wide_resnet import WideResNet
from jaxadv.benchmark.torch_baseline import LAYOUTS


def create_network(architecture):
    """Return a network for a `ja.Recipe`'s `architecture`: "resnet18" or "wrn-DEPTH-WIDTH"."""
    if architecture == "resnet18":
        return torchvision.models.resnet18(num_classes=10)
    return WideResNet(*map(int, architecture.split("-")[1:]))


def create_torch_step(recipe, images, labels, layout, device):
    """Return a function that runs one training step on uint8 `images`, and the parameter count."""
    network = create_network(recipe.architecture).to(device, memory_format=LAYOUTS[layout])
    optimizer = torch.optim.AdamW(network.parameters(), recipe.learning_rate, fused=True)
    clean_images = (torch.tensor(images, device=device).permute(0, 3, 1, 2) / 255).contiguous(
        memory_format=LAYOUTS[layout]
    )
    labels, epsilon = torch.tensor(labels, device=device).long(), recipe.radius

    def run_step():
        network.eval().requires_grad_(False)
        lower, upper = (clean_images - epsilon).clamp(min=0), (clean_images + epsilon).clamp(max=1)
        noise = torch.empty_like(clean_images).uniform_(-epsilon, epsilon)
        iterate = (clean_images + noise).clamp(lower, upper)
        for _ in range(recipe.attack_steps):
            loss = cross_entropy(network(iterate.requires_grad_()), labels)
            (gradient,) = torch.autograd.grad(loss, iterate)
            iterate = (iterate.detach() + epsilon / 4 * gradient.sign()).clamp(lower, upper)
        network.train().requires_grad_(True)
        optimizer.zero_grad()
        loss = cross_entropy(network(iterate), labels, label_smoothing=recipe.label_smoothing)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step, sum(parameter.numel() for parameter in network.parameters())
