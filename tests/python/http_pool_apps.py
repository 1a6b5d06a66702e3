"""Apps with no `store`, whose routes each allow 4 requests in all workers together."""

import os

from paceline import Limiter

LIMIT = "4/hour"


def create_fastapi_app():
    from fastapi import Depends, FastAPI

    from paceline.asgi import RateLimitMiddleware
    from paceline.fastapi import RateLimit

    def create_mounted_app(limit):
        mounted = FastAPI()
        mounted.add_middleware(RateLimitMiddleware, limit=limit)
        mounted.get("/")(lambda: 1)
        return mounted

    app, limit = FastAPI(), Depends(RateLimit(LIMIT))
    app.get("/pid")(lambda: os.getpid())
    app.get("/first", dependencies=[limit])(lambda: 1)
    app.get("/second", dependencies=[limit])(lambda: 2)
    app.get("/limiter", dependencies=[Depends(RateLimit(Limiter(LIMIT)))])(lambda: 1)
    app.mount("/one", create_mounted_app(LIMIT))
    app.mount("/two", create_mounted_app(LIMIT))
    return app


def create_flask_app():
    from flask import Blueprint, Flask
    from werkzeug import Response
    from werkzeug.middleware.dispatcher import DispatcherMiddleware

    from paceline.flask import Paceline, rate_limit
    from paceline.wsgi import RateLimitMiddleware

    app, blueprint, limit = Flask(__name__), Blueprint("routes", __name__), rate_limit(LIMIT)
    extension = Paceline(app, LIMIT)
    app.add_url_rule("/pid", "pid", extension.exempt(lambda: str(os.getpid())))
    app.add_url_rule("/first", "first", limit(lambda: "1"))
    app.add_url_rule("/second", "second", limit(lambda: "2"))
    app.add_url_rule("/default", "default", lambda: "1")
    rate_limit(LIMIT)(blueprint).add_url_rule("/blueprint", "index", lambda: "1")
    app.register_blueprint(blueprint)
    mounts = {"/text": LIMIT, "/limiter": Limiter(LIMIT)}
    return DispatcherMiddleware(
        app, {path: RateLimitMiddleware(Response(), limit) for path, limit in mounts.items()}
    )


def create_django_app():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import path

    import django_project

    django_project.configure_django()
    settings.MIDDLEWARE = ["paceline.django.RateLimitMiddleware"]
    settings.PACELINE = {"limit": LIMIT, "exempt": ["/pid", "/first", "/second", "/drf"]}

    from rest_framework.decorators import api_view, throttle_classes

    from paceline.django import rate_limit
    from paceline.drf import AnonRateThrottle

    class Throttle(AnonRateThrottle):
        rate = LIMIT

    limit = rate_limit(LIMIT)
    django_project.urlpatterns += [
        path("pid", lambda request: HttpResponse(os.getpid())),
        path("first", limit(lambda request: HttpResponse(1))),
        path("second", limit(lambda request: HttpResponse(2))),
        path("middleware", lambda request: HttpResponse()),
        path("drf", api_view()(throttle_classes([Throttle])(lambda request: HttpResponse()))),
    ]
    return get_wsgi_application()
