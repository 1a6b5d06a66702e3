"""Walks the routes of a Starlette or FastAPI app, without importing either."""

import sys
from collections.abc import Iterator
from typing import Any

from .routes import select_template


def iterate_routes(router: Any, prefix: str | None = "") -> Iterator[tuple[str, Any]]:
    """Yield every route and mount below `router`, with its path template."""
    # Recent FastAPI versions keep included routers nested, and flatten them with this function.
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(getattr(router, "routes", ())):
        template = (prefix or "") + (getattr(route, "path", None) or "")
        yield template, route
        # Stored names have no prefix below a mount or host with parameters.
        has_parameters = prefix is None or getattr(route, "param_convertors", {}).keys() - {"path"}
        yield from iterate_routes(route, None if has_parameters else template)


def describe_app(app: Any) -> str:
    """Describe the app that a new middleware wraps, identically in every worker.

    Starlette constructs an app's middleware during that app's first request, so the construction
    order of mounted apps depends on traffic and cannot identify them.
    """
    while not hasattr(app, "routes") and hasattr(app, "app") and app.app is not app:
        app = app.app
    endpoints = (getattr(route, "endpoint", None) for _, route in iterate_routes(app))
    modules = sorted({str(getattr(endpoint, "__module__", "")) for endpoint in endpoints})
    return " ".join([_find_mount_template(), *modules])


def _find_mount_template() -> str:
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_globals.get("__name__") == "starlette.applications":
            scope = frame.f_locals.get("scope")
            if scope is not None:
                mounts = iterate_routes(scope.get("router"))
                templates = [
                    path for path, it in mounts if getattr(it, "app", None) is scope["app"]
                ]
                return select_template(templates or [""])
        frame = frame.f_back
    return ""
