"""The development set of the NIPS 2017 adversarial competition, and the EPGD paper's models."""

import csv
from pathlib import Path

RESNET, VGG, INCEPTION = "timm/resnet50.a1_in1k", "timm/vgg16.tv_in1k", "timm/inception_v3.tv_in1k"


def list_photos(photos_directory, photo_count):
    """Return the paths, labels and targets of the first `photo_count` photos in images.csv.

    Labels and targets are dicts by image ID. They are zero-based, whereas the CSV is one-based.
    """
    with (Path(photos_directory) / "images.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:photo_count]
    paths_by_id = {path.stem: path for path in (Path(photos_directory) / "images").iterdir()}
    labels, targets = (
        {row["ImageId"]: int(row[column]) - 1 for row in rows}
        for column in ("TrueLabel", "TargetClass")
    )
    return [paths_by_id[row["ImageId"]] for row in rows], labels, targets
