"""Seeded runs must reproduce the results of commit 5db3373; see `support/pinned_runs.py`."""

import os
import subprocess
import sys

import numpy as np
import pinned_runs
import pytest
from paths import SUPPORT_DIRECTORY

EXPECTED_RESULTS = pinned_runs.load_results()
PASS_COUNT_TOLERANCE = 0.1
ARRAY_TOLERANCES = {"distance": {"rtol": 0.01}, "score": {"atol": 2e-3}}
# The pass counts of `ja.attack(ja.auto())` depend on the self-test schedule, which may change.
RUNS_WITH_UNPINNED_PASS_COUNTS = {"auto_linf", "auto_l0"}


def test_every_run_has_a_recorded_result():
    assert EXPECTED_RESULTS.keys() == pinned_runs.RUNS.keys()


@pytest.mark.parametrize("name", pinned_runs.RUNS)
def test_run_reproduces_the_recorded_result(name):
    if name.startswith("torch"):
        pytest.importorskip("torch", reason="requires PyTorch")
    actual, expected = pinned_runs.compute_result(name), EXPECTED_RESULTS[name]
    assert actual.keys() == expected.keys()
    assert actual["success"] == expected["success"]
    for key in expected.keys() & ARRAY_TOLERANCES.keys():
        np.testing.assert_allclose(actual[key], expected[key], **ARRAY_TOLERANCES[key], err_msg=key)
    if name not in RUNS_WITH_UNPINNED_PASS_COUNTS:
        for key in expected.keys() & {"forward_passes", "backward_passes"}:
            assert actual[key] == pytest.approx(expected[key], rel=PASS_COUNT_TOLERANCE), key


def test_runs_reproduce_recorded_results_with_default_xla_flags():
    """Run with XLA optimizations and two devices, which `conftest.py` disables for other tests."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment["JAX_NUM_CPU_DEVICES"] = "2"
    script_path = SUPPORT_DIRECTORY / "default_options_job.py"
    subprocess.run([sys.executable, script_path], env=environment, check=True)
