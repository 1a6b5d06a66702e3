"""A decorator for Django views and a middleware, both configured by `settings.PACELINE`."""

from __future__ import annotations

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.http import HttpResponse
from django.urls import URLResolver, get_resolver
from django.utils import translation
from django.utils.decorators import method_decorator

from ._errors import ConfigError
from ._http.adapter import (
    DEPLOYMENT_OPTIONS,
    Adapter,
    ViewDecorator,
    derive_identity,
    get_view_decorators,
    inherit_options,
)
from ._http.admission import AdmittedRequest, Rejection, store_decision
from ._http.callbacks import run_sync, wait_async, wait_blocking
from ._http.django_support import (
    allow_database_access,
    cache_until_settings_change,
    defer_finish,
    load_settings,
    set_headers,
    start_request,
)
from ._http.handler import CheckResult, RequestHandler
from ._http.messages import PLAIN_TEXT
from ._http.options import Limit, Options
from ._http.routes import select_template
from ._limiter import Limiter
from ._native import format_route_name
from .http import get_client_key

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["RateLimitDecorator", "RateLimitMiddleware", "get_client_key", "rate_limit"]

View = TypeVar("View", bound=Callable[..., Any])
# Each decorator that has seen a request, and whether its view is still running.
Stack: TypeAlias = dict["RateLimitDecorator", bool]


def rate_limit(limit: Limit | None = None, **options: Unpack[Options]) -> RateLimitDecorator:
    """Limit a view, sync or async. The default key is the client's address.

    `limit` is limit text, a function of the request that returns it, or a `Limiter`. A custom
    `refusal` returns an `HttpResponse`. It also applies to a view class, to `as_view()`, and
    through `method_decorator`.
    The request's `Decision` is `request.META["paceline.decision"]`.
    """
    return RateLimitDecorator(limit, options)


class RateLimitDecorator(ViewDecorator):
    """The result of `rate_limit`."""

    def __init__(self, limit: Limit | None, options: Options) -> None:
        self._identity = derive_identity("django", limit, options)
        self._limit, self._options = allow_database_access(limit, options)
        # Settings may be unavailable at import, so they are applied on first use.
        self._settings: dict[str, Any] = {}
        self._settings_lock = threading.Lock()
        self._handler = self._create_handler({})

    def __call__(self, view: View) -> View:
        if isinstance(view, type) and hasattr(view, "dispatch"):
            return cast(View, method_decorator(self, name="dispatch")(view))

        def limited_view(request: Any, /, *args: Any, **kwargs: Any) -> Any:
            handler, limiter, stack = self._enter_view(request)
            if handler is None:
                return view(request, *args, **kwargs)
            try:
                return _serve_sync(handler, limiter, view, request, args, kwargs)
            finally:
                stack[self] = False

        async def limited_async_view(request: Any, /, *args: Any, **kwargs: Any) -> Any:
            handler, limiter, stack = self._enter_view(request)
            if handler is None:
                return await view(request, *args, **kwargs)
            try:
                return await _serve_async(handler, limiter, view, request, args, kwargs)
            finally:
                stack[self] = False

        wrapper = limited_async_view if _is_async_view(view) else limited_view
        self._annotate_wrapper(functools.update_wrapper(wrapper, view))
        return cast(View, wrapper)

    def _create_handler(self, defaults: dict[str, Any]) -> RequestHandler:
        options = inherit_options(self._limit, self._options, defaults, DEPLOYMENT_OPTIONS)
        return RequestHandler(self._limit, options, self._identity, is_per_route=True)

    def _get_handler(self) -> RequestHandler:
        current_settings = load_settings()
        if current_settings is not self._settings:
            with self._settings_lock:
                if current_settings != self._settings:
                    self._handler = self._create_handler(current_settings)
                self._settings = current_settings
        return self._handler

    def _enter_view(self, request: Any) -> tuple[RequestHandler | None, Limiter | None, Stack]:
        """Select the handler and the limiter, unless this decorator already encloses the call."""
        handler = self._handler if load_settings() is self._settings else self._get_handler()
        limiters, stack_index = handler.limiters, 0
        stack: Stack | None = getattr(request, "_paceline_stack", None)
        if stack is None:
            stack = request._paceline_stack = {self: True}
        elif stack.get(self):
            return None, None, stack
        else:
            stack[self] = True
            predecessors = list(stack)[: list(stack).index(self)]
            stack_index = sum(it._handler.limiters.is_per_route for it in predecessors)
        if not limiters.is_per_route:
            return handler, handler.limiter, stack
        # A view that a test calls directly has no match.
        match, urlconf = request.resolver_match, getattr(request, "urlconf", None)
        cache_key = (match and (id(match.func), match.route), urlconf, stack_index, request.method)
        limiter = limiters.route_cache.get(cache_key) or limiters.resolve_route(
            cache_key, functools.partial(_derive_route_name, match, urlconf, stack_index)
        )
        return handler, limiter, stack


class RateLimitMiddleware(Adapter):
    """Limits every request by `settings.PACELINE`, a dict of `limit` and `rate_limit`'s options."""

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[Any], Any]) -> None:
        self.get_response = get_response
        self._serve: Callable[..., Any] = _serve_sync
        if iscoroutinefunction(get_response):
            self._serve = _serve_async
            markcoroutinefunction(self)
        self._handler = _get_middleware_handler()

    def __call__(self, request: Any) -> Any:
        return self._serve(self._handler, self._handler.limiter, self.get_response, request, (), {})


@cache_until_settings_change
def _get_middleware_handler() -> RequestHandler:
    """Return the one handler of the process. Django creates a middleware for each test client."""
    options = dict(load_settings())
    limit = options.pop("limit", None)
    if limit is None and "limits" not in options:
        raise ConfigError(
            'RateLimitMiddleware needs settings.PACELINE["limit"], such as "100/minute"'
        )
    name = f"django:{getattr(settings, 'ROOT_URLCONF', '')}"
    return RequestHandler(*allow_database_access(limit, options), name, default_name=name)


def _serve_sync(
    handler: RequestHandler,
    limiter: Limiter | None,
    view: Any,
    request: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    state = start_request(handler, limiter, handler.key_function, request, request)
    if type(state) is not tuple:
        return set_headers(state, view(request, *args, **kwargs))
    result = run_sync(handler.resume_request(request, state, wait_blocking, limiter))
    response = _apply_result(request, result)
    try:
        if response is None:
            response = view(request, *args, **kwargs)
        return set_headers(state[0], response)
    finally:
        if type(result) is AdmittedRequest and not (response and defer_finish(result, response)):
            result.finish_sync(response)


async def _serve_async(
    handler: RequestHandler,
    limiter: Limiter | None,
    view: Any,
    request: Any,
    args: Any,
    kwargs: Any,
) -> Any:
    state = start_request(handler, limiter, handler.key_function, request, request)
    if type(state) is not tuple:
        return set_headers(state, await view(request, *args, **kwargs))
    result = await handler.resume_request(request, state, wait_async, limiter)
    response = _apply_result(request, result)
    try:
        if response is None:
            response = await view(request, *args, **kwargs)
        return set_headers(state[0], response)
    except asyncio.CancelledError:
        # A disconnect cancels this task, but not a sync view. All of a request's sync code runs
        # on one thread, so this call returns once that view has.
        if type(result) is AdmittedRequest:
            await sync_to_async(lambda: None)()
        raise
    finally:
        if type(result) is AdmittedRequest and not (response and defer_finish(result, response)):
            await result.finish(response, wait_async)


def _apply_result(request: Any, result: CheckResult) -> Any:
    """Return the response to a rejection. Otherwise store the decision and return `None`."""
    if not isinstance(result, Rejection):
        store_decision(request.META, result)
        return None
    if result.custom_response is not None:
        return result.custom_response
    return HttpResponse(result.body, PLAIN_TEXT, status=result.status)


def _is_async_view(view: Any) -> bool:
    """Covers `method_decorator` on `dispatch`, which is sync even in an async class-based view."""
    if iscoroutinefunction(view):
        return True
    bound = inspect.unwrap(view, stop=lambda it: isinstance(it, functools.partial))
    method = getattr(bound, "func", None)
    instance = getattr(method, "__self__", None)
    is_dispatch = getattr(method, "__name__", None) == "dispatch"
    return is_dispatch and bool(getattr(instance, "view_is_async", False))


def _derive_route_name(match: Any, urlconf: str | None, stack_index: int, method: str) -> str:
    template = select_template(_find_aliases(match, urlconf)) if match else ""
    return format_route_name(method, f"/{template}", stack_index)


def _find_aliases(match: Any, urlconf: str | None) -> list[str]:
    """Return the routes that lead to the view of `match`, in the default language."""
    identity = _identify_view(match.func)
    with translation.override(settings.LANGUAGE_CODE):
        routes = _iterate_routes(get_resolver(urlconf).url_patterns)
        return [route for route, view in routes if _identify_view(view) == identity] or [
            match.route
        ]


def _iterate_routes(patterns: Any) -> Iterator[tuple[str, Any]]:
    """Yield each view with its route, joined as in `ResolverMatch.route`."""
    for pattern in patterns:
        prefix = str(pattern.pattern)
        if isinstance(pattern, URLResolver):
            for route, view in _iterate_routes(pattern.url_patterns):
                yield prefix + route.removeprefix("^") if prefix else route, view
        else:
            yield prefix, pattern.callback


def _identify_view(view: Any) -> tuple[object, ...]:
    # Each `as_view()` call returns a new function. A viewset has `cls` and `actions`.
    view_class = getattr(view, "view_class", None) or getattr(view, "cls", None)
    arguments = [getattr(view, name, None) for name in ("view_initkwargs", "initkwargs")]
    # A viewset adds "head" to its actions during its first request.
    actions = {**getattr(view, "actions", {}), "head": None}
    return view_class or inspect.unwrap(view), arguments, actions, get_view_decorators(view)
