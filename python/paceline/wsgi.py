"""Middleware for any WSGI app."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeAlias

from ._http.adapter import Adapter, derive_identity
from ._http.admission import AdmittedRequest, Rejection, TrackedBody, store_decision
from ._http.callbacks import run_sync, wait_blocking
from ._http.handler import RequestHandler
from ._http.messages import PLAIN_TEXT, Response
from ._http.options import Limit, Options
from ._native import RequestContext
from .http import get_client_key

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["RateLimitMiddleware", "Request", "Response", "get_client_key"]

Environ: TypeAlias = dict[str, Any]
Headers: TypeAlias = list[tuple[str, str]]
StartResponse: TypeAlias = Callable[..., Any]
App: TypeAlias = Callable[[Environ, Any], Iterable[bytes]]


class Request:
    """The argument of `key`, `cost`, `skip` and limit functions.

    Attributes:
        environ: The WSGI environment.
    """

    __slots__ = ("environ",)

    def __init__(self, environ: Environ) -> None:
        self.environ = environ

    @property
    def client(self) -> str:
        """The client's normalised address, which is the default key."""
        return get_client_key(self)

    @property
    def method(self) -> str:
        """The method, in upper case."""
        return str(self.environ["REQUEST_METHOD"])

    @property
    def path(self) -> str:
        """The path, without the query."""
        return _decode_path(self.environ, "SCRIPT_NAME") + _decode_path(self.environ, "PATH_INFO")

    @property
    def headers(self) -> dict[str, str]:
        """The headers, by lower-case name."""
        return {
            name.removeprefix("HTTP_").replace("_", "-").lower(): value
            for name, value in self.environ.items()
            if name.startswith(("HTTP_", "CONTENT_"))
        }


class RateLimitMiddleware(Adapter):
    """Limits every request to `app`. The default key is the client's address.

    `limit` is limit text, a function of the `Request` that returns it, or a `Limiter`. A custom
    `refusal` returns a WSGI app, such as a Werkzeug response. The request's `Decision` is
    `environ["paceline.decision"]`.
    """

    def __init__(self, app: App, limit: Limit | None = None, **options: Unpack[Options]) -> None:
        self.app = app
        self._handler = RequestHandler(limit, options, derive_identity("wsgi", limit, options))

    def __call__(self, environ: Environ, start_response: StartResponse) -> Iterable[bytes]:
        handler, request = self._handler, Request(environ)
        if handler.has_exempt_paths and handler.policy.is_exempt(
            request.path, _decode_path(environ, "PATH_INFO")
        ):
            return self.app(environ, start_response)
        limiter, key_function = handler.limiter, handler.key_function
        state = handler.policy.start_wsgi_request(environ, environ, limiter, key_function, request)
        if type(state) is RequestContext:
            return self.app(environ, _wrap_start_response(start_response, state))
        result = run_sync(handler.resume_request(request, state, wait_blocking, limiter))
        start_response = _wrap_start_response(start_response, state[0])
        if isinstance(result, Rejection):
            return _send_rejection(result, environ, start_response)
        store_decision(environ, result)
        if isinstance(result, AdmittedRequest):
            return _call_tracked(self.app, environ, start_response, result)
        return self.app(environ, start_response)


def _decode_path(environ: Environ, variable: str) -> str:
    path: str = environ.get(variable, "")
    return path.encode("latin-1").decode(errors="replace")


def _wrap_start_response(start_response: StartResponse, context: RequestContext) -> StartResponse:
    def start_with_headers(status: str, headers: Headers, exc_info: Any = None) -> Any:
        return start_response(status, context.merge_headers(headers), exc_info)

    return start_with_headers


def _send_rejection(
    rejection: Rejection, environ: Environ, start_response: StartResponse
) -> Iterable[bytes]:
    if rejection.custom_response is not None:
        custom_app: App = rejection.custom_response
        return custom_app(environ, start_response)
    body = rejection.body.encode()
    headers = [("Content-Type", PLAIN_TEXT), ("Content-Length", str(len(body)))]
    start_response(f"{rejection.status} {HTTPStatus(rejection.status).phrase}", headers)
    return [body]


def _call_tracked(
    app: App, environ: Environ, start_response: StartResponse, admitted: AdmittedRequest
) -> Iterable[bytes]:
    response: Response | None = None
    body: TrackedBody | None = None

    def record_start(status: str, headers: Headers, exc_info: Any = None) -> Any:
        nonlocal response
        response = Response(int(status[:3]), {name.lower(): value for name, value in headers})
        if body is not None:
            body.response = response
        return start_response(status, headers, exc_info)

    try:
        chunks = app(environ, record_start)
        body = TrackedBody(chunks, admitted, response)
    except BaseException:
        admitted.finish_sync(None)
        raise
    return body
