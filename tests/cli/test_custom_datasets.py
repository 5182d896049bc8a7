"""End-to-end commands on custom datasets: image directories, label tables and npz files."""

import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxadv as ja
from jaxadv.cli.main import main

CLASS_NAMES = ("<b>rouge é", "=green()", "blue")
LABELS = np.arange(12) // 4
# In each class, the label's channel exceeds the other channels by 4, 8, 12 and 16 gray levels.
COLORS = np.uint8(100 + np.eye(3)[LABELS] * (4 + 4 * (np.arange(12) % 4))[:, None])
IMAGES = np.broadcast_to(COLORS[:, None, None], (12, 8, 8, 3))
MODEL_SCRIPT = f"""
import jaxadv as ja

def build():
    return lambda images: images.mean(axis=(1, 2))

def build_with_metadata():
    return ja.as_model(build(), class_names={CLASS_NAMES!r}, input_shape=(8, 8, 3))

def raise_error():
    return 1 / 0
"""
PLAIN_MODEL, MODEL_WITH_METADATA = "model.py:build", "model.py:build_with_metadata"
# The common CLI arguments. At epsilon 5/255, the attack succeeds on margins of 4 and 8 gray levels,
# and fails on margins of 12 and 16.
EVALUATE_ARGUMENTS = ["evaluate", "--attack", "fgsm", "--eps", "5/255", "--out", "out", "--model"]
NEGATIVE_NUMBER_PATTERN = re.compile(r"-[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")


@pytest.fixture(autouse=True)
def _project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL_SCRIPT)


def save_image(path, pixels, size=(8, 8)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize(size).save(path, lossless=True)


def create_class_directories(sizes=((8, 8),)):
    """Write `IMAGES` to data/<class name>/, cycling through `sizes`, and add files to ignore."""
    for index, (pixels, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        extension = ("png", "BMP", "WebP", "tiff")[index % 4]
        path = f"data/{CLASS_NAMES[label]}/-my photo ñ{index:02}.{extension}"
        save_image(path, pixels, sizes[index % len(sizes)])
    Path("data/.cache").mkdir()
    for file in (".DS_Store", "blue/._x.png", "blue/Thumbs.db", "README.txt", ".cache/a.png"):
        Path("data", file).write_text("not an image")


def create_table_dataset(header, row_format, first_label=0):
    """Write `IMAGES` to data/images/, and their labels to data/labels.csv.

    The table has `header` and a line in `row_format` per image. Labels start at `first_label`.
    """
    for index, pixels in enumerate(IMAGES):
        save_image(f"data/images/Photo{index}.png", pixels)
    rows = [
        row_format.format(index=index, label=label + first_label, name=CLASS_NAMES[label])
        for index, label in enumerate(LABELS)
    ]
    Path("data/labels.csv").write_text("\r\n".join([header, *rows, "", ""]), "utf-8-sig")


def evaluate_accuracies(*flags, model=MODEL_WITH_METADATA):
    """Run `jaxadv evaluate` on `model` with `flags`; return the clean and the robust accuracy."""
    assert main([*EVALUATE_ARGUMENTS, model, *flags]) == 0
    (run,) = ja.load_report("out").runs
    return run.clean_accuracy, run.robust_accuracy


def capture_input_error(capsys, *flags, model=MODEL_WITH_METADATA):
    """Return the error line of `jaxadv evaluate` on `model` with `flags`.

    Assert that the exit status is 2, and that no output directory is created.
    """
    assert main([*EVALUATE_ARGUMENTS, model, *flags]) == 2
    assert not Path("out").exists()
    (error_line,) = capsys.readouterr().err.splitlines()
    return error_line


def is_spreadsheet_formula(cell):
    """Return whether `cell` starts with "=", or starts with "-" and is not a decimal number."""
    return cell.startswith(("=", "-")) and not NEGATIVE_NUMBER_PATTERN.fullmatch(cell)


class ParsedPage(HTMLParser):
    """The tag names, `src` and `href` URLs, and text of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_evaluate_resizes_mixed_sizes_and_escapes_class_names_in_html_and_csv():
    create_class_directories([(8, 8), (30, 17), (5, 9)])
    assert evaluate_accuracies("--data", "data") == (1, 0.5)
    page = ParsedPage("out/report.html")
    for expected in (*CLASS_NAMES, "50.00%", "resized", "jaxadv evaluate"):
        assert expected in page.text
    assert not page.tags & {"b", "script", "link"}
    assert all(url.startswith("data:image/") for url in page.urls)
    with Path("out/images.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["success"] for row in rows] == [*"1100" * 3]
    assert {row["class"] for row in rows} == {CLASS_NAMES[0], "'=green()", "blue"}
    assert [cell for row in rows for cell in row.values() if is_spreadsheet_formula(cell)] == []


@pytest.mark.parametrize(
    ("header", "row_format", "flags"),
    [
        ("file,label", "images/Photo{index}.png,{label}", "--data data"),
        (
            "My data\r\n\r\nFile Name;Notes;LABEL",
            "photo{index}.PNG;x;{name}",
            "--data data/labels.csv",
        ),
        (
            "id\tclass",
            "C:\\dataset\\images\\Photo{index}.png\t{label}.0",
            "--data data/images --labels data/labels.csv",
        ),
        (
            "a,b,label",
            "Photo{index},{label},x",
            "--data data/labels.csv --file-column A --label-column b",
        ),
    ],
)
def test_evaluate_reads_label_table(header, row_format, flags):
    create_table_dataset(header, row_format)
    assert evaluate_accuracies(*flags.split()) == (1, 0.5)


def test_evaluate_requires_first_label_for_one_based_labels(capsys):
    create_table_dataset("ImageId,TrueLabel,TargetClass", "Photo{index},{label},1", first_label=1)
    assert "--first-label 1" in capture_input_error(capsys, "--data", "data")
    assert evaluate_accuracies("--data", "data", "--first-label", "1") == (1, 0.5)


def test_evaluate_rejects_chance_accuracy_without_allow_chance(capsys):
    np.savez("permuted.npz", images=IMAGES, labels=(LABELS + 1) % 3)
    assert "class order appears to differ" in capture_input_error(capsys, "--data", "permuted.npz")
    np.savez("unrelated.npz", images=IMAGES, labels=np.arange(12) % 2 * 2)
    assert "Likely causes" in capture_input_error(capsys, "--data", "unrelated.npz")
    assert evaluate_accuracies("--data", "permuted.npz", "--allow-chance")[0] == 0


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_test": IMAGES, "y_test": LABELS[:, None], "x_train": IMAGES[:1], "y_train": [0]},
        {"Images": IMAGES.transpose(0, 3, 1, 2) / 255, "Labels": np.eye(3)[LABELS]},
        {"data": IMAGES.astype(int), "targets": np.array(CLASS_NAMES)[LABELS]},
    ],
)
def test_evaluate_reads_npz_key_and_layout_variants(arrays):
    np.savez_compressed("data.npz", **arrays)
    assert evaluate_accuracies("--data", "data.npz") == (1, 0.5)


def test_evaluate_error_names_invalid_file_or_option(capsys):
    create_class_directories([(8, 8), (9, 9)])
    flags = ("--data", "data")
    assert "--size" in capture_input_error(capsys, *flags, model=PLAIN_MODEL)
    error_line = capture_input_error(capsys, *flags, model="model.py:raise_error")
    assert "line 11: ZeroDivisionError" in error_line
    class_list = f"{CLASS_NAMES[0]},{CLASS_NAMES[1]},navy"
    assert "none matches 'blue'" in capture_input_error(capsys, *flags, "--classes", class_list)
    Path("data/blue/empty.jpg").write_bytes(b"")
    assert "empty.jpg cannot be read" in capture_input_error(capsys, *flags)
    Path("data/blue/empty.jpg").rename("data/unlabeled.jpg")
    assert "unlabeled.jpg has no label" in capture_input_error(capsys, *flags)
    Path("data/unlabeled.jpg").unlink()
    assert evaluate_accuracies(*flags, "--size", "8", "--limit", "6", model=PLAIN_MODEL) == (1, 0.5)
    assert np.bincount(ja.load_report("out").labels).tolist() == [2, 2, 2]


def test_targeted_attack_skips_photos_of_target_class(capsys):
    create_class_directories()
    model_flags = ["--model", MODEL_WITH_METADATA]
    attack_flags = ["--attack", "ddn", "--target", "blue", "--out", "out"]
    assert main(["attack", "data", *model_flags, *attack_flags]) == 0
    assert "Skipped 4 photos whose label is the target class" in capsys.readouterr().out
    assert main(["score", "out", "data", *model_flags]) == 0
    assert "Photos: 8, targeted" in capsys.readouterr().out


def test_evaluate_reads_mask_and_radius_map_files():
    np.savez("data.npz", images=IMAGES, labels=LABELS)
    mask = np.broadcast_to(np.arange(8) < 4, (8, 8))
    Image.fromarray(mask).save("mask.png")
    clean_images = IMAGES / np.float32(255)
    for index, flag in enumerate(("--mask", "--radius-map")):
        # Perturbing half of the pixels reduces the margin by 5 gray levels, so the attack succeeds
        # only on images with a margin of 4.
        assert evaluate_accuracies("--data", "data.npz", flag, "mask.png") == (1, 0.75)
        (run,) = ja.load_report("out").runs
        assert (run.images[:, ~mask] == clean_images[:, ~mask]).all()
        Path("out").rename(f"out{index}")


def test_fail_below_sets_exit_status_and_report_compares_runs(capsys):
    np.savez("data.npz", images=IMAGES, labels=LABELS)
    arguments = [*EVALUATE_ARGUMENTS, PLAIN_MODEL, "--data", "data.npz"]
    assert main([*arguments, "--fail-below", "50%"]) == 0
    assert main([*arguments, "--fail-below", "0.51"]) == 1
    # The name of the second output directory is an HTML tag, which the page must escape.
    second_arguments = ["<i>" if argument == "out" else argument for argument in arguments]
    assert main([*second_arguments, "--limit", "11"]) == 0
    for _ in range(2):
        assert main(["report", "out", "<i>"]) == 0
    page = ParsedPage("comparison.html")
    assert "differ in data" in page.text
    assert "i" not in page.tags
    assert main(["report", "out", "--out", "model.py"]) == 2

    stored_report = json.loads(Path("out/report.json").read_text())
    stored_report["runs"][0].update(
        inconclusive="Gradient masking.", robust_accuracy=None, robust_interval=None
    )
    Path("out/report.json").write_text(json.dumps(stored_report))
    assert main([*arguments, "--fail-below", "0"]) == 1
    assert "Failed: the run is inconclusive" in capsys.readouterr().out
