"""Terminal output of the commands: tables and progress."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from jaxadv.progress import Status, listen_to_status

# The interval between progress lines when standard error is not a terminal.
LOG_INTERVAL_SECONDS = 15.0
SAMPLE_DATASET_NOTE = (
    "This is a small bundled sample. To use all 10,000 test images, add: --data cifar10"
)


def print_table(rows: Iterable[dict[str, str]]) -> None:
    """Print `rows` as a table. All rows have the same keys, which become the column headers."""
    table = Table()
    for row in rows:
        if not table.columns:
            for header in row:
                table.add_column(header, justify="right", overflow="fold")
        table.add_row(*row.values())
    Console(markup=False, emoji=False).print(table)


@contextlib.contextmanager
def show_progress(description: str) -> Iterator[Callable[..., None]]:
    """Show the progress of the job `description`; yield `update(completed, total, note)`.

    The progress of the job and its current phase is written to standard error, as progress bars on
    a terminal and as periodic log lines otherwise.
    """
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bars = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    )
    job_id, phase_id = (bars.add_task(text, total=None, note="") for text in (description, ""))

    def update_phase(status: Status) -> None:
        phase = bars.tasks[phase_id]
        # Assign directly, because `Progress.update` cannot reset these fields to None.
        phase.total, phase.finished_time = status.total, None
        note = f"{status.completed:,} of {status.total:,} images" if status.total else ""
        bars.update(phase_id, description=status.phase, completed=status.completed, note=note)

    def log_progress() -> None:
        start_time = time.monotonic()
        while not is_finished.wait(LOG_INTERVAL_SECONDS):
            job, phase = bars.tasks
            parts = [description + f" {job.percentage:.0f}%" * bool(job.total), job.fields["note"]]
            parts += [phase.description, phase.fields["note"]]
            seconds = time.monotonic() - start_time
            print(f"[{seconds:.0f} s]", "; ".join(filter(None, parts)), file=sys.stderr, flush=True)

    is_finished = threading.Event()
    if not console.is_terminal:
        threading.Thread(target=log_progress, daemon=True).start()
    try:
        with bars, listen_to_status(update_phase):
            yield lambda completed, total, note="": bars.update(
                job_id, completed=completed, total=total, note=note
            )
    finally:
        is_finished.set()
