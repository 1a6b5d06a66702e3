"""Waits for a `PendingCall` on an event loop. Each loop library is imported on first use."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from .._native import Decision, Driver, PendingCall

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from contextvars import Context

T = TypeVar("T")

# Keyed by `id(loop)`, so that this table keeps no loop alive.
_drivers: dict[int, Driver] = {}


def _import_and_get_running_loop() -> AbstractEventLoop | None:
    global _get_running_loop
    from asyncio import _get_running_loop

    return _get_running_loop()


_get_running_loop: Callable[[], AbstractEventLoop | None] = _import_and_get_running_loop


def _create_driver(loop: AbstractEventLoop) -> Driver:
    from contextvars import Context

    from .asyncio_reader import LoopReader

    # The loop keeps the current context with the reader, which must not be the first caller's.
    Context().run(LoopReader, loop, _drivers)
    return _drivers[id(loop)]


class Waiter:
    """The subset of asyncio's future protocol that `Task` and AnyIO use.

    `asyncio.Future` wakes its task through `call_soon`, which costs more than the decision.
    """

    __slots__ = ("_asyncio_future_blocking", "_context", "_loop", "_resume")

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._asyncio_future_blocking = True
        self._loop = loop
        self._resume: Callable[[Waiter], object] | None = None

    def add_done_callback(self, resume: Callable[[Waiter], object], *, context: Context) -> None:
        self._resume = resume
        self._context = context

    def done(self) -> bool:
        return self._resume is None

    def result(self) -> None:
        return None

    def cancel(self, msg: object = None) -> bool:
        # After `False`, the task raises CancelledError itself at its next step.
        self.wake_soon()
        return False

    def wake(self) -> None:
        """Run the task's next step now. Must be called from a loop callback, not from a task."""
        resume, self._resume = self._resume, None
        if resume is not None:
            self._context.run(resume, self)

    def wake_soon(self) -> None:
        self._loop.call_soon(self.wake)


@types.coroutine
def await_call(call: PendingCall[T]) -> Generator[Any, None, T]:
    """Return the result of `call`. Cancellation refunds a charge that was already granted."""
    loop = _get_running_loop()
    if loop is None:
        if "trio" not in sys.modules:
            raise RuntimeError("an async Paceline call needs a running asyncio or Trio event loop")
        from . import trio_reader

        return (yield from trio_reader.await_call(call).__await__())
    driver = _drivers.get(id(loop)) or _create_driver(loop)
    waiter = Waiter(loop)
    result: T
    call_id, result = driver.start_call(call, waiter)
    if call_id:
        try:
            yield waiter
        except BaseException:
            driver.cancel_call(call_id)
            raise
        result = driver.take_result(call_id)
    return result


async def settle_async(decision: Decision, actual: Any) -> None:
    """Implements `Decision.settle_async`."""
    await await_call(decision._settle(actual))


def find_gevent_wait() -> Callable[[PendingCall[Any]], Any] | None:
    """Return the cooperative wait function if gevent runs this thread. Imports gevent."""
    from .gevent_reader import is_gevent_active, wait_for_call

    return wait_for_call if is_gevent_active() else None
