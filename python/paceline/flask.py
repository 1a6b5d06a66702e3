"""A decorator for Flask views, blueprints and apps, and an extension that configures it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar, cast

import flask
from flask.views import View
from werkzeug.exceptions import HTTPException, default_exceptions

from ._callables import is_async
from ._errors import ConfigError
from ._http.adapter import (
    DEPLOYMENT_OPTIONS,
    Adapter,
    ViewDecorator,
    derive_identity,
    get_view_decorators,
    inherit_options,
)
from ._http.admission import AdmittedRequest, Rejection, TrackedBody, store_decision
from ._http.callbacks import run_sync, wait_blocking
from ._http.handler import CheckResult, RequestHandler, validate_settings
from ._http.options import Limit, Options
from ._http.routes import select_template
from ._native import RequestContext, format_route_name, normalize_method
from .http import get_client_key

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Paceline", "RateLimitDecorator", "get_client_key", "rate_limit"]

Target = TypeVar("Target", bound=Callable[..., Any] | flask.Blueprint)

_INHERITED_OPTIONS = DEPLOYMENT_OPTIONS | {"key", "refusal"}

# Each attribute access through Flask's proxies costs as much as a decision.
_get_app: Callable[[], flask.Flask] = cast(Any, flask.current_app)._get_current_object
_get_request: Callable[[], flask.Request] = cast(Any, flask.request)._get_current_object


def rate_limit(limit: Limit | None = None, **options: Unpack[Options]) -> RateLimitDecorator:
    """Limit a view (below `@app.route`), a view class, or each route of a blueprint or an app.

    `limit` is limit text, a function of the request that returns it, or a `Limiter`. Refusals are
    raised as HTTP errors, so `@app.errorhandler(429)` applies; a custom `refusal` returns anything
    that a view can. The request's `Decision` is `request.environ["paceline.decision"]`.
    """
    return RateLimitDecorator(limit, options)


class RateLimitDecorator(ViewDecorator):
    """The result of `rate_limit`."""

    def __init__(self, limit: Limit | None, options: Options) -> None:
        self._limit, self._options = limit, options
        self._identity = derive_identity("flask", limit, options)
        self._handler = RequestHandler(limit, options, self._identity, is_per_route=True)
        self._handler_without_extension = self._handler

    def __call__(self, target: Target) -> Target:
        if isinstance(target, flask.Blueprint):
            target._paceline_decorators = (self,)  # type: ignore[attr-defined]
            name_suffix = f"#{target.name}"
            target.before_request(lambda: _check_request(self._get_handler(), name_suffix))
        elif isinstance(target, flask.Flask):
            target.before_request(lambda: _check_request(self._get_handler(), "#app"))
        elif isinstance(target, type) and issubclass(target, View):
            target.decorators = [*target.decorators, self]
        else:
            _check_decorator_order(target, sys._getframe(1))
            return cast(Target, self._wrap_view(target))
        return target

    def _wrap_view(self, view: Callable[..., Any]) -> Callable[..., Any]:
        is_async_view = is_async(view)

        @functools.wraps(view)
        def limited_view(*args: Any, **kwargs: Any) -> Any:
            refusal = _check_request(self._get_handler(), "")
            if refusal is not None:
                return refusal
            call_view = flask.current_app.ensure_sync(view) if is_async_view else view
            try:
                return call_view(*args, **kwargs)
            except BaseException as error:
                # An HTTP error is a response, so its status decides the outcome.
                if not isinstance(error, HTTPException):
                    _abort_requests()
                raise

        self._annotate_wrapper(limited_view)
        return limited_view

    def _get_handler(self) -> RequestHandler:
        try:
            state: _ExtensionState | None = _get_app().extensions.get("paceline")
        except RuntimeError:
            # Outside an app context, use the handler of the app that was served last.
            return self._handler
        if state is None:
            return self._handler_without_extension
        handler = state.handlers.get(self)
        if handler is None:
            options = inherit_options(self._limit, self._options, state.options, _INHERITED_OPTIONS)
            handler = RequestHandler(self._limit, options, self._identity, is_per_route=True)
            handler = self._handler = state.handlers.setdefault(self, handler)
        return handler


def _check_decorator_order(view: Callable[..., Any], caller: FrameType) -> None:
    """Raise if `view` is being defined and is already routed, so that no route would be limited."""
    name, variables = getattr(view, "__name__", ""), {**caller.f_globals, **caller.f_locals}
    code = getattr(inspect.unwrap(view), "__code__", None)
    if code not in caller.f_code.co_consts or any(value is view for value in variables.values()):
        return
    routed_views: list[object] = []
    # `isinstance` would evaluate Flask's proxies, which fails outside a request.
    for value in variables.values():
        if issubclass(type(value), flask.Flask):
            routed_views += value.view_functions.values()
        elif issubclass(type(value), flask.Blueprint):
            for register in filter(inspect.isfunction, value.deferred_functions):
                routed_views.append(inspect.getclosurevars(register).nonlocals.get("view_func"))
    if any(routed is view for routed in routed_views):
        raise ConfigError(f"rate_limit is above the route of view {name!r}: move it below @route")


class _ExtensionState:
    """`app.extensions["paceline"]`: one app's settings, and its decorators' handlers."""

    def __init__(self, options: dict[str, Any], default_handler: RequestHandler | None) -> None:
        self.options = options
        self.default_handler = default_handler
        self.handlers: dict[RateLimitDecorator, RequestHandler] = {}


class Paceline(Adapter):
    """Applies a default limit to each route that has none, and configures `rate_limit`.

    Each option comes from the arguments, or else from `app.config`: `PACELINE_LIMIT`,
    `PACELINE_STORE` and so on. `rate_limit` inherits `store`, `on_store_error`, `key`, `refusal`,
    `trusted_proxies`, `ipv6_prefix`, `x_headers` and `ietf`.
    """

    def __init__(
        self, app: flask.Flask | None = None, limit: Limit | None = None, **options: Unpack[Options]
    ) -> None:
        self._options: dict[str, Any] = (
            {**options} if limit is None else {**options, "limit": limit}
        )
        self._latest_state: _ExtensionState | None = None
        if app is not None:
            self.init_app(app)

    def init_app(self, app: flask.Flask) -> None:
        """Read `app.config`, validate it, and register the default limit."""
        if "paceline" in app.extensions:
            raise ConfigError(f"the Paceline extension is already registered on app {app.name!r}")
        options = {**app.config.get_namespace("PACELINE_"), **self._options}
        # An environment variable of the package, which a config loaded from `os.environ` has.
        options.pop("share_workers", None)
        limit, handler = options.pop("limit", None), None
        if limit is None and "limits" not in options:
            validate_settings(options, _INHERITED_OPTIONS, "PACELINE_LIMIT")
        else:
            identity = derive_identity(f"flask {app.name}", limit, options)
            handler = RequestHandler(limit, cast(Options, options), identity, is_per_route=True)
            app.before_request(_create_default_check(app, handler))
        self._latest_state = app.extensions["paceline"] = _ExtensionState(options, handler)

    @staticmethod
    def exempt(target: Target) -> Target:
        """Exempt a view or a blueprint from the default limit."""
        target._paceline_exempt = True  # type: ignore[union-attr]
        return target

    def _get_handler(self) -> RequestHandler:
        state = self._latest_state
        if flask.has_app_context():
            state = flask.current_app.extensions.get("paceline", state)
        if state is None or state.default_handler is None:
            raise ConfigError("the extension has no default limit: set PACELINE_LIMIT")
        return state.default_handler


def _create_default_check(app: flask.Flask, handler: RequestHandler) -> Callable[[], Any]:
    # Flask forbids changes to routes after the first request, so the result can be cached.
    @functools.cache
    def uses_default_limit(endpoint: str) -> bool:
        *parents, name = endpoint.split(".")
        names = [".".join(parents[: index + 1]) for index in range(len(parents))]
        targets = [app.view_functions.get(endpoint), *map(app.blueprints.get, names)]
        return name != "static" and not any(
            get_view_decorators(target) or hasattr(target, "_paceline_exempt") for target in targets
        )

    def check_default_limit() -> Any:
        rule = _get_request().url_rule
        if rule is None or not uses_default_limit(rule.endpoint):
            return None
        return _check_request(handler, "#default")

    return check_default_limit


def _check_request(handler: RequestHandler, name_suffix: str) -> Any:
    """Charge the current request. Raises a rejection, or returns a custom refusal or `None`."""
    request = _get_request()
    environ, stack_index = request.environ, 0
    # The name suffix of each handler that has seen this request.
    stack: dict[RequestHandler, str] | None = request.__dict__.get("_paceline_stack")
    if stack is None:
        request.__dict__["_paceline_stack"] = {handler: name_suffix}
        flask.after_this_request(_finalize_response)
    elif handler in stack:
        return None
    else:
        stack_index = sum(it.limiters.is_per_route and stack[it] == name_suffix for it in stack)
        stack[handler] = name_suffix
    if handler.has_exempt_paths and handler.policy.is_exempt(
        request.root_path + request.path, request.path
    ):
        return None
    limiter = handler.limiter
    if handler.limiters.is_per_route:
        # A rule is unhashable. Its template guards against a reused id.
        rule = request.url_rule
        cache_key = (id(rule), rule and rule.rule, name_suffix, stack_index, request.method)
        limiter = handler.limiters.route_cache.get(cache_key) or handler.limiters.resolve_route(
            cache_key, functools.partial(_derive_route_name, rule, name_suffix, stack_index)
        )
    state = handler.policy.start_wsgi_request(
        environ, environ, limiter, handler.key_function, request
    )
    if type(state) is RequestContext:
        return None
    return _apply_result(
        request, run_sync(handler.resume_request(request, state, wait_blocking, limiter))
    )


def _apply_result(request: flask.Request, result: CheckResult) -> Any:
    if isinstance(result, Rejection):
        if result.custom_response is None:
            raise default_exceptions[result.status](result.body)
        return result.custom_response
    if isinstance(result, AdmittedRequest):
        request.__dict__.setdefault("_paceline_admitted", []).append(result)
    store_decision(request.environ, result)
    return None


def _derive_route_name(rule: Any, name_suffix: str, stack_index: int, method: str) -> str:
    template = "" if rule is None else select_template(_find_aliases(rule, method))
    return format_route_name(method, template + name_suffix, stack_index)


def _find_aliases(rule: Any, method: str) -> list[str]:
    """Return the templates of all rules that lead to the view of `rule` for `method`."""
    app = flask.current_app

    def identify_view(endpoint: str) -> object:
        view = app.view_functions.get(endpoint)
        return endpoint if view is None else (inspect.unwrap(view), get_view_decorators(view))

    return [rule.rule] + [
        other.rule
        for other in app.url_map.iter_rules()
        if identify_view(other.endpoint) == identify_view(rule.endpoint)
        and (other.methods is None or method in map(normalize_method, other.methods))
    ]


def _finalize_response(response: Any) -> Any:
    request = _get_request()
    context: RequestContext | None = request.environ.get("paceline.context")
    if context is not None:
        # Werkzeug's setters validate each value and search the list, which triples the cost.
        response.headers._list = context.merge_headers(response.headers._list)
    for admitted in request.__dict__.get("_paceline_admitted", ()):
        has_body = request.method != "HEAD" and response.status_code not in (204, 304)
        if response.is_streamed and has_body:
            response.response = TrackedBody(response.response, admitted, response)
        else:
            admitted.finish_sync(response)
    return response


def _abort_requests(*args: Any, **kwargs: Any) -> None:
    for admitted in _get_request().__dict__.get("_paceline_admitted", ()):
        admitted.finish_sync(None)


# In debug and test mode an unhandled exception produces no response. A teardown function would
# also see it, but would add to the cost of every request.
flask.got_request_exception.connect(_abort_requests)
