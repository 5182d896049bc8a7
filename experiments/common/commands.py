"""Run the `jaxadv` command line in a subprocess."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


def format_options(options):
    """Return the dict `options` as a list of `--name=value` arguments."""
    return [f"--{name}={value}" for name, value in options.items()]


def start_command(*arguments, python=sys.executable, cwd=None, **environment):
    """Start `python -m jaxadv` with `arguments` in `cwd`, and return the process.

    `environment` contains additional environment variables. Standard output is discarded.
    """
    return subprocess.Popen(
        [python, "-m", "jaxadv", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.DEVNULL,
    )


def run_command(*arguments, **options):
    """Run `start_command(*arguments, **options)`, and return its wall time and peak memory."""
    start_time = time.perf_counter()
    process, peak_kilobytes = start_command(*arguments, **options), "0"
    # Poll VmHWM, because on Linux a child process inherits its parent's peak memory in ru_maxrss.
    status_path = Path(f"/proc/{process.pid}/status")
    while process.poll() is None:
        with contextlib.suppress(OSError, TypeError):  # the process has just exited
            peak_kilobytes = re.search(r"VmHWM:\s*(\d+)", status_path.read_text())[1]
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(
            f"jaxadv exited with code {process.returncode} for {arguments=}; expected exit code 0."
        )
    return {"seconds": time.perf_counter() - start_time, "peak_mb": int(peak_kilobytes) / 1024}
