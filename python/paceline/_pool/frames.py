"""Reads the call stack."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TypeAlias

# A module's name and the name of a function in it.
Location: TypeAlias = tuple[str, str]


def walk_stack(frame: FrameType | None) -> Iterator[tuple[Location, FrameType]]:
    """Yield `frame` and its callers, innermost first."""
    while frame is not None:
        yield (frame.f_globals.get("__name__") or "", frame.f_code.co_name), frame
        frame = frame.f_back


def get_main_frame() -> FrameType | None:
    """Return the innermost frame of the stack on which this process started."""
    if greenlet := sys.modules.get("greenlet"):
        root = greenlet.getcurrent()
        while root.parent is not None:
            root = root.parent
        # gevent patches `threading` to identify greenlets, and each greenlet has its own stack.
        if root.gr_frame is not None and _is_patched_by_gevent():
            frame: FrameType = root.gr_frame
            return frame
    return sys._current_frames().get(threading.main_thread().ident or 0, sys._getframe())


def _is_patched_by_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and monkey.is_module_patched("threading")
