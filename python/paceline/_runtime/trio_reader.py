"""Connects a Trio run to its `Driver`."""

from typing import TypeVar

import trio

from .._native import Driver, PendingCall
from .wakeup import WakeupSocket

T = TypeVar("T")

_driver = trio.lowlevel.RunVar[Driver | None]("paceline driver", None)


async def _read_socket(wakeup: WakeupSocket) -> None:
    try:
        while True:
            await trio.lowlevel.wait_readable(wakeup.socket)
            for waiter in wakeup.drain_completed():
                waiter.set()
    finally:
        _driver.set(None)
        wakeup.close()


async def await_call(call: PendingCall[T]) -> T:
    """Return the result of `call`. Cancellation refunds a charge that was already granted."""
    driver = _driver.get()
    if driver is None:
        wakeup = WakeupSocket()
        trio.lowlevel.spawn_system_task(_read_socket, wakeup)
        _driver.set(driver := wakeup.driver)
    waiter = trio.Event()
    result: T
    call_id, result = driver.start_call(call, waiter)
    if call_id:
        try:
            await waiter.wait()
        except BaseException:
            driver.cancel_call(call_id)
            raise
        result = driver.take_result(call_id)
    return result
