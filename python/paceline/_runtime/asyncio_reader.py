"""Connects an asyncio loop to its `Driver`."""

import asyncio
import contextvars
import functools
import weakref
from typing import Any

from .._native import Driver
from .wakeup import WakeupSocket


class LoopReader:
    """Only the loop references this, so closing the loop finalizes it and cancels its calls."""

    def __init__(self, loop: asyncio.AbstractEventLoop, drivers: dict[int, Driver]) -> None:
        self._wakeup = WakeupSocket()
        self._drivers = drivers
        self._loop_id = id(loop)
        self._io_descriptor: int | None = None
        drivers[self._loop_id] = self._wakeup.driver
        try:
            loop.add_reader(self._wakeup.socket.fileno(), self._handle_wakeup)
        except NotImplementedError:
            # Windows' proactor loop has no `add_reader`.
            self._task = loop.create_task(self._read_socket(loop))
        else:
            # The driver outlives the loop in `drivers`, so its reference must be weak.
            self._wakeup.driver.enable_io(
                functools.partial(LoopReader._watch_io, weakref.proxy(self))
            )

    def _watch_io(self, descriptor: int | None) -> None:
        loop = asyncio.get_running_loop()
        if self._io_descriptor is not None:
            loop.remove_reader(self._io_descriptor)
        self._io_descriptor = descriptor
        if descriptor is not None:
            # The loop keeps the current context with the reader, which must not be a caller's.
            contextvars.Context().run(loop.add_reader, descriptor, self._handle_io)

    def _handle_io(self) -> None:
        self._wake_waiters(self._wakeup.driver.poll_ready_calls())

    def _handle_wakeup(self) -> None:
        self._wake_waiters(self._wakeup.drain_completed())

    @staticmethod
    def _wake_waiters(completed: list[Any]) -> None:
        waiters = iter(completed)
        try:
            for waiter in waiters:
                waiter.wake()
        finally:
            # Waiters remain if a task raised KeyboardInterrupt or SystemExit; the loop may resume.
            for waiter in waiters:
                waiter.wake_soon()

    async def _read_socket(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while await loop.sock_recv(self._wakeup.socket, 1):
                for waiter in self._wakeup.drain_completed():
                    waiter.wake_soon()
        finally:
            self.__del__()

    def __del__(self) -> None:
        # `_loop_id` is unset if `socketpair` failed.
        if hasattr(self, "_loop_id"):
            if self._drivers.get(self._loop_id) is self._wakeup.driver:
                del self._drivers[self._loop_id]
            self._wakeup.close()
