"""Publish progress updates from any module to the registered listener."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Status(NamedTuple):
    """The current `phase`, and its `completed` and `total` image counts if they are known."""

    phase: str
    completed: int = 0
    total: int | None = None


Listener = Callable[[Status], None]

_listener = contextvars.ContextVar[Listener | None]("listener", default=None)
_status = contextvars.ContextVar("status", default=Status(""))  # noqa: B039 (immutable)


@contextlib.contextmanager
def listen_to_status(listener: Listener) -> Iterator[None]:
    """Call `listener` with every status update of this thread."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def report_phase(phase: str) -> Iterator[None]:
    """Publish `phase` on entering the context, and restore the enclosing phase on exit."""
    enclosing = _status.get()
    _publish_status(Status(phase))
    try:
        yield
    finally:
        _publish_status(enclosing)


def report_count(completed: int, total: int) -> None:
    """Publish the `completed` and `total` image counts of the current phase."""
    if phase := _status.get().phase:
        _publish_status(Status(phase, completed, total))


def _publish_status(status: Status) -> None:
    _status.set(status)
    if listener := _listener.get():
        listener(status)
