"""The errors that Paceline raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._native import Decision


class PacelineError(Exception):
    """The base of every error that Paceline raises."""

    __module__ = "paceline"


class ConfigError(PacelineError, ValueError):
    """Invalid limit text, URL, option, key or cost. No state was changed."""

    __module__ = "paceline"


class BadKeyError(ConfigError):
    """An invalid key. It is the only `ConfigError` that middleware maps to status 400."""


class StoreError(PacelineError):
    """The store failed, timed out or is full."""

    __module__ = "paceline"


class RateLimited(PacelineError):
    """A call was refused, or cannot be admitted within its timeout. Takes the `Decision`."""

    # Raised on every refusal, so it has no `__init__` and formats its message lazily.
    __module__ = "paceline"

    @property
    def decision(self) -> Decision:
        """The refusal, with its `retry_after`."""
        decision: Decision = self.args[0]
        return decision

    def __str__(self) -> str:
        format_refusal = getattr(self.args[0], "_format_refusal", None) if self.args else None
        return format_refusal() if format_refusal else super().__str__()
