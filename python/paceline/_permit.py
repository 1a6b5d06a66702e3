"""Permits, which hold a slot of each `concurrent` rule until they are released."""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ._native import Decision, PermitHandle

if TYPE_CHECKING:
    import typing_extensions

    D = typing_extensions.TypeVar("D", bound=Decision, default=Decision, covariant=True)
else:
    D = TypeVar("D", bound=Decision, covariant=True)


class Permit(Generic[D]):
    """An admitted call that is in progress. Release it, or use it in `with` or `async with`.

    A permit that is garbage collected is released too. Releasing keeps the rate charge, which
    `decision` can refund or settle.
    """

    __module__ = "paceline"
    __slots__ = ("_handle", "decision")

    def __init__(self, handle: PermitHandle, decision: D) -> None:
        self._handle = handle
        self.decision = decision

    @property
    def lost(self) -> bool:
        """Whether a slot was not renewed within `permit_ttl`, so that another call may hold it."""
        return self._handle.lost

    def release(self) -> None:
        """Free the slots. A second release does nothing."""
        self._handle.release()

    async def release_async(self) -> None:
        """`release` that never blocks the event loop. It never suspends, so it always completes."""
        self._handle.release_detached()

    def __enter__(self) -> Permit[D]:
        return self

    def __exit__(self, *exception: object) -> None:
        self._handle.release()

    async def __aenter__(self) -> Permit[D]:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._handle.release_detached()


class PermitRequest(Coroutine[Any, Any, Permit[D]]):
    """A coroutine that returns a `Permit`, and an async context manager that also releases it."""

    __slots__ = ("_coroutine", "_permit")

    def __init__(self, coroutine: Coroutine[Any, Any, Permit[D]]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Permit[D]]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Permit[D]:
        self._permit = await self._coroutine
        return self._permit

    async def __aexit__(self, *exception: object) -> None:
        await self._permit.release_async()


class EnteredPermits:
    """The permits of the `with limiter:` blocks that are running, in any thread or task."""

    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: list[tuple[int, Permit]] = []

    def add_permit(self, frame_id: int, permit: Permit) -> None:
        self._entries.append((frame_id, permit))

    def pop_permit(self, frame_id: int) -> Permit:
        """Remove the last permit of the frame that runs the `with` statement.

        An `ExitStack` exits in another frame than it entered in, and gets the oldest permit.
        That frees the same number of slots, since all are on one key.
        """
        while True:
            entries = self._entries.copy()
            entry = next((it for it in reversed(entries) if it[0] == frame_id), entries[0])
            try:
                self._entries.remove(entry)
            except ValueError:
                continue  # Another thread removed it first.
            return entry[1]
