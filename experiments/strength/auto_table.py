"""Compare `auto`, or jaxadv's AutoAttack, with the stored robust points of pyautoattack."""

import jaxadv as ja
from experiments.common.arguments import add_row_indices, create_parser
from experiments.common.cifar10_cases import CASES, IMAGE_COUNT
from experiments.common.metrics import (
    compare_robust_points,
    count_passes,
    count_robust_points,
    parse_indices,
)
from experiments.common.pretrained_networks import load_jax_model
from experiments.common.results import load_rows, save_row


def evaluate_case(method, model, dataset, threat, baseline):
    """Evaluate `model` with `method`, and compare the run with pyautoattack's row `baseline`."""
    (run,) = ja.evaluate(model, dataset, threat, attack=method).runs
    baseline_indices, pass_count = parse_indices(baseline["survivors"]), count_passes(run)
    return {
        "clean": round(run.clean_accuracy * len(dataset)),
        "survivors": count_robust_points(run),
        "peer_survivors": len(baseline_indices),
        **compare_robust_points(run, baseline_indices),
        "broken_by": run.broken_by,
        "inconclusive": run.inconclusive,
        "findings": run.findings,
        "passes_per_image": pass_count / len(dataset),
        "fewer_passes": (baseline["forward_passes"] + baseline["backward_passes"]) / pass_count,
    }


def main():
    """Update the selected rows of auto.json, or of autoattack.json with `--attack autoattack`."""
    parser = create_parser(__doc__, "--data", "--models")
    add_row_indices(parser, len(CASES))
    parser.add_argument("--attack", choices=["auto", "autoattack"], default="auto")
    args = parser.parse_args()
    dataset, baselines = ja.load_dataset(args.data)[:IMAGE_COUNT], load_rows("autoattack_peer")
    method = ja.auto() if args.attack == "auto" else ja.autoattack()
    for case in (CASES[index] for index in args.rows):
        model = load_jax_model(args.models, case.model_name)
        row = evaluate_case(method, model, dataset, case.threat, baselines[case.name])
        save_row(args.attack, case.name, {"tuning": case.is_tuning_case, **row})


if __name__ == "__main__":
    main()
