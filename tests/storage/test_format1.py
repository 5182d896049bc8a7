"""Finished and killed run directories that release 0.1 wrote; see `support/format1_jobs.py`."""

import json
import shutil
from pathlib import Path

import format1_jobs as jobs
import jax
import numpy as np
import pytest
from paths import FIXTURES_DIRECTORY
from problems import compute_perturbation_norms

import jaxadv as ja
from jaxadv.cli.main import main
from jaxadv.models import checkpoint


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES_DIRECTORY / "format1", tmp_path / "copy"))


# Release 0.1 identified a model only by the hash of its printed jaxpr.
requires_recorded_jax = pytest.mark.skipif(
    jax.__version__ != "0.10.2",
    reason="the stored model hash is of a jaxpr printed by JAX 0.10.2",
)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_rejected(run_job, directory, setting, **options):
    """Assert that `InputError` is raised, naming `directory` and `setting`, and no file changes."""
    files_before = read_files(directory)
    with pytest.raises(ja.InputError, match=setting) as error:
        run_job(directory, **options)
    assert directory in str(error.value)
    assert read_files(directory) == files_before


@pytest.mark.parametrize("directory", ["evaluate", "evaluate_pgd"])
def test_load_report_returns_every_stored_value(directory):
    report, dataset, model = ja.load_report(directory), jobs.make_dataset(), jobs.make_model()
    stored = json.loads(Path(directory, "report.json").read_text())
    assert stored["format_version"] == 1
    with np.load(f"{directory}/clean.npz") as arrays:
        for key in arrays:
            np.testing.assert_array_equal(getattr(report, key), arrays[key])
    for run, metrics in zip(report.runs, stored.pop("runs"), strict=True):
        assert {key: getattr(run, key) for key in metrics} == metrics
        with np.load(f"{directory}/{run.adversarial}") as arrays:
            for key in arrays.keys() - {"labels"}:
                np.testing.assert_array_equal(getattr(run, key), arrays[key])
        images = np.asarray(run.images)
        np.testing.assert_array_equal(model(images).argmax(axis=1) != dataset.labels, run.success)
        norms = compute_perturbation_norms(ja.Linf, images, dataset.images / np.float32(255))
        assert (norms <= run.eps).all()
    assert {key: report.about[key] for key in stored} == stored


def test_report_command_renders_stored_evaluations():
    assert not main(["report", "evaluate", "evaluate_pgd", "--out", "both.html"])
    assert "14.00%" in Path("both.html").read_text("utf-8")


@pytest.mark.parametrize("directory", ["evaluate", "evaluate-killed"])
def test_auto_version_1_is_rejected(directory):
    assert_rejected(jobs.run_evaluation, directory, "attack")


@requires_recorded_jax
@pytest.mark.parametrize("directory", ["evaluate_pgd", "evaluate_pgd-killed"])
def test_pgd_evaluation_resumes(directory):
    expected_runs = ja.load_report("evaluate_pgd").runs
    for run, expected in zip(jobs.run_pgd_evaluation(directory).runs, expected_runs, strict=True):
        np.testing.assert_array_equal(run.success, expected.success)
        np.testing.assert_allclose(run.images, expected.images, atol=1e-6)
        assert (run.broken_by, run.forward_passes) == (expected.broken_by, expected.forward_passes)


@pytest.mark.parametrize("directory", ["evaluate_pgd", "evaluate_pgd-killed"])
def test_evaluation_with_a_different_jaxpr_hash_is_rejected(directory):
    """Simulate a JAX version that prints the model's jaxpr differently."""
    path = Path(directory, "settings.json")
    stored = json.loads(path.read_text())
    stored["settings"]["model"] = "0" * 64
    path.write_text(json.dumps(stored))
    assert_rejected(jobs.run_pgd_evaluation, directory, "model")


def test_score_photos_reproduces_stored_scores():
    stored = json.loads(Path("attack/report.json").read_text())
    scores = ja.score_photos("attack", "photos", {"affine": jobs.make_model(2)}).summary()
    assert (scores["preprocess"], scores["success_rate"]) == ("paper", 1)
    assert scores["score"] == pytest.approx(stored["score"])
    for actual, expected in zip(scores["images"], stored["images"], strict=True):
        assert (actual["file"], actual["after"]) == (expected["file"], expected["after"])


@requires_recorded_jax
@pytest.mark.parametrize("directory", ["attack", "attack-killed"])
def test_photo_attack_resumes_with_paper_preprocessing(directory):
    first_photo = Path(directory, "p0.png").read_bytes()
    scores = jobs.run_photo_attack(directory, preprocess="paper")
    assert [image.success for image in scores.images] == [True] * 3
    assert Path(directory, "p0.png").read_bytes() == first_photo


@pytest.mark.parametrize("directory", ["attack", "attack-killed"])
def test_photo_attack_is_rejected_with_default_preprocessing(directory):
    assert_rejected(jobs.run_photo_attack, directory, "preprocess")


@pytest.mark.parametrize("path", ["train", "train/epoch-0002", "train-killed/epoch-0001"])
def test_load_model_loads_stored_checkpoint(path):
    model = ja.load_model(path)
    assert (model.class_names, model.input_shape) == (jobs.CLASS_NAMES, (4, 4, 3))
    weights = checkpoint.load_checkpoint(Path(path if "/" in path else "train/model"))[0]["weights"]
    np.testing.assert_array_equal(
        model.params["network"]["conv1"]["kernel"][...], weights["conv1.kernel"]
    )


@pytest.mark.parametrize(("directory", "remaining_steps"), [("train", []), ("train-killed", [4])])
def test_training_resumes(directory, remaining_steps):
    steps = []
    jobs.run_training(directory, progress=lambda step, *_: steps.append(step))
    assert steps == remaining_steps
    actual, expected = (
        checkpoint.load_checkpoint(Path(path, "model"))[0]["weights"]
        for path in (directory, "train")
    )
    np.testing.assert_allclose(actual["fc.kernel"], expected["fc.kernel"], atol=0.02)
