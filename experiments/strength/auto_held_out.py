"""Run `auto` on held-out models, and then run baseline attacks on the remaining robust points.

The best known result is the union of all attacks, so each baseline attacks only the remaining
robust points. For a defended model the baselines also attack a surrogate, and every adversarial
example is verified on the defended model.
"""

from functools import partial

import numpy as np
import torch
from pyautoattack import AutoAttack

import jaxadv as ja
from experiments.common.adversarial_library import (
    NORM_ORDERS,
    adv_lib_attacks,
    create_fmn_and_pdpgd,
)
from experiments.common.arguments import add_row_indices, create_parser
from experiments.common.autoattack_baseline import AUTOATTACK_PACKAGES
from experiments.common.held_out_models import TRAINING_RECIPES, build_model
from experiments.common.metrics import count_robust_points, summarize_stages
from experiments.common.results import save_row
from experiments.common.torch_conversion import to_torch_images, to_torch_labels

IMAGE_COUNT, STEP_COUNT, QUERY_BUDGET = 100, 1000, 50_000
CASES = [
    ("vit", "Linf", 8 / 255),
    ("silu", "L1", 8.0),
    ("silu", "L0", 10),
    ("k-wta", "Linf", 2 / 255),
    ("silu+feature-squeezing", "Linf", 8 / 255),
    ("silu+aaa-sine", "L2", 1.0),
    ("pgd-digits", "L2", 2.0),
    ("squeezed-logits", "Linf", 0.2),
    ("saturating", "Linf", 0.08),
    ("steep-convnet", "Linf", 0.06),
    ("saturating", "L1", 10.0),
    ("squeezed-logits", "L0", 12),
    ("vit+jpeg", "Linf", 3 / 255),
]


def create_baselines(norm, epsilon):
    """Return the baseline attacks for `norm` and `epsilon`, as a dict keyed by attack name.

    Each attack maps (network, images, labels) to perturbed images.
    """
    baselines = {}
    if norm != "L0":
        baselines["autoattack"] = lambda network, images, labels: AutoAttack(
            network, norm=norm, eps=epsilon, seed=0
        ).run_standard_evaluation(images, labels, batch_size=IMAGE_COUNT)[0]
    baselines |= create_fmn_and_pdpgd(norm, STEP_COUNT)
    if norm == "L2":
        baselines["ddn"] = partial(adv_lib_attacks.ddn, steps=STEP_COUNT, levels=None)
    if norm in ("L2", "L1"):
        baselines["alma"] = partial(
            adv_lib_attacks.alma, distance=norm.lower(), num_steps=STEP_COUNT
        )
    if norm == "L0":
        baselines["sigma-zero"] = partial(adv_lib_attacks.sigma_zero, num_steps=STEP_COUNT)
    black_box_method = (ja.square if norm in ("Linf", "L2") else ja.sparse_rs)(QUERY_BUDGET)
    threat = getattr(ja, norm)(epsilon)
    baselines[black_box_method.name] = lambda network, images, labels: (
        ja.attack(black_box_method, network, images, labels, threat, key=1).images
    )
    return baselines


def evaluate_case(network, surrogate, dataset, norm, epsilon):
    """Return the metrics of `auto` on `network`, and each baseline's additional successes."""
    (run,) = ja.evaluate(network, dataset, getattr(ja, norm)(epsilon)).runs
    images, labels = to_torch_images(dataset.images).contiguous(), to_torch_labels(dataset.labels)

    def verify_successes(candidates, indices):
        perturbations = (candidates - images[indices]).flatten(1).double()
        is_in_ball = perturbations.norm(p=NORM_ORDERS[norm], dim=1) <= epsilon * (1 + 1e-5)
        is_in_range = (candidates.flatten(1).sub(0.5).abs() <= 0.5).all(1)
        is_misclassified = network(candidates).argmax(1) != labels[indices]
        return (is_in_ball & is_in_range & is_misclassified).numpy()

    auto_images = to_torch_images(np.array(run.images)).contiguous()
    assert (verify_successes(auto_images, np.arange(len(labels))) == run.success).all()
    robust_indices, success_counts = np.flatnonzero(~run.success), {}
    has_same_outputs = torch.equal(surrogate(images), network(images))
    for name, run_baseline in create_baselines(norm, epsilon).items():
        # An inconclusive run reports no robust accuracy, so run only AutoAttack.
        if run.inconclusive and name != "autoattack":
            continue
        if name == "square":
            attacked_networks = [network]
        else:
            attacked_networks = [surrogate] if has_same_outputs else [surrogate, network]
        for attacked_network in attacked_networks:
            if len(robust_indices):
                batch = images[robust_indices], labels[robust_indices]
                candidates = run_baseline(attacked_network, *batch).detach()
                is_success = verify_successes(candidates, robust_indices)
                robust_indices = robust_indices[~is_success]
                success_counts[name] = success_counts.get(name, 0) + int(is_success.sum())
    return {
        "clean": round(run.clean_accuracy * len(dataset)),
        "auto": count_robust_points(run),
        "best_known": len(robust_indices),
        **summarize_stages(run),
        "peers_broke": success_counts,
    }


def main():
    """Update the selected rows of auto_held_out.json."""
    parser = create_parser(__doc__, "--data", "--mnist")
    parser.add_argument(
        "--out", default="runs/held-out-models", help="the cache of trained weights"
    )
    add_row_indices(parser, len(CASES))
    args = parser.parse_args()
    mnist = ja.load_dataset(args.mnist)
    training_sets = {"cifar": ja.load_dataset(args.data, "train"), "mnist": mnist[1000:]}
    test_sets = {"cifar": ja.load_dataset(args.data), "mnist": mnist}
    for name, norm, epsilon in (CASES[index] for index in args.rows):
        base_name = name.partition("+")[0]
        surrogate = build_model(base_name, training_sets, args.out)
        network = surrogate if name == base_name else build_model(name, training_sets, args.out)
        # The surrogate has the same outputs as `network`, and Shin and Song's JPEG gradient.
        if name.endswith("+jpeg"):
            surrogate = build_model(f"{base_name}+smooth-jpeg", training_sets, args.out)
        dataset = test_sets[TRAINING_RECIPES[base_name].dataset_name][:IMAGE_COUNT]
        row = evaluate_case(network, surrogate, dataset, norm, epsilon)
        save_row("auto_held_out", f"{name} {norm} {epsilon:.4g}", row, AUTOATTACK_PACKAGES)


if __name__ == "__main__":
    main()
