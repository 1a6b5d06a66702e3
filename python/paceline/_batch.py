"""All-or-none calls on several limiters of one store."""

from collections.abc import Iterable
from typing import TypeAlias

from . import _native
from ._limiter import Limiter
from ._native import Decisions
from ._permit import Permit, PermitRequest
from ._runtime.awaiting import await_call
from ._types import Key, Seconds

Item: TypeAlias = tuple[Limiter, Key, int] | tuple[Limiter, Key]


def try_acquire_all(items: Iterable[Item]) -> Decisions:
    """Charge every `(limiter, key, cost)` item now, or none. The limiters share one store."""
    return _native.try_acquire_all(items).wait()


async def try_acquire_all_async(items: Iterable[Item]) -> Decisions:
    """`try_acquire_all` that never blocks the event loop."""
    return await await_call(_native.try_acquire_all(items))


def acquire_all(
    items: Iterable[Item], timeout: Seconds | None = None, *, priority: int = 0
) -> Decisions:
    """Wait until every item can be charged at once. Raises `RateLimited` if `timeout` is short."""
    return _native.acquire_all(items, timeout, priority).wait()


async def acquire_all_async(
    items: Iterable[Item], timeout: Seconds | None = None, *, priority: int = 0
) -> Decisions:
    """`acquire_all` that never blocks the event loop."""
    return await await_call(_native.acquire_all(items, timeout, priority))


def acquire_permit_all(
    items: Iterable[Item], timeout: Seconds | None = None, *, priority: int = 0
) -> Permit[Decisions]:
    """`acquire_all` with one permit that holds a slot of each item's `concurrent` rule."""
    handle = _native.acquire_permit_all(items, True, timeout, priority).wait()
    return Permit(handle, handle.decisions)


def acquire_permit_all_async(
    items: Iterable[Item], timeout: Seconds | None = None, *, priority: int = 0
) -> PermitRequest[Decisions]:
    """`acquire_permit_all` for `await` or `async with`. It never blocks the event loop."""

    async def request_permit() -> Permit[Decisions]:
        handle = await await_call(_native.acquire_permit_all(items, True, timeout, priority))
        return Permit(handle, handle.decisions)

    return PermitRequest(request_permit())
