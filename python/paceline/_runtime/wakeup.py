"""The socket through which the core's threads wake an event loop."""

import contextlib
import os
import socket
from typing import Any

from .._native import Driver

# Drivers inherited across `fork` are never dropped: that would cancel the parent's calls.
_inherited_drivers: list[Driver] = []


class WakeupSocket:
    """A `Driver`, and the socket that becomes readable when one of its calls can progress."""

    def __init__(self) -> None:
        self.socket, writer = socket.socketpair()
        self.socket.setblocking(False)
        writer.setblocking(False)
        self.driver = Driver(writer.detach())
        self._owner_pid = os.getpid()

    def drain_completed(self) -> list[Any]:
        """Empty the socket, poll the ready calls, and return the waiters of completed ones."""
        with contextlib.suppress(BlockingIOError):
            self.socket.recv(4096)
        return self.driver.poll_ready_calls()

    def close(self) -> None:
        """Cancel the pending calls and close the socket."""
        if self._owner_pid == os.getpid():
            self.driver.close()
        else:
            _inherited_drivers.append(self.driver)
        self.socket.close()
