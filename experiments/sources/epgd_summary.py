"""Score the output of `epgd_ablation`, verify its successes in PyTorch, and plot Figure 2.

Figure 1 is figure.png in each row's directory. The figures contain third-party photos, so they are
written to --out and not committed.
"""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import jaxadv as ja
from experiments.common.arguments import create_parser
from experiments.common.nips17 import INCEPTION, RESNET, VGG, list_photos
from experiments.common.results import save_results
from experiments.common.torch_conversion import load_timm_model, to_torch_images
from experiments.sources.epgd_ablation import (
    DEFAULT_OUTPUT_DIRECTORY,
    REDUCED_PHOTO_COUNT,
    list_rows,
    read_report,
)

HELD_OUT_MODEL = "timm/resnet34.a1_in1k"


def count_unverified_successes(row_directory, report, timm_models):
    """Count adversarial photos in `report` that fail with Pillow's resizing and `timm_models`."""
    failure_count = 0
    for entry in (entry for entry in report["images"] if entry["success"]):
        photo = Image.open(row_directory / entry["file"])
        pixels = np.array(photo.resize((224, 224), Image.Resampling.BILINEAR))[None]
        predictions = {int(model(to_torch_images(pixels)).argmax()) for model in timm_models}
        target = entry["target"]
        failure_count += (
            entry["label"] in predictions if target is None else predictions != {target}
        )
    return failure_count


def summarize_row(row_directory, photos_directory, transfer_models, timm_models, epgd_entries):
    """Return the metrics of `row_directory`, including its perturbation size relative to EPGD's.

    `epgd_entries` are the per-image entries in the report of the "epgd" row.
    """
    report = read_report(row_directory)
    entries = report["images"]
    original_paths = list_photos(photos_directory, len(entries))[0]
    transfer_scores = ja.score_photos(row_directory, original_paths, transfer_models).by_model
    paired_changes = [
        (entry["change"], epgd_entry["change"])
        for entry, epgd_entry in zip(entries, epgd_entries, strict=False)
        if entry["success"] and epgd_entry["success"]
    ]
    successful_changes = [entry["change"] for entry in entries if entry["success"]]
    return {
        "photos": len(entries),
        "score": report["score"],
        "success_rate": report["success_rate"],
        "mean_change_of_successes": np.mean(successful_changes),
        "share_of_epgd_where_both_succeed": np.divide(*np.sum(paired_changes, axis=0)),
        "gradients_per_photo": report["backward_passes"] / len(entries),
        "seconds_per_photo": report["seconds"] / len(entries),
        "rejected": report["rejected"],
        "unconfirmed_by_timm": count_unverified_successes(row_directory, report, timm_models),
        "other_models": transfer_scores,
    }


def plot_figure_2(photos_directory, output_directory):
    """Plot the pixels that EPGD perturbs in the first photo of `photos_directory`, per model.

    Each model is attacked separately. The plot is saved as figure2.png in `output_directory`.
    """
    (path,), _, targets = list_photos(photos_directory, 1)
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), (VGG, INCEPTION, RESNET), strict=True):
        model_directory = output_directory / "alone" / name
        scores = ja.attack_photos(
            path, [name], model_directory, target=targets, attack=ja.epgd(), preprocess="paper"
        )
        adversarial_photo = np.array(Image.open(model_directory / scores.images[0].file))
        clean_photo = np.array(Image.open(path).convert("RGB"))
        axes.imshow(np.all(adversarial_photo == clean_photo, axis=-1), cmap="gray")
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(output_directory / "figure2.png")


def main():
    """Summarize every complete row, and write epgd.json."""
    parser = create_parser(__doc__, "photos")
    parser.add_argument("--out", type=Path, default=DEFAULT_OUTPUT_DIRECTORY)
    args = parser.parse_args()
    transfer_models = {name: ja.load_model(name) for name in (INCEPTION, HELD_OUT_MODEL)}
    timm_models = [load_timm_model(RESNET), load_timm_model(VGG)]
    epgd_entries = read_report(args.out / "epgd")["images"]

    rows = {}
    for name in list_rows(args.out):
        row_directory = args.out / name
        if not (row_directory / "report.json").exists():
            continue
        if not (summary_path := row_directory / "summary.json").exists():
            summary = summarize_row(
                row_directory, args.photos, transfer_models, timm_models, epgd_entries
            )
            summary_path.write_text(json.dumps(summary))
        rows[name] = json.loads(summary_path.read_text())
    success_rate = np.mean([entry["success"] for entry in epgd_entries[:REDUCED_PHOTO_COUNT]])
    results = {"rows": rows, "epgd_success_rate_on_fewer_photos": success_rate}
    save_results("epgd", results, ["torch", "timm"])
    plot_figure_2(args.photos, args.out)


if __name__ == "__main__":
    main()
