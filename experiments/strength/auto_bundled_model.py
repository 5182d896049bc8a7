"""Compare `auto` with pyautoattack on the bundled model `cifar10-robust`. Takes 50 minutes.

pyautoattack attacks the same weights in a PyTorch network that shares no code with jaxadv's.
"""

import numpy as np
import torch

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.autoattack_baseline import AUTOATTACK_PACKAGES, run_autoattack
from experiments.common.metrics import (
    compare_robust_points,
    compute_accuracy,
    count_passes,
    count_robust_points,
    parse_indices,
)
from experiments.common.results import save_results
from experiments.common.timing import measure_cpu_time
from experiments.common.torch_conversion import to_torch_images, to_torch_module
from experiments.common.wide_resnet import WideResNet

EPSILON = 8 / 255


def main():
    """Attack the first --limit images, and measure clean accuracy on the full test set."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--limit", type=int, default=1000)
    args = parser.parse_args()
    model, test_set = ja.load_model("cifar10-robust"), ja.load_dataset(args.data)
    dataset = test_set[: args.limit]
    network = to_torch_module(model, WideResNet(10, 4, stride=2, activation=torch.nn.SiLU))
    logits = network(to_torch_images(dataset.images)).numpy()
    np.testing.assert_allclose(logits, ja.predict(model, dataset.images), atol=1e-3)

    (run,), seconds = measure_cpu_time(lambda: ja.evaluate(model, dataset, ja.Linf(EPSILON)).runs)
    auto_metrics = {
        "survivors": count_robust_points(run),
        "inconclusive": run.inconclusive,
        "passes": count_passes(run),
        "seconds_with_compiling": seconds,
    }
    print(auto_metrics, flush=True)
    baseline = run_autoattack(network, dataset, "Linf", EPSILON)
    baseline_indices = parse_indices(baseline["survivors"])
    results = {
        "test_accuracy": compute_accuracy(model, test_set.images, test_set.labels),
        "images": len(dataset),
        "clean": np.sum(logits.argmax(1) == dataset.labels),
        "auto": auto_metrics,
        "autoattack": baseline | {"survivors": len(baseline_indices)},
        **compare_robust_points(run, baseline_indices),
    }
    save_results("bundled_robust", results, AUTOATTACK_PACKAGES)


if __name__ == "__main__":
    main()
