"""Middleware for any ASGI app. It limits HTTP requests and WebSocket handshakes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ._http.adapter import Adapter, derive_identity
from ._http.admission import AdmittedRequest, Rejection, store_decision
from ._http.asgi_response import App, Receive, ResponseObserver, Scope, Send, send_rejection
from ._http.callbacks import wait_async
from ._http.handler import RequestHandler
from ._http.messages import Response
from ._http.options import Limit, Options
from ._http.starlette_routes import describe_app
from ._native import SendWithHeaders, decode_asgi_headers
from .http import get_client_key

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["RateLimitMiddleware", "Request", "Response", "get_client_key"]


class Request:
    """The argument of `key`, `cost`, `skip` and limit functions.

    Attributes:
        scope: The ASGI scope.
    """

    __slots__ = ("scope",)

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    @property
    def client(self) -> str:
        """The client's normalised address, which is the default key."""
        return get_client_key(self)

    @property
    def method(self) -> str:
        """The method, in upper case. It is `GET` for a WebSocket handshake."""
        return str(self.scope.get("method", "GET"))

    @property
    def path(self) -> str:
        """The path, without the query."""
        return str(self.scope["path"])

    @property
    def headers(self) -> dict[str, str]:
        """The headers, by lower-case name. Repeated lines are joined by commas."""
        return decode_asgi_headers(self.scope["headers"])


class RateLimitMiddleware(Adapter):
    """Limits every request to `app`. The default key is the client's address.

    `limit` is limit text, a function of the `Request` that returns it, or a `Limiter`. A custom
    `refusal` returns an ASGI app, such as a Starlette response. The request's `Decision` is
    `scope["paceline.decision"]`.
    """

    def __init__(self, app: App, limit: Limit | None = None, **options: Unpack[Options]) -> None:
        self.app = app
        identity = derive_identity(f"asgi {describe_app(app)}", limit, options)
        self._handler = RequestHandler(limit, options, identity)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._handler
        key_function = handler.key_function
        request = key_function and Request(scope)
        state = handler.policy.start_asgi_request(
            scope, handler.limiter, key_function, request, send
        )
        if type(state) is SendWithHeaders:
            return await self.app(scope, receive, state)
        if state is None:
            return await self.app(scope, receive, send)
        result = await handler.resume_request(Request(scope), state, wait_async, handler.limiter)
        if isinstance(result, Rejection):
            return await send_rejection(result, scope, receive, send)
        store_decision(scope, result)
        if isinstance(result, AdmittedRequest):
            return await self._call_tracked(result, scope, receive, send)
        await self.app(scope, receive, SendWithHeaders(send, scope))

    async def _call_tracked(
        self, admitted: AdmittedRequest, scope: Scope, receive: Receive, send: Send
    ) -> None:
        observer = ResponseObserver(receive, [admitted])
        send = functools.partial(observer.relay_send, SendWithHeaders(send, scope))
        try:
            await self.app(scope, observer.relay_receive, send)
        finally:
            await observer.close()
