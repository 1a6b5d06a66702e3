"""Runs an `on_refusal` callback."""

import contextvars
import logging
from collections.abc import Callable

from ._callables import check_callable, is_async
from ._native import Decision


class RefusalNotifier:
    """Calls one limiter's `on_refusal` in the refused caller's context, and logs its exceptions."""

    def __init__(self, callback: Callable[[str, Decision], object]) -> None:
        check_callable("on_refusal", callback)
        if is_async(callback):
            raise TypeError("on_refusal must be a sync function, got a coroutine function")
        self._callback = callback

    def __call__(
        self, key: str, decision: Decision, caller_context: contextvars.Context | None
    ) -> None:
        try:
            if caller_context is None:
                self._callback(key, decision)
            else:
                caller_context.copy().run(self._callback, key, decision)
        except Exception:
            logging.getLogger("paceline").exception("on_refusal raised for key %.100r", key)
