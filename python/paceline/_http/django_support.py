"""`settings.PACELINE` and response tracking, for the Django and REST framework adapters."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.exceptions import SynchronousOnlyOperation
from django.core.signals import setting_changed
from django.utils.module_loading import import_string

from .._errors import ConfigError
from .._limiter import Limiter
from .._native import RequestContext
from .adapter import DEPLOYMENT_OPTIONS
from .admission import AdmittedRequest, TrackedAsyncBody, TrackedBody
from .handler import RequestHandler, validate_settings

_REQUEST_CALLBACKS = ("key", "cost", "skip", "refusal", "is_success")
_cache_clearers: list[Callable[[], None]] = []


def cache_until_settings_change(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cache the results of `function` until a test overrides a setting that they depend on."""
    results: dict[tuple[Any, ...], Any] = {}

    # `functools.cache` alone can give racing threads different results, and so different limiters.
    @functools.cache
    def get_result(*arguments: Any) -> Any:
        return results.setdefault(arguments, function(*arguments))

    _cache_clearers.extend([results.clear, get_result.cache_clear])
    return get_result


def _clear_caches(setting: str, **kwargs: Any) -> None:
    if setting in ("PACELINE", "REST_FRAMEWORK", "CACHES"):
        for clear_cache in _cache_clearers:
            clear_cache()


setting_changed.connect(_clear_caches)


@cache_until_settings_change
def load_settings() -> dict[str, Any]:
    """Return `settings.PACELINE`, with lower-case keys and with dotted paths imported."""
    configured = getattr(settings, "PACELINE", {})
    if not isinstance(configured, Mapping):
        raise TypeError(f"settings.PACELINE must be a dict, got {type(configured).__name__}")
    options = {str(name).lower(): value for name, value in configured.items()}
    for name in (*_REQUEST_CALLBACKS, "limit_for"):
        if isinstance(options.get(name), str):
            try:
                options[name] = import_string(options[name])
            except ImportError as error:
                raise ConfigError(
                    f"cannot import settings.PACELINE[{name!r}] from {options[name]!r}: {error}"
                ) from error
    if "limit" not in options and "limits" not in options:
        validate_settings(options, DEPLOYMENT_OPTIONS, 'settings.PACELINE["limit"]')
    return options


def allow_database_access(limit: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return `limit` and `options` with callbacks that can query the database under ASGI."""
    wrapped = dict(options)
    for name in options.keys() & _REQUEST_CALLBACKS:
        wrapped[name] = _retry_in_thread(options[name])
    if isinstance(options.get("limits"), list | tuple):
        wrapped["limits"] = [
            tuple(map(_retry_in_thread, pair)) if isinstance(pair, list | tuple) else pair
            for pair in options["limits"]
        ]
    return _retry_in_thread(limit), wrapped


def _retry_in_thread(callback: Any) -> Any:
    if not callable(callback):
        return callback

    # A thread switch costs far more than a decision, so only a callback that queries pays for it.
    def call_callback(*arguments: Any) -> Any:
        try:
            return callback(*arguments)
        except SynchronousOnlyOperation:
            return sync_to_async(callback)(*arguments)

    return call_callback


def start_request(
    handler: RequestHandler,
    limiter: Limiter | None,
    key_function: object,
    request: Any,
    callback_request: Any,
) -> Any:
    """Return `None` for an exempt path, and otherwise the result of `start_wsgi_request`."""
    policy, meta = handler.policy, request.META
    if handler.has_exempt_paths and policy.is_exempt(request.path, request.path_info):
        return None
    # The context goes in the mapping that outer ASGI or WSGI middleware also sees.
    state = getattr(request, "scope", meta)
    return policy.start_wsgi_request(meta, state, limiter, key_function, callback_request)


def set_headers(context: RequestContext | None, response: Any) -> Any:
    """Set the limiters' headers. If a view returned `None`, Django reports that itself."""
    # Django's setter encodes and scans each value, which costs more than the decision.
    if context is not None and response is not None:
        context.update_header_store(response.headers._store)
    return response


def defer_finish(admitted: AdmittedRequest, response: Any) -> bool:
    """If the body is produced later, finish `admitted` then and return `True`."""
    if response.streaming:
        content = response.streaming_content
        if response.is_async:
            response.streaming_content = TrackedAsyncBody(content, admitted, response)
        else:
            response.streaming_content = TrackedBody(content, admitted, response)
        return True
    if getattr(response, "is_rendered", True):
        return False
    # Rendering does work, can fail, and sets the content type of a REST framework response.
    render = response.render

    def render_and_finish() -> Any:
        # A cache pickles the response from within `render`.
        response.__dict__.pop("render", None)
        rendered = None
        try:
            rendered = render()
            return rendered
        finally:
            admitted.finish_sync(rendered)

    response.render = render_and_finish
    return True
