"""Compare `ja.minimum_norm` with adversarial-library on the bundled ResNet-18s.

Both libraries have the same budget of forward and backward passes.
"""

import math
from functools import partial

import numpy as np

import jaxadv as ja
from experiments.common.adversarial_library import (
    NORM_ORDERS,
    adv_lib_attacks,
    create_fmn_and_pdpgd,
)
from experiments.common.arguments import create_parser
from experiments.common.metrics import count_passes
from experiments.common.results import save_row
from experiments.common.timing import measure_call
from experiments.common.torch_conversion import (
    PassCounter,
    to_torch_images,
    to_torch_labels,
    to_torch_resnet18,
)

STEP_COUNT = 100
FAILURE_DISTANCE = 1e9


def create_baselines(norm, is_quantized):
    """Return a dict of the baseline attacks for `norm`, with their authors' CIFAR-10 settings."""
    if is_quantized:
        return {"ddn": partial(adv_lib_attacks.ddn, steps=STEP_COUNT)}
    baselines = create_fmn_and_pdpgd(norm, STEP_COUNT)
    if norm in ("L2", "L1"):
        baselines["alma"] = partial(
            adv_lib_attacks.alma,
            distance=norm.lower(),
            num_steps=STEP_COUNT,
            init_lr_distance={"L2": 0.1, "L1": 0.5}[norm],
            α=0.5,
        )
    if norm == "L2":
        baselines["ddn"] = partial(adv_lib_attacks.ddn, steps=STEP_COUNT, levels=None)
    if norm == "L0":
        baselines["sigma_zero"] = partial(adv_lib_attacks.sigma_zero, num_steps=STEP_COUNT)
    else:  # each FAB iteration takes one gradient per class
        baselines["fab"] = partial(
            adv_lib_attacks.fab, norm=NORM_ORDERS[norm], n_iter=STEP_COUNT // 5
        )
    return baselines


def run_baseline(attack, network, images, labels, norm):
    """Run `attack` on the correctly classified `images`, and return its metrics.

    As in jaxadv, a misclassified image has distance 0.
    """
    is_correct, pass_counter = network(images).argmax(1) == labels, PassCounter(network)
    adversarial_images, seconds = measure_call(
        lambda: attack(pass_counter, images[is_correct], labels[is_correct]).detach()
    )
    perturbations = (adversarial_images - images[is_correct]).flatten(1)
    norms = perturbations.norm(NORM_ORDERS[norm], dim=1).numpy()
    is_success = network(adversarial_images).argmax(1) != labels[is_correct]
    distances = np.zeros(len(images))
    distances[is_correct] = np.where(is_success, norms, FAILURE_DISTANCE)
    passes_per_image = sum(pass_counter.pass_counts.values()) / int(is_correct.sum())
    return {"median": np.median(distances), "passes": passes_per_image, "seconds": seconds}


def run_jaxadv(model, network, dataset, norm, is_quantized):
    """Time `ja.minimum_norm` after a short warm-up, and verify its successes with `network`."""
    threat = getattr(ja, norm)(math.inf, grid=is_quantized)
    warmup_run = ja.evaluate(model, dataset, threat, attack=ja.minimum_norm(12)).runs[0]
    (run,), seconds = measure_call(
        lambda: ja.evaluate(model, dataset, threat, attack=ja.minimum_norm(STEP_COUNT - 6)).runs
    )
    images = np.round(run.images * 255).astype(np.uint8) if is_quantized else np.array(run.images)
    is_misclassified = network(to_torch_images(images)).argmax(1) != to_torch_labels(dataset.labels)
    return {
        "median": run.median_distance,
        "passes": count_passes(run) / np.sum(run.distance > 0),
        "seconds": seconds,
        "compile_seconds": warmup_run.compile_seconds,
        "successes": run.success.sum(),
        "successes_in_pytorch": int(is_misclassified.sum()),
    }


def main():
    """Update minimum_norm.json, one row per model and norm; "L2-grid" is L2 on 8-bit images."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument(
        "--networks", nargs="+", default=["cifar10-resnet18", "cifar10-resnet18-robust"]
    )
    parser.add_argument("--norms", nargs="+", default=[*NORM_ORDERS, "L2-grid"])
    args = parser.parse_args()
    dataset = ja.load_dataset(args.data)[: args.limit]
    images, labels = to_torch_images(dataset.images).contiguous(), to_torch_labels(dataset.labels)
    for model_name in args.networks:
        model = ja.load_model(model_name)
        network = to_torch_resnet18(model)
        for threat_name in args.norms:
            norm, _, suffix = threat_name.partition("-")
            is_quantized = bool(suffix)
            row = {
                "images": len(dataset),
                "jaxadv": run_jaxadv(model, network, dataset, norm, is_quantized),
            }
            for baseline_name, attack in create_baselines(norm, is_quantized).items():
                row[baseline_name] = run_baseline(attack, network, images, labels, norm)
            save_row("minimum_norm", f"{model_name} {threat_name}", row, ["torch", "adv-lib"])


if __name__ == "__main__":
    main()
