"""`jaxadv evaluate` and `jaxadv train` with built-in models on CIFAR-10 data."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxadv as ja
from jaxadv.cli.main import main


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_runs(output_directory):
    """Return each run in `output_directory`/report.json, merged with the arrays of its npz file."""
    runs = json.loads((output_directory / "report.json").read_text())["runs"]
    return [{**run, **np.load(output_directory / run["adversarial"])} for run in runs]


def test_evaluate_defaults_to_bundled_model_and_sample(tmp_path, capsys, bundled):
    assert main(["evaluate"]) == 0
    assert "a small bundled sample" in capsys.readouterr().out
    (output_directory,) = (tmp_path / "runs").iterdir()
    (run,) = read_runs(output_directory)
    sample = ja.load_dataset("cifar10-sample")
    is_correct = ja.predict(bundled, run["images"]).argmax(axis=1) == sample.labels

    assert run["eps"] == 8 / 255
    assert run["robust_accuracy"] == is_correct.mean() < 0.1 < 0.8 < run["clean_accuracy"]
    np.testing.assert_array_equal(run["success"], ~is_correct)
    assert np.abs(run["images"] - sample.images / np.float32(255)).max() <= 8 / 255
    assert run["forward_passes"] > run["backward_passes"] > 0
    assert {"seconds", "compile_seconds"} <= run.keys()
    assert Image.open(output_directory / "examples.png").width > 500


def test_evaluate_applies_center_epsilon_in_targeted_quantized_attack(tmp_path):
    flags = (
        "--eps 8/255 --eps 3/255 --center-size 16 --center-eps 2/255 --grid --attack pgd --steps 10"
    )
    assert main(["evaluate", *flags.split(), "--target", "Dog", "--out", "out"]) == 0
    clean_images = ja.load_dataset("cifar10-sample").images
    runs = read_runs(tmp_path / "out")
    assert [run["eps"] for run in runs] == [8 / 255, 3 / 255]
    for run, expected_max in zip(runs, (8, 3), strict=True):
        perturbation = np.abs(run["images"] * 255 - clean_images)
        assert (perturbation.max(), perturbation[:, 8:24, 8:24].max()) == (expected_max, 2)
        assert (run["prediction"][run["success"]] == 5).all()


def test_evaluate_loads_model_saved_by_train(tmp_path, capsys, small_cifar10):
    data_flags = ["--data", str(small_cifar10)]
    flags = "--epochs 1 --batch-size 16 --width 2 --augmentation ioai --stem cifar --float16"
    assert main(["train", *data_flags, *flags.split(), "--out", "net"]) == 0
    assert "jaxadv evaluate --model net" in capsys.readouterr().out
    files = filter(Path.is_file, Path("net").rglob("*"))
    assert [file for file in files if bytes(tmp_path) in file.read_bytes()] == []
    flags = "--model net --attack fgsm --norm l2 --eps 0 --limit 5 --allow-chance --out out"
    assert main(["evaluate", *data_flags, *flags.split()]) == 0
    (run,) = read_runs(tmp_path / "out")
    assert run["images"].shape == (5, 32, 32, 3)
    assert run["robust_accuracy"] == run["clean_accuracy"]
