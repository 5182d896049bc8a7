"""Progress output and SIGINT handling of the command line."""

import signal
import subprocess
import sys
import threading

import pytest

from jaxadv.cli import display
from jaxadv.progress import report_count, report_phase

BLOCKING_MODEL_SOURCE = """
import concurrent.futures, time

def query_service(images):
    print("waiting", flush=True)
    time.sleep(600)

def classify_images(images):
    with concurrent.futures.ThreadPoolExecutor() as pool:  # `__exit__` joins the worker thread
        return pool.submit(query_service, images).result()

def build_model():
    return classify_images
"""


def test_show_progress_logs_periodically_while_a_phase_blocks(monkeypatch):
    lines, logged_event = [], threading.Event()

    def record_line(timestamp, line, **options):
        if "images" in line:
            lines.append(line)
            logged_event.set()

    monkeypatch.setattr(display, "LOG_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(display, "print", record_line, raising=False)
    with display.show_progress("Attacking") as update_progress, report_phase("Running PGD"):
        update_progress(1, 4)
        report_count(3, 1000)
        assert logged_event.wait(timeout=60)
    assert lines[0] == "Attacking 25%; Running PGD; 3 of 1,000 images"


def test_show_progress_draws_a_phase_bar_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    phase = report_phase("Running [pgd]")  # the brackets must not be parsed as Rich markup
    with display.show_progress("Attacking"):
        phase.__enter__()
        report_count(1, 4)
        print("result")
    phase.__exit__(None, None, None)
    output = capsys.readouterr()
    assert output.out == "result\n"
    assert all(text in output.err for text in ("Attacking", "Running [pgd]", "25%"))


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_sigint_terminates_a_command_blocked_in_a_model_query(tmp_path):
    (tmp_path / "service.py").write_text(BLOCKING_MODEL_SOURCE)
    arguments = "evaluate", "--model", "service.py:build_model", "--access", "scores"
    with subprocess.Popen(
        [sys.executable, "-m", "jaxadv", *arguments],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
        assert "Run the same command again to resume" in process.stderr.read()
