"""Wrappers around FastAPI internals, installed by the first `RateLimit`.

A dependency cannot see the response, does not run when the body is malformed, and cannot add to
the OpenAPI schema. Each wrapper supplies one of these.
"""

import abc
import copy
import functools
import traceback
from collections.abc import Awaitable, Callable, Iterator
from json import JSONDecodeError
from typing import Any, TypeAlias

import fastapi.openapi.utils
import fastapi.routing
from fastapi import HTTPException, Request
from fastapi.dependencies.models import Dependant
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from fastapi.requests import HTTPConnection
from starlette.exceptions import HTTPException as StarletteHTTPException

from .._native import SendWithHeaders
from .adapter import Adapter
from .admission import Rejection
from .asgi_response import Receive, Scope, Send

RouteHandler: TypeAlias = Callable[[Request], Awaitable[Any]]

_REFUSAL_SCHEMA = {
    "description": "Too Many Requests",
    "headers": {
        "Retry-After": {
            "description": "Seconds until the same request is allowed",
            "schema": {"type": "integer"},
        }
    },
}
_DETAIL_SCHEMA = {"type": "object", "properties": {"detail": {"type": "string"}}}


class RouteDependency(Adapter):
    """The part of `RateLimit` that the wrappers call."""

    @abc.abstractmethod
    def _check_request(
        self, connection: HTTPConnection, ignores_callbacks: bool = False
    ) -> Awaitable[None] | None:
        """Charge the request once, and store the value in `scope["paceline.results"][self]`.

        Returns an awaitable if that is not complete yet.
        """


class RejectionError(HTTPException):
    """The 429, 400 or 503 response of a `RateLimit`."""


class CustomRefusalError(Exception):
    """Carries the response of a `refusal` function out of a dependency."""

    def __init__(self, rejection: Rejection) -> None:
        self.rejection = rejection


def find_rate_limits(dependant: Dependant | None) -> list[RouteDependency]:
    """Return the distinct `RateLimit`s below `dependant`, in the order in which they run."""

    def iterate_calls(parent: Dependant) -> Iterator[object]:
        for child in parent.dependencies:
            yield from iterate_calls(child)
            yield child.call

    calls = iterate_calls(dependant) if dependant else ()
    return list(dict.fromkeys(call for call in calls if isinstance(call, RouteDependency)))


@functools.cache
def install_hooks() -> None:
    """Install the wrappers, once per process."""
    for owner, name, wrap in (
        (AsyncExitStackMiddleware, "__call__", _wrap_router_entry),
        (fastapi.routing, "get_request_handler", _wrap_handler_factory),
        (fastapi.openapi.utils, "get_openapi_path", _wrap_openapi_path),
    ):
        original = getattr(owner, name)
        setattr(owner, name, functools.update_wrapper(wrap(original), original))


def _wrap_router_entry(original: Any) -> Callable[..., Any]:
    # This middleware encloses every HTTP, WebSocket and frontend route. It gets no coroutine
    # frame of ours, and nothing tracks a response until a `RateLimit` adds an observer.
    def enter_router(middleware: Any, scope: Scope, receive: Receive, send: Send) -> Any:
        scope["paceline.results"] = {}
        return original(middleware, scope, receive, SendWithHeaders(send, scope, True))

    return enter_router


def _wrap_handler_factory(original: Any) -> Callable[..., Any]:
    def get_request_handler(dependant: Dependant, *args: Any, **kwargs: Any) -> Any:
        if args or not find_rate_limits(dependant):
            return original(dependant, *args, **kwargs)
        return _LimitedRoute(original, dependant, kwargs).handle_request

    return get_request_handler


class _LimitedRoute:
    """The request handler of a route that has a `RateLimit`.

    Solving one dependency costs FastAPI several times as much as a decision. So limits that lead
    the dependency list are called directly, before the body is read, and left out of that list.
    """

    def __init__(
        self, create_handler: Callable[..., RouteHandler], dependant: Dependant, options: Any
    ) -> None:
        self._create_handler = create_handler
        self._dependant = dependant
        self._options = options
        self._overrides_provider = options.get("dependency_overrides_provider")
        self._has_body = options.get("body_field") is not None
        self._full_handler = create_handler(dependant, **options)
        self._split_dependencies()

    def _split_dependencies(self) -> None:
        dependant = self._dependant
        leading_limits: list[RouteDependency] = []
        reduced = copy.copy(dependant)
        reduced.dependencies = list(dependant.dependencies)
        for child in dependant.dependencies:
            limit = child.call
            if not isinstance(limit, RouteDependency) or child.dependencies or child.name:
                break
            # A callback may read the body, and a malformed one must still get FastAPI's 422.
            if self._has_body and limit._handler.has_callbacks:
                break
            leading_limits.append(limit)
        del reduced.dependencies[: len(leading_limits)]
        handler = self._create_handler(reduced, **self._options)
        self._plan = dependant.call, list(dependant.dependencies), leading_limits, handler

    async def handle_request(self, request: Request) -> Any:
        endpoint, dependencies, leading_limits, handler = self._plan
        # Other libraries edit a route's dependant after its creation.
        if endpoint is not self._dependant.call or dependencies != self._dependant.dependencies:
            self._split_dependencies()
            _, _, leading_limits, handler = self._plan
        if self._overrides_provider and self._overrides_provider.dependency_overrides:
            leading_limits, handler = [], self._full_handler
        for limit in leading_limits:
            if pending := limit._check_request(request):
                await pending
        try:
            return await handler(request)
        except (RequestValidationError, StarletteHTTPException) as error:
            if self._has_body and _is_body_error(error):
                await self._charge_malformed_request(request)
            raise

    async def _charge_malformed_request(self, request: Request) -> None:
        """Solve the dependencies up to the last limit, as FastAPI does for a schema violation."""
        overrides = getattr(self._overrides_provider, "dependency_overrides", {})
        results = request.scope["paceline.results"]
        limits = [limit for limit in find_rate_limits(self._dependant) if limit not in overrides]
        if all(limit in results for limit in limits):
            return
        required = Dependant(call=_return_nothing)
        for child in self._dependant.dependencies:
            if len(find_rate_limits(required)) < len(find_rate_limits(self._dependant)):
                required.dependencies.append(child)
        try:
            await self._create_handler(
                required, dependency_overrides_provider=self._overrides_provider
            )(request)
        except Exception as error:
            is_rejection = isinstance(error, RejectionError) and error.status_code != 400
            if is_rejection or isinstance(error, CustomRefusalError):
                raise
        # A limit whose key needs the body charges the client's address instead.
        for limit in limits:
            if pending := limit._check_request(request, ignores_callbacks=True):
                await pending


async def _return_nothing() -> None:
    pass


def _is_body_error(error: Exception) -> bool:
    """Whether FastAPI raised `error` while it parsed the body, before any dependency ran."""
    is_parser_error = getattr(error, "status_code", None) in (400, 413)
    function_names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return (is_parser_error or isinstance(error.__cause__, JSONDecodeError)) and (
        function_names.isdisjoint({"solve_dependencies", "run_endpoint_function"})
    )


def _wrap_openapi_path(original: Any) -> Callable[..., Any]:
    def get_openapi_path(*, route: Any, **kwargs: Any) -> Any:
        result = original(route=route, **kwargs)
        handlers = [limit._handler for limit in find_rate_limits(route.dependant)]
        enforcing = [handler for handler in handlers if not handler.is_dry_run]
        for operation in result[0].values() if enforcing else ():
            schema: dict[str, Any] = copy.deepcopy(_REFUSAL_SCHEMA)
            if any(handler.refusal is None for handler in enforcing):
                schema["content"] = {"application/json": {"schema": copy.deepcopy(_DETAIL_SCHEMA)}}
            operation.setdefault("responses", {}).setdefault("429", schema)
        return result

    return get_openapi_path
