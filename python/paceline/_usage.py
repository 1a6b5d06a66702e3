"""The results of `get_usage`. They are dicts, so that JSON encoders accept them as they are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import UsageRow


class _Record(dict[str, Any]):
    """A dict whose items are also attributes."""

    __slots__ = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in self:
                raise AttributeError(f"{type(self).__name__} has no field {name!r}")
            return self[name]


class RuleUsage(_Record):
    """One key's usage of one rule. `rule` is its limit text, and `reset_after` is in seconds."""

    __module__ = "paceline"
    __slots__ = ()
    rule: str
    limit: int
    used: int
    remaining: int
    reset_after: float


class Usage(_Record):
    """One key's usage. `rules` is empty for `unlimited`, and `blocked_for` is 0 without a block."""

    __module__ = "paceline"
    __slots__ = ()
    rules: list[RuleUsage]
    blocked_for: float


def build_usage(row: UsageRow) -> Usage:
    """Convert a result of the native module."""
    rules, blocked_for = row
    fields = ("rule", "limit", "used", "remaining", "reset_after")
    return Usage(
        rules=[RuleUsage(zip(fields, rule, strict=True)) for rule in rules], blocked_for=blocked_for
    )
