"""Blocking calls under gevent, which block only the calling greenlet."""

import os
import weakref
from typing import Any, TypeVar

import gevent
import gevent.event
import gevent.monkey

from .._native import PendingCall
from .wakeup import WakeupSocket

T = TypeVar("T")


class _HubReader:
    """Watches a hub's wakeup socket only while calls are pending, so that an idle hub can exit."""

    def __init__(self, hub: Any) -> None:
        self._wakeup = WakeupSocket()
        self._watcher = hub.loop.io(self._wakeup.socket.fileno(), 1)
        self._pending_count = 0

    def wait_for_call(self, call: PendingCall[T]) -> T:
        driver = self._wakeup.driver
        waiter = gevent.event.Event()
        result: T
        call_id, result = driver.start_call(call, waiter)
        if not call_id:
            return result
        self._pending_count += 1
        try:
            if self._pending_count == 1:
                self._watcher.start(self._wake_waiters)
            waiter.wait()
        except BaseException:
            driver.cancel_call(call_id)
            raise
        finally:
            self._pending_count -= 1
            if not self._pending_count:
                self._watcher.stop()
        result = driver.take_result(call_id)
        return result

    def _wake_waiters(self) -> None:
        for waiter in self._wakeup.drain_completed():
            waiter.set()

    def close(self) -> None:
        self._watcher.stop()
        self._wakeup.close()


_readers: weakref.WeakKeyDictionary[Any, _HubReader] = weakref.WeakKeyDictionary()


def is_gevent_active() -> bool:
    """Whether blocking this thread would block other greenlets."""
    is_patched: bool = gevent.monkey.is_module_patched("socket")
    return is_patched or isinstance(gevent.getcurrent(), gevent.Greenlet)


def wait_for_call(call: PendingCall[T]) -> T:
    """Return the result of `call`. Killing the greenlet cancels it."""
    hub = gevent.get_hub()
    if hub not in _readers:
        _readers[hub] = _HubReader(hub)
    return _readers[hub].wait_for_call(call)


def _close_inherited_readers() -> None:
    while _readers:
        _readers.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_readers)
