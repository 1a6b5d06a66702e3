"""Types that the public signatures share."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any, Literal, Protocol, TypeAlias


class _HeaderMapping(Protocol):
    def items(self) -> Iterable[tuple[Any, Any]]: ...


Headers: TypeAlias = _HeaderMapping | Iterable[tuple[str | bytes, str | bytes]]
Key: TypeAlias = str | int
Seconds: TypeAlias = float | timedelta
OnStoreError: TypeAlias = Literal["raise", "local", "allow", "deny"]
LimitLookup: TypeAlias = Callable[[str], str | Awaitable[str | None] | None]
