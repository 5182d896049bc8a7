"""Measure compile time separately from run time."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import jax


@dataclasses.dataclass
class Timing:
    """Wall-clock time. `seconds` excludes `compile_seconds`, which includes tracing."""

    seconds: float = 0.0
    compile_seconds: float = 0.0


@contextlib.contextmanager
def measure_time() -> Iterator[Timing]:
    """Yield a `Timing` whose fields are set when the context exits."""
    spans: list[tuple[float, float]] = []

    def record_span(event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    timing, started = Timing(), time.time()
    jax.monitoring.register_event_time_span_listener(record_span)
    try:
        yield timing
    finally:
        jax.monitoring.unregister_event_time_span_listener(record_span)
    covered = started
    # Compile intervals can overlap, so sum the length of their union.
    for start, end in sorted(spans):
        timing.compile_seconds += max(end - max(start, covered), 0)
        covered = max(covered, end)
    timing.seconds = time.time() - started - timing.compile_seconds
