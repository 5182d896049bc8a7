"""Run the EPGD paper's ablation and baseline attacks on ResNet-50 and VGG-16.

Each row writes its PNGs to a subdirectory of --out, and is skipped if its report.json exists, so
--rows can distribute the rows over processes. `epgd_summary` then scores the subdirectories.
"""

import functools
import json
from pathlib import Path

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.nips17 import INCEPTION, RESNET, VGG, list_photos

PHOTO_COUNT, REDUCED_PHOTO_COUNT = 9, 3
DEFAULT_OUTPUT_DIRECTORY = Path("runs/epgd")


def read_report(row_directory):
    """Return the report that `ja.attack_photos` wrote to `row_directory`."""
    return json.loads((row_directory / "report.json").read_text())


def list_rows(output_directory):
    """Return a dict from row name to a function that returns options for `ja.attack_photos`.

    `create_equal_budget_options` reads the report of the "epgd" row from `output_directory`.
    """

    def create_cascade_options(**options):
        return {"attack": functools.partial(ja.epgd_cascade, **options)}

    def create_equal_budget_options():
        """Return options for `ja.sparse` with as many gradient evaluations as the "epgd" row."""
        report = read_report(output_directory / "epgd")
        return {"attack": ja.sparse(report["backward_passes"] // len(report["images"]) - 1)}

    pgd_options = {"shortest": 300, "longest": 300, "reweight": False, "rounding": "nearest"}
    return {
        "pgd": lambda: {"attack": ja.epgd(**pgd_options)},
        "epgd": lambda: {"attack": ja.epgd()},
        "epgd-nearest": lambda: {"attack": ja.epgd(rounding="nearest")},
        "epgd-floor": lambda: {"attack": ja.epgd(rounding="floor")},
        "cascade": create_cascade_options,
        "cascade-proxy": lambda: create_cascade_options(proxy=ja.load_model(INCEPTION)),
        "untargeted": lambda: {"attack": ja.epgd(), "target": None},
        "untargeted-grid": lambda: {"attack": ja.epgd(), "target": None, "mask": ja.masks.grid},
        "sparse-short": create_equal_budget_options,
        "sparse": lambda: {"attack": ja.sparse(), "photo_count": REDUCED_PHOTO_COUNT},
        "ddn": lambda: {"attack": ja.ddn(51), "photo_count": REDUCED_PHOTO_COUNT},
        "carlini-wagner": lambda: {
            "attack": ja.carlini_wagner(52, rounds=2, learning_rate=0.005, first_constant=1.0),
            "photo_count": REDUCED_PHOTO_COUNT,
        },
    }


def main():
    """Run the selected rows whose report.json does not exist."""
    parser = create_parser(__doc__, "photos")
    parser.add_argument("--out", type=Path, default=DEFAULT_OUTPUT_DIRECTORY)
    parser.add_argument("--rows", nargs="+")
    args = parser.parse_args()
    models, rows = {name: ja.load_model(name) for name in (RESNET, VGG)}, list_rows(args.out)
    for name in args.rows or rows:
        if (args.out / name / "report.json").exists():
            continue
        options = rows[name]()
        paths, labels, targets = list_photos(args.photos, options.pop("photo_count", PHOTO_COUNT))
        options = {"target": targets, "label": labels, "preprocess": "paper", **options}
        scores = ja.attack_photos(paths, models, args.out / name, **options)
        print(name, scores.score, scores.success_rate, scores.cost, flush=True)


if __name__ == "__main__":
    main()
