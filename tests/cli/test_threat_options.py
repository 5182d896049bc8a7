"""`jaxadv evaluate` with patch and spatial threat models, black-box access and custom goals."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import jaxadv as ja
from jaxadv.cli.main import main

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(60, 200, (4, 8, 12, 3), np.uint8)
MODEL_SCRIPT = """
import numpy as np
import jaxadv as ja

def build_channel_mean():
    return lambda x: x.mean(axis=(1, 2))

def build_black_box():
    def query_scores(x):
        with open("queries.txt", "a") as file:
            file.write("x" * len(x))
        return np.asarray(x).mean(axis=(1, 2))
    return query_scores

def build_segmenter():
    return ja.as_model(lambda x: 50 * x, input_shape=(8, 8, 3))
"""


@pytest.fixture(autouse=True)
def _project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(MODEL_SCRIPT)
    np.savez("data.npz", images=IMAGES, labels=IMAGES.mean(axis=(1, 2)).argmax(axis=1))
    for directory in ("photos", "maps"):
        (tmp_path / directory).mkdir()
    for index, pixels in enumerate(IMAGES):
        Image.fromarray(pixels).save(f"photos/{index}.png")
        label_map = Image.fromarray(pixels.argmax(axis=2).astype(np.uint8)).convert("P")
        label_map.putpalette(RNG.integers(0, 256, 768).tolist())
        label_map.save(f"maps/{index}.PNG")


def run_evaluation(builder_name, flags):
    model_source = f"models.py:{builder_name}"
    assert main(["evaluate", "--model", model_source, "--out", "run", *flags.split()]) == 0


def test_patch_and_rotation_produce_comparison_table():
    run_evaluation("build_channel_mean", "--data data.npz --patch 4 --shift 0 --rotate 10")
    headings, row = ja.load_comparison("run").table()
    assert headings[2:] == ["Patch 4 x 4", "Rotation 10, shift 0", "Worst case"]
    assert (row[1], row[2], row[4]) == ("100.0", "0.0", "0.0")


def test_reported_query_count_equals_queries_received_by_black_box(tmp_path, capsys):
    run_evaluation(
        "build_black_box", "--data data.npz --size 8 --allow-chance --access scores --queries 20"
    )
    (run,) = ja.load_report("run").runs
    assert len((tmp_path / "queries.txt").read_text()) == run.queries["total"] <= 80
    assert f"The model received {run.queries['total']} queries" in capsys.readouterr().out
    charts = re.findall(r'svg\+xml;base64,([^"]+)', (tmp_path / "run/report.html").read_text())
    texts = ["".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for svg in charts]
    assert ["queries per image" in text for text in texts] == [False, True]


def test_segmentation_goal_crops_label_maps_like_images(capsys):
    run_evaluation("build_segmenter", "--data photos --labels maps --goal segmentation")
    (run,) = ja.load_report("run").runs
    sorted_channels = np.sort(IMAGES[:, :, 2:10].astype(int), axis=3)
    margins = sorted_channels[..., 2] - sorted_channels[..., 1]
    accuracy = run.scores["pixel accuracy"]
    assert accuracy["clean"] == 1
    assert np.mean(margins > 16) <= accuracy["attacked"] <= np.mean(margins >= 16)
    assert "Mean IoU: 1.0000 clean" in capsys.readouterr().out


def test_away_goal_accepts_unlabeled_images():
    run_evaluation("build_channel_mean", "--data photos --goal away --eps 0.1")
    (run,) = ja.load_report("run").runs
    clean, adversarial = (images.mean(axis=(1, 2)) for images in (IMAGES / 255, run.images))
    norm_products = np.prod(np.linalg.norm([clean, adversarial], axis=2), axis=0)
    similarities = np.sum(clean * adversarial, axis=1) / norm_products
    assert run.scores["cosine similarity"]["attacked"] == pytest.approx(similarities.mean())
    assert similarities.max() < 0.99
