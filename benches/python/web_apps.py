"""The same apps with no limiter, with their usual limiter, and with each Paceline adapter.

Every limiter sends its headers, if it has any. `has_key` keys requests by an API key header.
"""

import types
from typing import Any

LIMIT = "100000000/hour"


def get_api_key(request: Any) -> Any:
    return request.headers["x-api-key"]


def add_constant_headers(app: Any) -> Any:
    """The least that a middleware written in Python can do and still send three headers."""
    added = [(b"x-ratelimit-" + name, b"100") for name in (b"limit", b"remaining", b"reset")]

    async def middleware(scope: Any, receive: Any, send: Any) -> None:
        def send_with_headers(message: Any) -> Any:
            if message["type"] == "http.response.start":
                message["headers"] = message["headers"] + added
            return send(message)

        await app(scope, receive, send_with_headers)

    return middleware


def create_fastapi_app(variant: str, has_key: bool = False) -> Any:
    from fastapi import Depends, FastAPI

    app, dependencies, key = FastAPI(), [], get_api_key if has_key else None
    if variant == "peer":
        import slowapi
        import slowapi.middleware
        import slowapi.util

        key = key or slowapi.util.get_remote_address
        app.state.limiter = slowapi.Limiter(key, default_limits=[LIMIT], headers_enabled=True)
        app.add_middleware(slowapi.middleware.SlowAPIASGIMiddleware)
    elif variant == "middleware":
        from paceline.asgi import RateLimitMiddleware

        app.add_middleware(RateLimitMiddleware, limit=LIMIT, key=key)
    elif variant == "constant_headers":
        app.add_middleware(add_constant_headers)
    elif variant == "dependency":
        from paceline.fastapi import RateLimit

        dependencies.append(Depends(RateLimit(LIMIT, key=key)))

    @app.get("/", dependencies=dependencies)
    async def index() -> dict[str, bool]:
        return {"ok": True}

    return app


def create_flask_app(variant: str, has_key: bool = False) -> Any:
    import flask

    from paceline.flask import Paceline, rate_limit

    def index() -> dict[str, bool]:
        return {"ok": True}

    app, view, key = flask.Flask(__name__), index, get_api_key if has_key else None
    if variant.startswith("peer"):
        from flask_limiter import Limiter
        from flask_limiter.util import get_remote_address

        peer = Limiter(
            (lambda: get_api_key(flask.request)) if has_key else get_remote_address,
            app=app,
            default_limits=[LIMIT] if variant == "peer_default" else None,
            storage_uri="memory://",
            headers_enabled=True,
        )
        view = peer.limit(LIMIT)(index) if variant == "peer" else index
    elif variant == "decorator":
        view = rate_limit(LIMIT, key=key)(index)
    elif variant == "extension":
        Paceline(app, LIMIT, key=key)
    app.get("/")(view)
    return app


def create_django_handler(view: Any, **overrides: Any) -> Any:
    from django.core.handlers.wsgi import WSGIHandler, WSGIRequest
    from django.test import override_settings
    from django.urls import path

    urlconf = types.ModuleType("urls")
    urlconf.__dict__["urlpatterns"] = [path("", view)]
    with override_settings(**overrides):
        handler = WSGIHandler()
    handler.request_class = type("Request", (WSGIRequest,), {"urlconf": urlconf})
    return handler


def configure_django() -> None:
    import django
    from django.conf import settings

    # The default of 300 entries would make the peers forget most keys.
    cache = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
    settings.configure(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=None,
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
        CACHES={"default": {**cache, "OPTIONS": {"MAX_ENTRIES": 1_000_000}}},
        REST_FRAMEWORK={
            "DEFAULT_AUTHENTICATION_CLASSES": [],
            "DEFAULT_THROTTLE_RATES": {"anon": LIMIT},
        },
    )
    django.setup()


def create_django_app(variant: str) -> Any:
    from django.http import JsonResponse
    from django_ratelimit.decorators import ratelimit

    from paceline.django import rate_limit

    def view(request: Any) -> Any:
        return JsonResponse({"ok": True})

    if variant == "middleware":
        middleware = ["paceline.django.RateLimitMiddleware"]
        return create_django_handler(view, MIDDLEWARE=middleware, PACELINE={"limit": LIMIT})
    decorators = {"peer": ratelimit(key="ip", rate="100000000/h"), "decorator": rate_limit(LIMIT)}
    return create_django_handler(decorators[variant](view) if variant in decorators else view)


def create_drf_app(variant: str) -> Any:
    from rest_framework import throttling
    from rest_framework.response import Response
    from rest_framework.views import APIView

    from paceline import drf

    class Index(APIView):
        def get(self, request: Any) -> Any:
            return Response({"ok": True})

    throttles = {"peer": [throttling.AnonRateThrottle], "throttle": [drf.AnonRateThrottle]}
    return create_django_handler(Index.as_view(throttle_classes=throttles.get(variant, [])))


def __getattr__(name: str) -> Any:
    """Lets a server load an app such as `web_apps:fastapi_peer`."""
    framework, _, variant = name.partition("_")
    if framework not in ("fastapi", "flask"):
        raise AttributeError(name)
    return (create_fastapi_app if framework == "fastapi" else create_flask_app)(variant)
