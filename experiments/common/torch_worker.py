"""A worker process that runs the PyTorch baseline of a complete training run.

Each line on stdin is a JSON list of a function name and its arguments. The worker replies with one
line of JSON on stdout.
"""

import contextlib
import json
import subprocess
import sys
import time

import numpy as np
import torch
from torch import nn

from experiments.common.commands import REPOSITORY_ROOT
from experiments.common.torch_training import create_network
from jaxadv.benchmark.torch_baseline import LAYOUTS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Use the same settings as JAX: disable TF32, and autotune the convolution algorithms.
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True


@contextlib.contextmanager
def start_worker():
    """Start a worker; yield its PyTorch version and `call_worker(function_name, *arguments)`."""
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=REPOSITORY_ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def call_worker(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield process.stdout.readline().strip(), call_worker


def measure_throughput(layout, batch_size, step_count):
    """Return a ResNet-18's training throughput in images per second, over `step_count` steps.

    `layout` is the key of the memory format in `LAYOUTS`.
    """
    network = create_network("resnet18").to(DEVICE, memory_format=LAYOUTS[layout])
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    images = torch.rand(batch_size, 3, 32, 32, device=DEVICE)
    images = images.contiguous(memory_format=LAYOUTS[layout])
    labels = torch.zeros(batch_size, dtype=torch.long, device=DEVICE)
    start_time = time.perf_counter()
    for _ in range(step_count):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    images.sum().item()  # synchronizes with the GPU
    return batch_size * step_count / (time.perf_counter() - start_time)


def augment_images(padded_images, crop_size):
    """Randomly crop the NHWC `padded_images` to `crop_size` and flip them, using one gather."""
    image_count, offsets = len(padded_images), torch.arange(crop_size)
    top, left = torch.randint(padded_images.shape[1] - crop_size + 1, (2, image_count, 1))
    columns = left + torch.where(torch.rand(image_count, 1) < 0.5, offsets, offsets.flip(0))
    image_indices = torch.arange(image_count)[:, None, None]
    return padded_images[image_indices, (top + offsets)[:, :, None], columns[:, None]]


def train_resnet18(npz_path, layout, recipe):
    """Train a ResNet-18 on the arrays in `npz_path`, and return its test accuracy.

    `recipe` is a dict of `ja.Recipe` fields, and `layout` is a key of `LAYOUTS`.
    """
    torch.manual_seed(recipe["seed"])
    data = {name: torch.from_numpy(array) for name, array in np.load(npz_path).items()}
    padding = [(0, 0), (4, 4), (4, 4), (0, 0)]
    padded_images = torch.from_numpy(np.pad(data["images"], padding, "reflect"))
    std, mean = torch.std_mean(data["images"][::10].float(), (0, 1, 2))
    network = create_network("resnet18").to(DEVICE, memory_format=LAYOUTS[layout])
    kernels = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in network.parameters() if parameter.ndim <= 1]
    for kernel in kernels:
        if kernel.ndim == 4:
            nn.init.kaiming_normal_(kernel, mode="fan_out")
    optimizer = torch.optim.AdamW(
        [{"params": kernels}, {"params": vectors, "weight_decay": 0}],
        weight_decay=recipe["weight_decay"],
        fused=True,
    )
    batch_size = recipe["batch_size"]
    steps_per_epoch = len(padded_images) // batch_size
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, recipe["learning_rate"], recipe["epochs"] * steps_per_epoch, cycle_momentum=False
    )

    def compute_logits(images):
        images = ((images - mean) / std).permute(0, 3, 1, 2)
        return network(images.to(DEVICE).contiguous(memory_format=LAYOUTS[layout]))

    for _ in range(recipe["epochs"]):
        for indices in torch.randperm(len(padded_images)).split(batch_size)[:steps_per_epoch]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                compute_logits(augment_images(padded_images[indices], 32)),
                data["labels"][indices].long().to(DEVICE),
                label_smoothing=recipe["label_smoothing"],
            ).backward()
            optimizer.step()
            schedule.step()
    network.eval().requires_grad_(False)
    predictions = torch.cat(
        [compute_logits(batch).argmax(1).cpu() for batch in data["test_images"].split(batch_size)]
    )
    return (predictions == data["test_labels"]).float().mean().item()


def serve_requests():
    """Print the PyTorch version, and then the result of each request on stdin."""
    functions = {function.__name__: function for function in (measure_throughput, train_resnet18)}
    print(torch.__version__, flush=True)
    for line in sys.stdin:
        function_name, *arguments = json.loads(line)
        print(json.dumps(functions[function_name](*arguments)), flush=True)


if __name__ == "__main__":
    serve_requests()
