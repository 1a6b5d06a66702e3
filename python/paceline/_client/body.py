"""Holds a request's slot while its response body is read."""

from collections.abc import Callable
from typing import Any

from .._http.callbacks import Wait
from .._native import OutgoingRequest
from .sender import LimitedSender

# A larger body is not kept for `actual_cost`, which then sees an empty one.
MAX_RECORDED_BYTES = 16 << 20


class BodyTracker:
    """Records the body for `actual_cost`. As a context manager, it marks one read."""

    def __init__(
        self,
        sender: LimitedSender,
        outgoing: OutgoingRequest,
        copy_response: Callable[[bytes], Any],
    ) -> None:
        """`copy_response(body)` returns a complete response, for `actual_cost`."""
        self._sender, self.outgoing, self._copy_response = sender, outgoing, copy_response
        self._body = None if sender._actual_cost is None else bytearray()
        self._is_finished = False

    @property
    def is_needed(self) -> bool:
        """Whether there is a slot to release or a cost to settle."""
        return self._body is not None or self.outgoing.holds_slot

    def __enter__(self) -> None:
        self.outgoing.set_reading(True)

    def __exit__(self, exception_type: object, *exception: object) -> None:
        self.outgoing.set_reading(False)
        if exception_type is not None:
            self.outgoing.close()

    def record_chunk(self, chunk: bytes) -> None:
        if self._body is not None:
            self._body += chunk
            if len(self._body) > MAX_RECORDED_BYTES:
                self._body = None

    async def finish_request(self, wait: Wait) -> None:
        """Settle the cost and then release the slot, once."""
        if self._is_finished:
            return
        self._is_finished = True
        try:
            if self._sender._actual_cost is not None:
                body, self._body = bytes(self._body or b""), None
                await self._sender._settle_cost(self.outgoing, self._copy_response(body), wait)
        finally:
            self.outgoing.close()
