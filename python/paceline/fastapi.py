"""A dependency that limits FastAPI routes, routers and apps, including WebSocket handshakes."""

import functools
import inspect
from collections.abc import Awaitable, Sequence
from typing import Any, NoReturn, cast

from fastapi import params
from fastapi.requests import HTTPConnection
from typing_extensions import Unpack

from ._http.adapter import derive_identity
from ._http.admission import AdmittedRequest, Rejection, store_decision
from ._http.asgi_response import App, ResponseObserver, Scope, send_rejection
from ._http.callbacks import wait_async
from ._http.fastapi_hooks import (
    CustomRefusalError,
    RejectionError,
    RouteDependency,
    find_rate_limits,
    install_hooks,
)
from ._http.handler import CheckResult, RequestHandler
from ._http.limiters import RouteCacheKey
from ._http.options import CommonOptions, Limit, Options, RequestFunction
from ._http.routes import select_template
from ._http.starlette_routes import iterate_routes
from ._limiter import Limiter
from ._native import format_route_name, normalize_method
from .http import get_client_key

__all__ = ["RateLimit", "get_client_key"]


class RateLimit(RouteDependency):
    """Use as `dependencies=[Depends(RateLimit("5/minute"))]`. Each endpoint and method has its own
    budget, unless `name` or a `Limiter` is given.

    `limit`, `key`, `cost` and `skip` take a function of the request or a `Depends(...)`.
    Refusals are raised as `HTTPException`; a custom `refusal` returns a `Response`. The
    dependency's value is the request's `Decision`, or `None` if the request was not limited.
    """

    def __init__(
        self,
        limit: Limit | params.Depends | None = None,
        *,
        key: RequestFunction | params.Depends | None = None,
        cost: int | RequestFunction | params.Depends = 1,
        skip: RequestFunction | params.Depends | None = None,
        limits: Sequence[tuple[Limiter, RequestFunction | params.Depends | None]] | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter("connection", keyword, annotation=HTTPConnection)]

        def convert_to_callback(source: Any) -> Any:
            if not isinstance(source, params.Depends):
                return source
            if len(parameters) == 1:
                resolve_client = params.Depends(self._resolve_client, use_cache=False)
                parameters.append(inspect.Parameter("client", keyword, default=resolve_client))
            name = f"dependency_{len(parameters)}"
            parameters.append(inspect.Parameter(name, keyword, default=source))
            return lambda request: request.scope["paceline.dependencies"][name]

        callbacks = {"key": key, "cost": cost, "skip": skip}
        converted = {name: convert_to_callback(source) for name, source in callbacks.items()}
        if limits is not None:
            converted["limits"] = [(limiter, convert_to_callback(it)) for limiter, it in limits]
        self._handler = RequestHandler(
            convert_to_callback(limit),
            cast(Options, {**options, **converted}),
            derive_identity("fastapi", limit, callbacks),
            is_per_route=True,
        )
        self.__signature__ = inspect.Signature(parameters)
        install_hooks()

    async def __call__(self, connection: HTTPConnection, **dependencies: Any) -> Any:
        connection.scope["paceline.dependencies"] = dependencies
        pending = self._check_request(connection)
        if pending is not None:
            await pending
        return connection.scope["paceline.results"][self]

    async def _resolve_client(self, connection: HTTPConnection) -> None:
        """Runs before the user's dependencies, so that they can call `get_client_key`."""
        self._handler.policy.open_asgi_request(connection.scope)

    def _check_request(
        self, connection: HTTPConnection, ignores_callbacks: bool = False
    ) -> Awaitable[None] | None:
        handler, scope = self._handler, connection.scope
        results = scope.setdefault("paceline.results", {})
        if self in results:
            return None
        limiter = handler.limiter
        if handler.limiters.is_per_route:
            # Routers and callable endpoints can be unhashable. The path guards against a reused id.
            get_item = scope.get
            path = getattr(get_item("route"), "path", None)
            cache_key = (id(get_item("router")), id(get_item("endpoint")), path, get_item("method"))
            limiter = handler.limiters.route_cache.get(cache_key)
            limiter = limiter or self._find_route_limiter(scope, cache_key)
        state = handler.policy.start_asgi_request(
            scope, None if ignores_callbacks else limiter, handler.key_function, connection, None
        )
        if type(state) is not tuple:
            results[self] = state
            return None
        resume = handler.charge_client if ignores_callbacks else handler.resume_request
        return self._apply_result(connection, resume(connection, state, wait_async, limiter))

    async def _apply_result(
        self, connection: HTTPConnection, pending: Awaitable[CheckResult]
    ) -> None:
        scope, result = connection.scope, await pending
        if isinstance(result, Rejection):
            _raise_rejection(scope, result)
        if isinstance(result, AdmittedRequest):
            _get_observer(connection).admitted_requests.append(result)
        scope["paceline.results"][self] = store_decision(scope, result)

    def _find_route_limiter(self, scope: Scope, cache_key: RouteCacheKey) -> Limiter:
        def derive_name(method: str) -> str:
            return self._derive_route_name(scope, method if scope["type"] == "http" else None)

        return self._handler.limiters.resolve_route(cache_key, derive_name)

    def _derive_route_name(self, scope: Scope, method: str | None) -> str:
        """Name the endpoint by the shortest of its paths on which this limit applies.

        `method` is `None` for a WebSocket handshake.
        """
        aliases = {
            template: _find_route_limits(route)
            for template, route in iterate_routes(scope.get("router"))
            if _is_alias(route, scope, method)
        }
        limited_aliases = [template for template, limits in aliases.items() if self in limits]
        if limited_aliases:
            template = select_template(limited_aliases)
            stack_index = aliases[template].index(self)
        else:
            # A frontend, an app inside third-party middleware, or a call from another dependency.
            template = select_template(aliases) if aliases else _get_request_template(scope)
            stack_index = len(aliases.get(template, ()))
            indexes = scope.setdefault("paceline.stack_indexes", {})
            stack_index += indexes.setdefault(self, len(indexes))
        if method is None:
            return format_route_name("GET", f"{template}#websocket", stack_index)
        return format_route_name(method, template, stack_index)


def _is_alias(route: Any, scope: Scope, method: str | None) -> bool:
    """Whether `route` leads to the endpoint and method of the request."""
    if "endpoint" not in scope or getattr(route, "endpoint", None) != scope["endpoint"]:
        return False
    methods = getattr(route, "methods", None)
    return method in set(map(normalize_method, methods)) if methods else method is None


def _find_route_limits(route: Any) -> list[RouteDependency]:
    limits = find_rate_limits(getattr(route, "dependant", None))
    return [limit for limit in limits if limit._handler.limiters.is_per_route]


def _get_request_template(scope: Scope) -> str:
    fastapi_state = scope.get("fastapi", {})
    if "frontend_path" in fastapi_state:
        path, own_parameters = "/{frontend}", {}
    else:
        # Recent versions keep an included route's full path apart from the route.
        route = fastapi_state.get("effective_route_context") or scope["route"]
        route = getattr(route, "starlette_route", None) or route
        path, own_parameters = route.path, route.param_convertors
    # The client chooses a mount's parameters, so such a prefix cannot be part of the name.
    if "app_root_path" in scope and scope["path_params"].keys() <= own_parameters.keys():
        return str(scope["root_path"]).removeprefix(scope["app_root_path"]) + path
    return path


def _get_observer(connection: Any) -> ResponseObserver:
    scope = connection.scope
    observer: ResponseObserver | None = scope.get("paceline.observer")
    if observer is None:
        observer = scope["paceline.observer"] = ResponseObserver(connection.receive, [])
        exit_stack = scope["fastapi_middleware_astack"]
        exit_stack.callback(scope.pop, "paceline.observer")
        exit_stack.push_async_callback(observer.close)
    return observer


def _raise_rejection(scope: Scope, rejection: Rejection) -> NoReturn:
    if rejection.custom_response is None and scope["type"] == "http":
        headers = dict(scope["paceline.context"].merge_headers([]))
        raise RejectionError(rejection.status, rejection.body, headers)
    exception_handlers, _ = scope["starlette.exception_handlers"]
    exception_handlers[CustomRefusalError] = _handle_custom_refusal
    raise CustomRefusalError(rejection)


async def _handle_custom_refusal(connection: HTTPConnection, error: CustomRefusalError) -> App:
    return functools.partial(send_rejection, error.rejection)
