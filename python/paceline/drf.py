"""Throttles for Django REST framework, which replace those of `rest_framework.throttling`."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from django.core.cache import cache as default_cache
from django.core.cache import caches
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.locmem import LocMemCache
from rest_framework import throttling
from rest_framework.exceptions import APIException
from rest_framework.settings import api_settings

from ._errors import ConfigError
from ._http.adapter import DEPLOYMENT_OPTIONS, Adapter, inherit_options
from ._http.admission import AdmittedRequest, Rejection, correct_charge, store_decision
from ._http.callbacks import run_sync, wait_blocking
from ._http.django_support import (
    cache_until_settings_change,
    defer_finish,
    load_settings,
    set_headers,
    start_request,
)
from ._http.handler import RequestHandler
from ._native import Decision, RequestContext
from .http import get_client_key

__all__ = [
    "AnonRateThrottle",
    "RateLimitThrottle",
    "ScopedRateThrottle",
    "SimpleRateThrottle",
    "UserRateThrottle",
    "get_client_key",
]

_PERIOD_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DRF_RATE = re.compile(r"(\d+)/(s|m|h|d|(?:sec|second|min|minute|hr|hour|day)s?)")


class RateLimitThrottle(throttling.BaseThrottle, Adapter):  # type: ignore[misc]
    """A throttle that a subclass configures with `options`: `limit`, and those of `rate_limit`.

    Callbacks receive REST framework's request. The default key is the client's address, and the
    default name is the subclass's. The request's `Decision` is `request.META["paceline.decision"]`.
    """

    options: ClassVar[Mapping[str, Any]] = {}
    _context: RequestContext | None = None
    _refusal: Decision | None = None

    def __init_subclass__(cls) -> None:
        # Settings may be unavailable here, so only the class's own options are validated.
        if cls.options:
            options: Any = dict(cls.options)
            limit = options.pop("limit", None if "limits" in options else "1/s")
            RequestHandler(limit, options, _get_class_name(cls), is_per_route=True)

    def allow_request(self, request: Any, view: Any) -> bool:
        handler = self._get_handler()
        return self._charge(handler, request, view, handler)

    def wait(self) -> float | None:
        if self._refusal is None or math.isinf(self._refusal.retry_after):
            return None
        return self._refusal.retry_after

    def get_ident(self, request: Any) -> str:
        """Return the client's normalised address, by `NUM_PROXIES` or `trusted_proxies`."""
        if self._context is not None:
            return self._context.client_key
        options = {**_load_defaults(), **self.options}
        return get_client_key(
            request.META.get("REMOTE_ADDR"),
            request.META.get("HTTP_X_FORWARDED_FOR"),
            **{name: options[name] for name in options.keys() & {"trusted_proxies", "ipv6_prefix"}},
        )

    def _get_handler(self) -> RequestHandler:
        handler: RequestHandler = _get_class_handler(type(self))
        return handler

    def _charge(self, handler: RequestHandler, request: Any, view: Any, counter: object) -> bool:
        """Charge the request, unless an earlier throttle of `view` charged the same `counter`."""
        # A view instance handles one request. Unit tests call a throttle outside of a view.
        is_dispatching = getattr(view, "request", None) is request and hasattr(view, "headers")
        results: dict[object, Any] = (
            getattr(view, "_paceline_results", {}) if is_dispatching else {}
        )
        if counter in results:
            return True
        http_request, limiter = getattr(request, "_request", request), handler.limiter
        state = start_request(handler, limiter, handler.key_function, http_request, request)
        if state is None:
            return True
        if type(state) is tuple:
            context = state[0]
            result = run_sync(handler.resume_request(request, state, wait_blocking, limiter))
        else:
            context, result = state, http_request.META["paceline.decision"]
        if is_dispatching and not results:
            view._paceline_results, finalize_response = results, view.finalize_response
            view.finalize_response = lambda *args, **kwargs: set_headers(
                context, finalize_response(*args, **kwargs)
            )
        results[counter] = result
        if len(results) > 1 and Rejection in map(type, results.values()):
            _refund_admissions(results)
        if type(state) is not tuple:
            return True
        if isinstance(result, Rejection):
            return self._reject(result, view)
        if isinstance(result, AdmittedRequest) and is_dispatching:
            _track_response(view, result)
        store_decision(http_request.META, result)
        return True

    def _reject(self, rejection: Rejection, view: Any) -> bool:
        if rejection.custom_response is not None:
            view.handle_exception = lambda error: rejection.custom_response
        elif rejection.status == 429:
            self._refusal = rejection.decision
            return False
        error = APIException(rejection.body, "rate_limit_error")
        error.status_code = rejection.status
        raise error


class SimpleRateThrottle(RateLimitThrottle, throttling.SimpleRateThrottle):  # type: ignore[misc]
    """Takes its limit from `rate` or `scope`, and its key from `get_cache_key`.

    A rate is REST framework's, such as `"100/day"`, or any limit text. The limiter is named
    `drf:<scope>`, or after the subclass if that sets `rate`.
    """

    rate: str | None
    num_requests: int | None
    duration: int | None

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse_rate(rate: str | None) -> tuple[int | None, int | None]:
        """Return the count and the seconds of a plain rate, and `(None, None)` for other text."""
        # REST framework reads only a period's first letter, so its "100/month" is 100 a minute.
        match = _DRF_RATE.fullmatch(rate or "")
        return (int(match[1]), _PERIOD_SECONDS[match[2][0]]) if match else (None, None)

    def allow_request(self, request: Any, view: Any) -> bool:
        if self.rate is None:
            return True
        handler = self._get_handler()
        # With no limiter this only resolves the client, which `get_cache_key` may read.
        state = start_request(handler, None, None, getattr(request, "_request", request), request)
        if state is None:
            return True
        self._context = state[0]
        self.key = key = self.get_cache_key(request, view)
        if key is None:
            return True
        request._paceline_key = key
        is_allowed = self._charge(handler, request, view, (handler.name, key))
        result: bool = self.throttle_success() if is_allowed else self.throttle_failure()
        return result

    def throttle_success(self) -> bool:
        return True

    def _get_handler(self) -> RequestHandler:
        # Subclasses set these attributes for each request to give a user their own rate.
        rate = self.rate if self.num_requests is None else (self.num_requests, self.duration)
        handler: RequestHandler = _get_rate_handler(type(self), self.scope, rate)
        return handler

    def _get_user_key(self, request: Any) -> str:
        user = request.user
        return f"user:{user.pk}" if user and user.is_authenticated else self.get_ident(request)


class AnonRateThrottle(SimpleRateThrottle):
    """Limits unauthenticated requests by client address, at the rate of the scope `anon`."""

    scope = "anon"

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        user = request.user
        return None if user and user.is_authenticated else self.get_ident(request)


class UserRateThrottle(SimpleRateThrottle):
    """Limits by `user:<pk>`, or else by client address, at the rate of the scope `user`."""

    scope = "user"

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        return self._get_user_key(request)


class ScopedRateThrottle(SimpleRateThrottle):
    """Limits a view that has a `throttle_scope`, by `user:<pk>` or else by client address."""

    scope_attr = "throttle_scope"

    def __init__(self, scope: str | None = None) -> None:
        """The view supplies the scope. Give `scope` to inspect its `.limiter`."""
        self._select_scope(scope)

    def allow_request(self, request: Any, view: Any) -> bool:
        self._select_scope(getattr(view, self.scope_attr, None))
        return super().allow_request(request, view)

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        return self._get_user_key(request)

    def _select_scope(self, scope: str | None) -> None:
        self.scope = scope
        self.rate = self.get_rate() if scope else None
        self.num_requests, self.duration = self.parse_rate(self.rate)


def _get_class_name(throttle_class: type) -> str:
    return f"drf:{throttle_class.__module__}.{throttle_class.__qualname__}"


def _load_defaults() -> dict[str, Any]:
    return {"trusted_proxies": api_settings.NUM_PROXIES or 0, **load_settings()}


@cache_until_settings_change
def _get_class_handler(throttle_class: Any) -> RequestHandler:
    options = dict(throttle_class.options)
    return _create_handler(throttle_class, options.pop("limit", None), options, None)


@cache_until_settings_change
def _get_rate_handler(throttle_class: Any, scope: str | None, rate: Any) -> RequestHandler:
    limit = "{}/{}s".format(*rate) if isinstance(rate, tuple) else rate
    options = {"key": operator.attrgetter("_paceline_key"), **throttle_class.options}
    has_own_rate = bool(getattr(throttle_class, "rate", None))
    return _create_handler(throttle_class, limit, options, None if has_own_rate else scope)


def _create_handler(
    throttle_class: Any, limit: Any, options: dict[str, Any], scope: str | None
) -> RequestHandler:
    name = f"drf:{scope}" if scope else _get_class_name(throttle_class)
    defaults = {**_load_defaults(), "name": name}
    merged = inherit_options(limit, options, defaults, DEPLOYMENT_OPTIONS | {"name"})
    if "name" in merged and merged.get("store") is None:
        _reject_shared_cache(getattr(throttle_class, "cache", default_cache))
    return RequestHandler(limit, merged, name)


def _reject_shared_cache(cache: Any) -> None:
    backend = caches["default"] if cache is default_cache else cache
    if not isinstance(backend, LocMemCache | DummyCache):
        raise ConfigError(
            f"Django's cache is shared ({type(backend).__name__}), but settings.PACELINE names no "
            'store, so each host would get its own limit: set PACELINE = {"store": "redis://..."}'
        )


def _refund_admissions(results: dict[Any, Any]) -> None:
    """REST framework runs every throttle. A request that one of them rejects charges none."""
    for result in results.values():
        if type(result) is AdmittedRequest:
            result.outcome_rule = None
            result = result.decision
        if isinstance(result, Decision):
            run_sync(correct_charge(result._settle(0), wait_blocking))


def _track_response(view: Any, admitted: AdmittedRequest) -> None:
    """Throttles get no response, so this wraps two methods of the request's view instance."""
    handle_exception, finalize_response = view.handle_exception, view.finalize_response

    def call_or_abort(method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException:
            admitted.finish_sync(None)
            raise

    def finalize_and_finish(*args: Any, **kwargs: Any) -> Any:
        response = call_or_abort(finalize_response, *args, **kwargs)
        if not defer_finish(admitted, response):
            admitted.finish_sync(response)
        return response

    view.handle_exception = functools.partial(call_or_abort, handle_exception)
    view.finalize_response = finalize_and_finish
