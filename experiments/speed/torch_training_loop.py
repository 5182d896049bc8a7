"""Compare `ja.perturb` with torchattacks in the adversarial training loop of a PyTorch module.

The script measures CPU time, so pin it to one core, for example with `taskset -c 0`.
"""

import statistics
import time

import numpy as np
import torch
import torchattacks
from torch import nn

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.results import save_row
from experiments.common.torch_conversion import to_torch_batches

EPSILON = 8 / 255
TEST_IMAGE_COUNT = 2000


def create_small_network(seed):
    """Return a network of two convolutions and two dense layers, initialized from `seed`."""
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(2048, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def count_correct(network, batches):
    """Return the number of images in `batches` that `network` classifies correctly."""
    return sum(int((network(images).argmax(1) == labels).sum()) for images, labels in batches)


def train_and_evaluate(library, seed, training_batches, test_batches):
    """Train for one epoch with the PGD-7 of `library`, and evaluate with torchattacks' PGD-20."""
    network, step_durations = create_small_network(seed), []
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    jaxadv_pgd = ja.pgd(7, relative_step=0.25, loss=ja.losses.cross_entropy)
    torchattacks_pgd = torchattacks.PGD(network, eps=EPSILON, alpha=EPSILON / 4, steps=7)
    batch_order = np.random.default_rng(seed).permutation(len(training_batches))
    for step_index, batch_index in enumerate(batch_order):
        (images, labels), start_time = training_batches[batch_index], time.process_time()
        if library == "jaxadv":
            threat = ja.Linf(EPSILON)
            images = ja.perturb(jaxadv_pgd, network, images, labels, threat, key=step_index)
        else:
            images = torchattacks_pgd(images, labels)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        step_durations.append(time.process_time() - start_time)
    test_attack = torchattacks.PGD(network.eval(), eps=EPSILON, alpha=EPSILON / 4, steps=20)
    image_count = sum(len(labels) for _, labels in test_batches)
    adversarial_batches = ((test_attack(images, labels), labels) for images, labels in test_batches)
    return {
        "clean": count_correct(network, test_batches) / image_count,
        "robust": count_correct(network, adversarial_batches) / image_count,
        "step_seconds": statistics.median(step_durations),
        "first_step_seconds": step_durations[0],
    }


def load_batches(dataset, batch_size):
    """Return `dataset` as batches of contiguous NCHW images and labels."""
    batches = to_torch_batches(dataset, batch_size)
    return [(images.contiguous(), labels) for images, labels in batches]


def main():
    """Train with both libraries on identical weights and batches, for three seeds."""
    args = create_parser(__doc__, "--data").parse_args()
    training_batches = load_batches(ja.load_dataset(args.data, split="train")[: 128 * 200], 128)
    test_batches = load_batches(ja.load_dataset(args.data)[:TEST_IMAGE_COUNT], 125)
    runs = [
        {
            library: train_and_evaluate(library, seed, training_batches, test_batches)
            for library in ("jaxadv", "torchattacks")
        }
        for seed in range(3)
    ]
    row = {"steps": len(training_batches), "test_images": TEST_IMAGE_COUNT, "seeds": runs}
    save_row("torch_speed", "training", row, ["torch", "torchattacks"])


if __name__ == "__main__":
    main()
