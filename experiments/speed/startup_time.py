"""Compare the wall time of a default `jaxadv evaluate` with a complete torchattacks script."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torchvision.transforms import Normalize

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.commands import run_command
from experiments.common.results import save_results
from experiments.common.timing import measure_medians, measure_seconds
from experiments.common.torch_conversion import to_torch_images, to_torch_labels, to_torch_resnet18

# The baseline script. It attacks torchvision's ResNet-18 with the bundled weights, in
# `channels_last` format.
TORCHATTACKS_SCRIPT = """
import sys, torch, torchattacks
network, normalization, images, labels = torch.load(sys.argv[1], weights_only=False)
model = torch.nn.Sequential(normalization, network).eval()
adversarial_images = torchattacks.PGD(model, eps=8 / 255, steps=40)(images, labels)
assert (model(adversarial_images).argmax(1) != labels).any()
"""


def measure_jaxadv(cache_directory=None):
    """Return the wall time of `jaxadv evaluate` in seconds.

    If `cache_directory` is None, use an empty compile cache.
    """
    with tempfile.TemporaryDirectory() as directory:
        cache_home = str(Path(cache_directory or directory, "cache"))
        usage = run_command("evaluate", "--out", f"{directory}/run", XDG_CACHE_HOME=cache_home)
    return usage["seconds"]


def measure_torchattacks(input_path):
    """Return the wall time in seconds of `TORCHATTACKS_SCRIPT` on the inputs in `input_path`."""
    command = [sys.executable, "-c", TORCHATTACKS_SCRIPT, input_path]
    return measure_seconds(lambda: subprocess.run(command, check=True))


def main():
    """Time both libraries as new processes on all cores, in three interleaved rounds."""
    create_parser(__doc__).parse_args()
    dataset, module = ja.load_dataset("cifar10-sample"), to_torch_resnet18(ja.load_model())
    with tempfile.TemporaryDirectory() as directory:
        input_path = f"{directory}/inputs.pt"
        normalization = Normalize(module.mean.ravel(), module.std.ravel())
        batch = to_torch_images(dataset.images), to_torch_labels(dataset.labels)
        torch.save((module.network, normalization, *batch), input_path)
        # Warm up jaxadv's compile cache and the operating system's page cache.
        measure_jaxadv(directory)
        measure_torchattacks(input_path)
        measurements = {
            "empty_cache": measure_jaxadv,
            "filled_cache": lambda: measure_jaxadv(directory),
            "torchattacks": lambda: measure_torchattacks(input_path),
        }
        seconds = measure_medians(measurements, 3)
    save_results("first_result", {"seconds": seconds}, ["torch", "torchattacks"])


if __name__ == "__main__":
    main()
