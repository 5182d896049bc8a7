"""Run `jaxadv evaluate` with its default attack on the models in `experiments.common.panel`."""

import os
import tempfile
from fractions import Fraction

import jaxadv as ja
from experiments.common import panel
from experiments.common.arguments import add_row_indices, create_parser
from experiments.common.autoattack_baseline import AUTOATTACK_PACKAGES, run_autoattack
from experiments.common.commands import format_options
from experiments.common.metrics import count_robust_points, parse_indices, summarize_stages
from experiments.common.results import save_row
from experiments.common.weights import MODELS_VARIABLE
from jaxadv.cli.main import main as cli_main


def evaluate_with_auto(case, dataset_name):
    """Return the robust point count and passes of `jaxadv evaluate` on `case`."""
    with tempfile.TemporaryDirectory() as output_directory:
        options = {
            "model": panel.format_model_option(case.model_name),
            "data": dataset_name,
            "limit": case.image_count,
            "out": output_directory,
            "norm": case.norm,
            "eps": case.epsilon,
        }
        cli_main(["evaluate", *format_options(options)])
        (run,) = ja.load_report(output_directory).runs
        assert run.distance[run.success].max() <= Fraction(case.epsilon)
        return {
            "images": case.image_count,
            "auto": count_robust_points(run),
            "best_known": case.best_known_count,
            **summarize_stages(run),
        }


def evaluate_with_autoattack(case, dataset_name):
    """Return the robust point count and passes of pyautoattack on `case`."""
    network = getattr(panel, f"build_{case.model_name}")()
    dataset = ja.load_dataset(dataset_name)[: case.image_count]
    epsilon = float(Fraction(case.epsilon))
    baseline = run_autoattack(network, dataset, case.norm.capitalize(), epsilon)
    pass_count = baseline["forward_passes"] + baseline["backward_passes"]
    return {
        "survivors": len(parse_indices(baseline["survivors"])),
        "passes_per_image": pass_count / case.image_count,
    }


def main():
    """Update the selected rows of auto_panel.json, or of auto_panel_peer.json with --autoattack."""
    parser = create_parser(__doc__, "--data", "--mnist", "--models")
    add_row_indices(parser, len(panel.PANEL_CASES))
    parser.add_argument(
        "--autoattack", action="store_true", help="run pyautoattack instead, in Linf and L2"
    )
    args = parser.parse_args()
    os.environ[MODELS_VARIABLE] = str(args.models)
    for case in (panel.PANEL_CASES[index] for index in args.rows):
        dataset_name = args.mnist if case.model_name.startswith("mnist") else args.data
        if not args.autoattack:
            save_row("auto_panel", case.name, evaluate_with_auto(case, dataset_name), ["torch"])
        elif case.norm in ("linf", "l2"):
            row = evaluate_with_autoattack(case, dataset_name)
            save_row("auto_panel_peer", case.name, row, AUTOATTACK_PACKAGES)


if __name__ == "__main__":
    main()
