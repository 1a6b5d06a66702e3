"""One app per adapter and HTTP vector. The header `x-app: <adapter>/<case id>` selects one."""

import asyncio
import json
import logging
import os
import time
import types
from pathlib import Path

from paceline import Limiter, Store
from servers import ROOT, wait_until

CASES = json.loads((ROOT / "tests/vectors/http.json").read_text())["cases"]
# The routes of the permit tests, which need more control over a request than a vector has.
PERMIT_CASE = {
    "id": "python-permits",
    "options": {"limit": "1 concurrent"},
    "requests": [
        {"path": path} for path in ("/", "/error", "/stream", "/broken-stream", "/wait/a")
    ],
}
METHODS = ["GET", "POST", "OPTIONS"]
CONTENT_TYPES = {"html": "text/html", "json": "application/json"}
# The capabilities that a case can require. A Python limit function has no base limit.
CAPABILITIES = {
    "asgi": set(),
    "fastapi": {"per_route", "mount"},
    "django_async_view": {"per_route", "mount"},
    "django_async_middleware": {"mount"},
    "wsgi": set(),
    "flask_view": {"per_route", "mount"},
    "flask_blueprint": {"per_route", "mount"},
    "flask_extension": {"per_route", "mount"},
    "django_view": {"per_route", "mount"},
    "django_middleware": {"mount"},
    "drf": {"mount"},
}


def is_supported(adapter, case):
    return set(case.get("requires", [])) <= CAPABILITIES[adapter] | {"dynamic_types"}


def build_options(vector, create_store, default_name, create_response):
    """An adapter's keyword arguments. `create_response(body, status, headers)` makes a refusal."""
    vector = dict(vector)
    store, is_async = create_store(vector.pop("store_down", False)), vector.pop("async", False)
    vector.pop("mount", None)

    def create_callback(function):
        async def async_function(*arguments):
            await asyncio.sleep(0)
            return function(*arguments)

        return async_function if is_async else function

    def create_header_reader(name, convert=lambda value: value):
        return name and create_callback(lambda request: convert(request.headers.get(name)))

    key_conversion = [lambda value: [value]] if vector.pop("key_as_list", False) else []
    cost_reader = create_header_reader(vector.pop("cost_header", None), lambda it: int(it or 1))
    options = {
        "key": create_header_reader(vector.pop("key_header", None), *key_conversion),
        "cost": cost_reader or 1,
        "skip": create_header_reader(vector.pop("skip_header", None), lambda it: it == "yes"),
    }
    if name := vector.pop("limit_header", None):
        options["limit"] = create_header_reader(name)
    if name := vector.pop("fail_in", None):
        options[name] = create_callback(lambda request: 1 / 0)
    if bound := vector.pop("success_below", None):
        options["is_success"] = lambda request, response: response.status_code < bound
    if custom := vector.pop("refusal", None):
        arguments = custom["body"], custom["status"], custom.get("headers", {})
        options["refusal"] = lambda request, decision: create_response(*arguments)
    if milliseconds := vector.pop("block_for_ms", None):
        options["block_for"] = milliseconds / 1000
    if isinstance(vector.get("trusted_proxies"), int):
        vector["trusted_proxies"] += int(os.environ.get("PROXY_COUNT", 0))
    if limits := vector.pop("limits", None):
        options["limits"] = [
            (
                Limiter(part["limit"], name=f"part{index}", store=store),
                create_header_reader(part.get("key_header")),
            )
            for index, part in enumerate(limits)
        ]
    else:
        options |= {"store": store, "name": default_name}
    return options | vector


class Scenario:
    """What an app factory needs of one case."""

    def __init__(self, adapter, case):
        self._adapter, self._case = adapter, case
        self.mount = case.get("options", {}).get("mount", "")
        paths = {step.get("path", "/").removeprefix(self.mount) for step in case["requests"]}
        segments = {path.split("/")[1]: path.count("/") > 1 for path in paths}
        self.routes = [
            f"/{name}/{{}}" if nested else f"/{name}" for name, nested in segments.items()
        ]

    def build_stack(self, create_response):
        """The options of each limiter, outermost first."""
        name = None if "per_route" in self._case.get("requires", []) else "limiter"
        vectors = self._case.get("stack") or [self._case["options"]]
        return [build_options(it, self._create_store, name, create_response) for it in vectors]

    def _create_store(self, is_down):
        url = os.environ.get("UNREACHABLE_STORE" if is_down else "STORE", "memory://")
        prefix = f"{os.environ.get('PREFIX')}-{self._adapter}-{self._case['id']}"
        return Store(url, prefix=prefix, timeout=30)


def describe_response(path, decision):
    """Returns the route's name, its delay, and the arguments of its buffered response."""
    route, *parameters = path.removeprefix("/api").split("/")[1:]
    if route == "error":
        raise RuntimeError("the handler failed")
    status = int(parameters[0]) if route in ("status", "slow", "html", "json") else 200
    body = str(decision.remaining) if route == "decision" else "ok"
    headers = {"content-type": CONTENT_TYPES.get(route, "text/plain")}
    return route, 0.2 if route == "slow" else 0, (body, status, headers)


def wait_for_signal(path):
    """Creates the file that `/wait/<name>` names, and returns once the test has deleted it."""
    signal_file = Path(os.environ["SIGNAL_DIRECTORY"], path.rpartition("/")[2])
    signal_file.touch()
    wait_until(lambda: not signal_file.exists())


def respond(path, decision, create_response, create_stream):
    def generate_chunks():
        yield b"first\n"
        for index in range(600):
            time.sleep(0.05)
            if route == "broken-stream" and index == 1:
                raise RuntimeError("the body failed")
            yield b"more\n"

    route, delay, arguments = describe_response(path, decision)
    time.sleep(delay)
    if route == "wait":
        wait_for_signal(path)
    return create_stream(generate_chunks()) if "stream" in route else create_response(*arguments)


async def respond_async(path, decision, create_response, create_stream):
    async def generate_chunks():
        yield b"first\n"
        await asyncio.sleep(0.1 if route == "broken-stream" else 30)
        raise RuntimeError("the body failed")

    route, delay, arguments = describe_response(path, decision)
    await asyncio.sleep(delay)
    if route == "wait":
        # As frameworks do for a sync handler, this lets the thread end despite a cancellation.
        work = asyncio.ensure_future(asyncio.to_thread(wait_for_signal, path))
        try:
            await asyncio.shield(work)
        finally:
            await work
    return create_stream(generate_chunks()) if "stream" in route else create_response(*arguments)


def create_asgi(scenario):
    from starlette.responses import Response, StreamingResponse

    from paceline.asgi import RateLimitMiddleware

    async def app(scope, receive, send):
        decision = scope.get("paceline.decision")
        response = await respond_async(scope["path"], decision, Response, StreamingResponse)
        await response(scope, receive, send)

    for options in reversed(scenario.build_stack(Response)):
        app = RateLimitMiddleware(app, **options)
    return app


def create_wsgi(scenario):
    from werkzeug import Response

    from paceline.wsgi import RateLimitMiddleware

    def app(environ, start_response):
        decision = environ.get("paceline.decision")
        return respond(environ["PATH_INFO"], decision, Response, Response)(environ, start_response)

    for options in reversed(scenario.build_stack(Response)):
        app = RateLimitMiddleware(app, **options)
    return app


def create_fastapi(scenario):
    from fastapi import Depends, FastAPI, Request
    from fastapi.responses import Response, StreamingResponse

    from paceline.fastapi import RateLimit

    dependencies = [Depends(RateLimit(**options)) for options in scenario.build_stack(Response)]
    app = FastAPI(dependencies=dependencies, openapi_url=None)
    for route in scenario.routes:

        async def respond_to(request: Request):
            return await respond_async(request.url.path, None, Response, StreamingResponse)

        async def report_decision(decision=dependencies[0]):
            return Response(str(decision.remaining))

        endpoint = report_decision if route == "/decision" else respond_to
        app.add_api_route(route.format("{value}"), endpoint, methods=METHODS)
    if not scenario.mount:
        return app
    root = FastAPI(openapi_url=None)
    root.mount(scenario.mount, app)
    return root


def create_flask(scenario, target):
    from flask import Blueprint, Flask, Response, request

    from paceline.flask import Paceline, rate_limit

    app, blueprint = Flask(__name__), Blueprint("routes", __name__)
    stack = scenario.build_stack(lambda *arguments: arguments)
    default_options = stack.pop() if target == "extension" else None
    decorators = [rate_limit(**options) for options in stack]
    for route in scenario.routes:

        def view(value=None):
            decision = request.environ.get("paceline.decision")
            return respond(request.path, decision, Response, Response)

        for decorator in reversed(decorators) if target == "view" else []:
            view = decorator(view)
        blueprint.add_url_rule(route.format("<value>"), route, view, methods=METHODS)
    for decorator in decorators if target != "view" else []:
        decorator(blueprint if target == "blueprint" else app)
    if default_options:
        app.config.update({f"PACELINE_{name.upper()}": it for name, it in default_options.items()})
        Paceline(app)
    app.register_blueprint(blueprint, url_prefix=scenario.mount)
    return app


URLCONFS = {}


def select_urlconf(get_response):
    """Django middleware, sync or async, that gives each app its own routes."""
    from asgiref.sync import iscoroutinefunction, markcoroutinefunction

    def middleware(request):
        request.urlconf = URLCONFS[request.headers["x-app"]]
        return get_response(request)

    return markcoroutinefunction(middleware) if iscoroutinefunction(get_response) else middleware


select_urlconf.async_capable = True


def create_django(scenario, app_name, target, is_async=False):
    from django.core.handlers.asgi import ASGIHandler
    from django.core.handlers.wsgi import WSGIHandler
    from django.http import HttpResponse, StreamingHttpResponse
    from django.test import override_settings
    from django.urls import path

    from paceline.django import rate_limit

    def create_response(body, status, headers):
        return HttpResponse(body, status=status, headers=headers)

    stack = scenario.build_stack(create_response)
    settings = {"MIDDLEWARE": [f"{__name__}.select_urlconf"]}
    if target == "middleware":
        settings["MIDDLEWARE"].append("paceline.django.RateLimitMiddleware")
        settings["PACELINE"] = stack.pop(0)
    decorators = [] if target == "drf" else [rate_limit(**options) for options in stack]
    urlconf = URLCONFS[app_name] = types.ModuleType(app_name)
    urlconf.urlpatterns = []
    for route in scenario.routes:

        def sync_view(request, value=None):
            decision = request.META.get("paceline.decision")
            function = respond_async if is_async else respond
            return function(request.path, decision, create_response, StreamingHttpResponse)

        async def async_view(request, value=None, sync_view=sync_view):
            return await sync_view(request)

        view = async_view if is_async else sync_view
        if target == "drf":
            view = create_drf_view(view, stack)
        for decorator in reversed(decorators):
            view = decorator(view)
        urlconf.urlpatterns.append(path((scenario.mount + route).format("<value>")[1:], view))
    with override_settings(**settings):
        return ASGIHandler() if is_async else WSGIHandler()


def create_drf_view(view, stack):
    from rest_framework.decorators import api_view, throttle_classes

    from paceline.drf import RateLimitThrottle

    throttles = [type("Throttle", (RateLimitThrottle,), {"options": options}) for options in stack]
    return api_view(METHODS)(throttle_classes(throttles)(view))


def create_app(adapter, case):
    scenario, (framework, *variant) = Scenario(adapter, case), adapter.split("_")
    if framework == "flask":
        return create_flask(scenario, *variant)
    if framework in ("django", "drf"):
        target = variant[-1] if variant else "drf"
        return create_django(scenario, f"{adapter}/{case['id']}", target, "async" in variant)
    return {"asgi": create_asgi, "wsgi": create_wsgi, "fastapi": create_fastapi}[adapter](scenario)


def create_apps():
    from django_project import configure_django

    logging.basicConfig(level=logging.INFO)
    configure_django()
    return {
        f"{adapter}/{case['id']}": create_app(adapter, case)
        for adapter in os.environ["ADAPTERS"].split()
        for case in [*CASES, PERMIT_CASE]
        if is_supported(adapter, case) and "expected_error" not in case
    }


def create_asgi_dispatcher():
    apps = create_apps()

    async def dispatch(scope, receive, send):
        await apps[dict(scope["headers"])[b"x-app"].decode()](scope, receive, send)

    return dispatch


def create_wsgi_dispatcher():
    apps = create_apps()
    return lambda environ, start_response: apps[environ["HTTP_X_APP"]](environ, start_response)
