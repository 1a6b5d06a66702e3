"""Awaits store calls and user callbacks, on an event loop or by blocking the thread."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

from .._native import PendingCall
from .._runtime.awaiting import await_call

T = TypeVar("T")
# Takes a `PendingCall` or an awaitable, and resolves to its result.
Wait: TypeAlias = Callable[[Any], Awaitable[Any]]

# `inspect.isawaitable` costs more than a decision, so these result types bypass it.
_SCALAR_TYPES = frozenset({str, int, bool, type(None)})


def wait_async(pending: Any) -> Awaitable[Any]:
    """The `Wait` of async frameworks."""
    awaitable: Awaitable[Any] = await_call(pending) if type(pending) is PendingCall else pending
    return awaitable


async def wait_blocking(pending: Any) -> Any:
    """The `Wait` of sync frameworks. It never suspends."""
    return pending.wait() if type(pending) is PendingCall else asyncio.run(_await_result(pending))


async def _await_result(pending: Awaitable[T]) -> T:
    return await pending


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only `wait_blocking`, without an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError(f"{coroutine!r} suspended in a synchronous adapter")


async def resolve_result(wait: Wait, result: Any) -> Any:
    """Return a callback's `result`, awaited if the callback is async."""
    if type(result) in _SCALAR_TYPES or not inspect.isawaitable(result):
        return result
    return await wait(result)
