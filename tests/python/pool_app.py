"""An app with one limiter of each kind and no `store`, for every server and process pool."""

import json
import os
import time
import uuid

from paceline import EventLog, Limiter, rate_limit, try_acquire_all

COUNT = 5
LIMIT = f"{COUNT}/hour"

named = Limiter(LIMIT, name="named")
unnamed = Limiter(LIMIT)
looped = [Limiter(LIMIT) for _ in range(2)]
batched = Limiter(LIMIT)
events = EventLog(LIMIT)
named_events = EventLog(LIMIT, name="events")
per_process = Limiter(LIMIT, store="memory://")
generous_per_process = Limiter("1000/hour", store="memory://")


@rate_limit(LIMIT, on_limit="drop")
def run_decorated():
    return True


def charge_limiters(_=None, extra_limiter=None):
    """Charges each limiter once, and returns which of them admitted the call."""
    shared = {
        "named": named.try_acquire(),
        "unnamed": unnamed.try_acquire(),
        "looped 0": looped[0].try_acquire(),
        "looped 1": looped[1].try_acquire(),
        "mixed batch": try_acquire_all([(batched, ""), (generous_per_process, "")]),
        "events": events.add("", uuid.uuid4().hex),
        "named events": named_events.add("", uuid.uuid4().hex),
        "decorator": run_decorated(),
    }
    if extra_limiter is not None:
        shared["extra"] = extra_limiter.try_acquire()
    # Blocks this worker, so that a concurrent call goes to another one.
    time.sleep(0.005)
    return {
        "pid": os.getpid(),
        "shared": {name: bool(result) for name, result in shared.items()},
        "per_process": per_process.try_acquire().allowed,
    }


def create_wsgi_app(extra_limiter=None):
    def serve_request(environ, start_response):
        body = json.dumps(charge_limiters(extra_limiter=extra_limiter)).encode()
        start_response("200 OK", [("Content-Length", str(len(body)))])
        return [body]

    return serve_request


def create_wsgi_app_with_limiter():
    return create_wsgi_app(Limiter(LIMIT))


def create_asgi_app(extra_limiter=None):
    async def serve_request(scope, receive, send):
        if scope["type"] == "http":
            body = json.dumps(charge_limiters(extra_limiter=extra_limiter)).encode()
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": body})

    return serve_request


def create_asgi_app_with_limiter():
    return create_asgi_app(Limiter(LIMIT))


wsgi_app = create_wsgi_app()
asgi_app = create_asgi_app()
