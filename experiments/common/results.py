"""Read and write the JSON files in experiments/results/."""

import json
import os
import platform
from importlib import metadata
from pathlib import Path

import jax

RESULTS_DIRECTORY = Path(__file__).resolve().parents[1] / "results"


def save_results(name, results, packages=(), quiet=False):
    """Write `results` to results/<name>.json, with the hardware and the versions of `packages`.

    If `quiet` is false, also print the file's contents.
    """
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    processor = next((line.split(": ")[1] for line in lines if "model name" in line), None)
    content = {
        **results,
        "processor": processor or platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if lines else os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        "versions": {package: metadata.version(package) for package in ("jax", *packages)},
    }
    text = json.dumps(content, indent=2, default=lambda value: value.item())
    (RESULTS_DIRECTORY / f"{name}.json").write_text(text + "\n")
    if not quiet:
        print(text)


def save_row(name, row_name, row, packages=()):
    """Print `row` and store it under `row_name` in results/<name>.json, keeping the other rows."""
    print(row_name, json.dumps(row, default=lambda value: value.item()), flush=True)
    save_results(name, {"rows": load_rows(name) | {row_name: row}}, packages, quiet=True)


def load_rows(name):
    """Return the rows that `save_row` stored under `name`, or {} if there are none."""
    path = RESULTS_DIRECTORY / f"{name}.json"
    return json.loads(path.read_text()).get("rows", {}) if path.exists() else {}
