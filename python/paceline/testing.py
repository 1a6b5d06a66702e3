"""Context managers for testing an application that uses Paceline. Each is process-wide."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from . import _native
from ._native import ManualClock

__all__ = ["disabled", "isolated"]


@contextmanager
def isolated(clock: ManualClock | None = None) -> Iterator[None]:
    """Redirect every limiter, existing ones too, to an empty memory store until the block ends."""
    with closing(_native.isolated(clock)):
        yield


@contextmanager
def disabled() -> Iterator[None]:
    """Admit every call until the block ends."""
    with closing(_native.disabled()):
        yield
