"""Compare the CPU time of `auto` and pyautoattack on the robust ResNet-18. Run it on one core."""

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.autoattack_baseline import AUTOATTACK_PACKAGES, run_autoattack
from experiments.common.metrics import count_robust_points, parse_indices
from experiments.common.results import save_results
from experiments.common.timing import measure_cpu_time
from experiments.common.torch_conversion import to_torch_resnet18

EPSILON = 8 / 255


def measure_auto(model, dataset):
    """Evaluate `model` twice; return the CPU time in seconds with and without compilation."""

    def evaluate_model():
        return ja.evaluate(model, dataset, ja.Linf(EPSILON)).runs[0]

    _, first_call_seconds = measure_cpu_time(evaluate_model)
    run, seconds = measure_cpu_time(evaluate_model)
    return {
        "survivors": count_robust_points(run),
        "seconds": seconds,
        "first_call": first_call_seconds,
    }


def main():
    """Time `auto` on the JAX model, then pyautoattack and `auto` on its PyTorch equivalent."""
    parser = create_parser(__doc__, "--data")
    parser.add_argument("--limit", type=int, default=250)
    args = parser.parse_args()
    dataset = ja.load_dataset(args.data)[: args.limit]
    model = ja.load_model("cifar10-resnet18-robust")
    network = to_torch_resnet18(model)
    results = {"images": args.limit, "native": measure_auto(model, dataset)}
    baseline = run_autoattack(network, dataset, "Linf", EPSILON)
    results["autoattack"] = {
        "survivors": len(parse_indices(baseline["survivors"])),
        "seconds": baseline["seconds"],
    }
    results["module"] = measure_auto(network, dataset)
    save_results("auto_speed", results, AUTOATTACK_PACKAGES)


if __name__ == "__main__":
    main()
