"""Verify this machine's accelerator against the CPU and PyTorch, and compare gradient throughput.

Runs offline, and requires torch and torchvision. Without an accelerator, both runs use the CPU.
"""

import tempfile
import time

import jax
import numpy as np
import torch
import torchvision

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.commands import format_options, start_command
from experiments.common.metrics import count_robust_points
from experiments.common.results import save_results
from experiments.common.timing import measure_median_seconds, measure_seconds
from experiments.common.torch_conversion import (
    add_normalization,
    to_torch_images,
    to_torch_resnet18,
)

CASES = [
    ("cifar10-resnet18-robust", "Linf", 8 / 255),
    ("cifar10-resnet18", "Linf", 2 / 255),
    ("cifar10-resnet18-robust", "L2", 1.0),
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEP_COUNT = 10


def generate_dataset(image_count):
    """Return `image_count` randomly shifted and flipped copies of the bundled sample's images."""
    sample, rng = ja.load_dataset("cifar10-sample"), np.random.default_rng(0)
    indices = np.arange(image_count) % len(sample)
    images = [
        np.roll(image, rng.integers(-2, 3, 2), (0, 1))[:, :: rng.choice([-1, 1])]
        for image in sample.images[indices]
    ]
    return ja.Dataset(np.array(images), sample.labels[indices])


def compare_with_cpu(model_name, norm, epsilon, dataset):
    """Compare per-image attack success on `dataset` between the default backend and the CPU.

    Attack the model `model_name` within `epsilon` in `norm`; the CPU run is a subprocess. Also
    verify the adversarial examples in PyTorch.
    """
    model, threat = ja.load_model(model_name), getattr(ja, norm)(epsilon)
    with tempfile.TemporaryDirectory() as directory:
        data_path, run_directory = f"{directory}/data.npz", f"{directory}/run"
        np.savez(data_path, images=dataset.images, labels=dataset.labels)
        options = {"model": model_name, "data": data_path, "norm": norm, "eps": epsilon}
        arguments = format_options(options | {"out": run_directory})
        cpu_process = start_command("evaluate", *arguments, JAX_PLATFORMS="cpu")
        (run,) = ja.evaluate(model, dataset, threat).runs
        cpu_process.wait()
        cpu_success = np.array(ja.load_report(run_directory).runs[0].success)
    predictions = to_torch_resnet18(model)(to_torch_images(np.array(run.images))).argmax(1).numpy()
    return {
        "images": len(dataset),
        "survivors": count_robust_points(run),
        "survivors_on_cpu": np.sum(~cpu_success),
        "verdicts_that_differ": np.sum(run.success != cpu_success),
        "confirmed_in_pytorch": np.all((predictions != dataset.labels) == run.success),
        "inconclusive": run.inconclusive,
        "seconds": run.seconds,
        "compile_seconds": run.compile_seconds,
    }


def measure_gradient_rates(network, image_size, image_count):
    """Return PGD's gradient evaluations per second on `network`, in jaxadv and in PyTorch."""
    model, network = ja.as_model(network), network.to(DEVICE)
    network.mean, network.std = network.mean.to(DEVICE), network.std.to(DEVICE)
    images = np.random.default_rng(0).random((image_count, image_size, image_size, 3), np.float32)
    labels = np.zeros(image_count, np.int64)
    jax_batch = jax.device_put(images), labels
    clean_images = to_torch_images(images).to(DEVICE)
    torch_labels = torch.tensor(labels, device=DEVICE)

    def run_torch_pgd(allow_tf32):
        torch.backends.cudnn.allow_tf32, iterate = allow_tf32, clean_images
        for _ in range(STEP_COUNT):
            logits = network(iterate.requires_grad_())
            loss = torch.nn.functional.cross_entropy(logits, torch_labels)
            iterate = iterate.detach() + torch.autograd.grad(loss, iterate)[0].sign() / 255
            iterate = iterate.clamp(clean_images - 4 / 255, clean_images + 4 / 255).clamp(0, 1)
        return iterate.sum().item()

    attacks = {
        "jaxadv": lambda: ja.perturb(ja.pgd(STEP_COUNT), model, *jax_batch, ja.Linf(4 / 255)),
        "pytorch": lambda: run_torch_pgd(allow_tf32=False),
    }
    if DEVICE == "cuda":  # PyTorch enables TF32 by default on CUDA
        attacks["pytorch_tf32"] = lambda: run_torch_pgd(allow_tf32=True)
    warmup_seconds = {name: measure_seconds(attack) for name, attack in attacks.items()}
    median_seconds = measure_median_seconds(attacks, 3)
    rates = {name: STEP_COUNT * image_count / seconds for name, seconds in median_seconds.items()}
    return rates | {"compile_seconds": warmup_seconds["jaxadv"] - median_seconds["jaxadv"]}


def main():
    """Rewrite accelerator_<backend>.json after each row, so that finished rows persist."""
    is_cpu, start_time = jax.default_backend() == "cpu", time.time()
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=int, default=20 if is_cpu else 200)
    dataset, results = generate_dataset(parser.parse_args().images), {"verdicts": {}, "rates": {}}
    torch.backends.cudnn.benchmark = True

    def record_row(section, row_name, row):
        results[section][row_name], results["seconds"] = row, time.time() - start_time
        print(row_name, row, flush=True)
        save_results(f"accelerator_{jax.default_backend()}", results, ["torch"], quiet=True)

    for model_name, norm, epsilon in CASES:
        row = compare_with_cpu(model_name, norm, epsilon, dataset)
        record_row("verdicts", f"{model_name} {norm} {epsilon:.4g}", row)
    resnet50 = add_normalization(torchvision.models.resnet50(), [0.5] * 3, [0.25] * 3)
    resnet18 = to_torch_resnet18(ja.load_model())
    rates = measure_gradient_rates(resnet18, 32, 64 if is_cpu else 4096)
    record_row("rates", "ResNet-18, 32 px", rates)
    rates = measure_gradient_rates(resnet50, 224, 2 if is_cpu else 128)
    record_row("rates", "ResNet-50, 224 px", rates)


if __name__ == "__main__":
    main()
