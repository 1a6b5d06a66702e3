"""ASGI types, and the observer that reports how the response to an admitted request ended."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

from .._native import SendWithHeaders, decode_asgi_headers
from .admission import AdmittedRequest, Rejection
from .callbacks import wait_async
from .messages import PLAIN_TEXT, Response

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

# Trio cancels a call whose deadline has passed even if its result is ready.
_TRIO_PROBE_SECONDS = 0.001
_START_MESSAGES = ("http.response.start", "websocket.http.response.start")
_BODY_MESSAGES = (
    "http.response.body",
    "http.response.pathsend",
    "http.response.zerocopysend",
    "websocket.http.response.body",
)


class ResponseObserver:
    """Relays one request's ASGI messages, and records its outcome in `admitted_requests`."""

    def __init__(self, receive: Receive, admitted_requests: list[AdmittedRequest]) -> None:
        self.admitted_requests = admitted_requests
        self._receive = receive
        self._start_message: Message = {}
        self._active_receive_count = 0
        self._is_disconnected = False
        self._disconnect_probe: asyncio.Future[Message] | None = None

    async def relay_receive(self) -> Message:
        """The app's `receive`. It returns first any message that the disconnect probe read."""
        probe, self._disconnect_probe = self._disconnect_probe, None
        self._active_receive_count += 1
        try:
            message = await (probe or self._receive())
        finally:
            self._active_receive_count -= 1
        self._is_disconnected |= message["type"] == "http.disconnect"
        return message

    async def relay_send(self, send: Send, message: Message) -> None:
        """Pass `message` to `send`. A refund precedes the last chunk, and so the next request."""
        message_type = message["type"]
        if message_type in _START_MESSAGES:
            # ASGI allows a one-shot iterable of headers.
            message = {**message, "headers": list(message.get("headers", ()))}
            self._start_message = message
        elif message_type == "websocket.accept":
            await self._record_outcome(Response(101, {}))
        elif message_type in _BODY_MESSAGES and not message.get("more_body"):
            await self._record_completion(is_http=message_type.startswith("http."))
        await send(message)

    async def close(self) -> None:
        """Call once the app has returned. A request with no recorded outcome was aborted."""
        if self._disconnect_probe is not None:
            self._disconnect_probe.cancel()
        # The stack finishes every request even if a cancellation interrupts one.
        async with contextlib.AsyncExitStack() as stack:
            for admitted in self.admitted_requests:
                stack.push_async_callback(admitted.finish, None, wait_async)

    async def _record_completion(self, is_http: bool) -> None:
        if not any(admitted.outcome_rule for admitted in self.admitted_requests):
            return
        if is_http and not self._active_receive_count and not self._is_disconnected:
            await self._probe_for_disconnect()
        start = self._start_message
        response = Response(start["status"], decode_asgi_headers(start["headers"]))
        await self._record_outcome(None if self._is_disconnected else response)

    async def _probe_for_disconnect(self) -> None:
        """A server reports a disconnect only through `receive`, which otherwise blocks."""
        if asyncio._get_running_loop() is None:
            with sys.modules["trio"].move_on_after(_TRIO_PROBE_SECONDS):
                await self.relay_receive()
            return
        probe = asyncio.ensure_future(self.relay_receive())
        await asyncio.sleep(0)
        self._disconnect_probe = probe

    async def _record_outcome(self, response: Response | None) -> None:
        for admitted in self.admitted_requests:
            await admitted.record_outcome(response, wait_async)


async def send_rejection(rejection: Rejection, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer an HTTP request or a WebSocket handshake with `rejection`."""
    send = SendWithHeaders(send, scope)
    if scope["type"] == "websocket":
        if "websocket.http.response" not in (scope.get("extensions") or {}):
            # Without this extension a server can reject a handshake only with 403.
            return await send({"type": "websocket.close", "code": 1008})
        send = _adapt_to_websocket(send)
    if rejection.custom_response is not None:
        custom_app: App = rejection.custom_response
        return await custom_app(scope, receive, send)
    body = rejection.body.encode()
    headers = [(b"content-type", PLAIN_TEXT.encode()), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": rejection.status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _adapt_to_websocket(send: Send) -> Send:
    def send_denial(message: Message) -> Awaitable[None]:
        return send({**message, "type": "websocket." + message["type"].removeprefix("websocket.")})

    return send_denial
