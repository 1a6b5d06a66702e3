"""The ASGI and WSGI middleware, `paceline.http`, and the options that all adapters validate."""

import asyncio
import contextlib
import copy
import pickle
import signal
import socket
import threading
import time

import pytest
import trio
import trio.testing
from fastapi import Depends, FastAPI, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse, StreamingResponse
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from werkzeug import Response
from werkzeug.test import Client, create_environ

from paceline import ConfigError, Limiter, Store, asgi, django, flask, wsgi
from paceline.fastapi import RateLimit
from paceline.http import build_headers, get_client_key
from servers import fetch, fetch_statuses, run_asgi_app, run_redis_server, wait_until


def call_asgi(app, **scope):
    """Returns the messages that `app` sends for one request."""
    messages = []

    async def send(message):
        messages.append(message)

    asyncio.run(app({"type": "http", "path": "/", "headers": [], **scope}, None, send))
    return messages


def open_websocket(port):
    """Returns the handshake's response."""
    try:
        with connect(f"ws://127.0.0.1:{port}", proxy=None) as client:
            assert client.recv() == "hello"
            return client.response
    except InvalidStatus as error:
        return error.response


@pytest.mark.parametrize("has_custom_refusal", [False, True])
@pytest.mark.parametrize("adapter", ["middleware", "dependency"])
def test_websocket_handshakes_are_charged_and_refused(adapter, has_custom_refusal, live_store):
    def refuse(request, decision):
        return PlainTextResponse("later", 429)

    options = {"limit": "2/minute", "store": live_store}
    options["refusal"] = refuse if has_custom_refusal else None
    app = FastAPI(dependencies=[Depends(RateLimit(**options))] if adapter == "dependency" else [])
    if adapter == "middleware":
        app.add_middleware(asgi.RateLimitMiddleware, name="site", **options)

    @app.websocket("/")
    async def greet(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text("hello")

    with run_asgi_app(app) as port:
        responses = [open_websocket(port) for _ in range(4)]
    assert [response.status_code for response in responses] == [101, 101, 429, 429]
    assert [response.headers["x-ratelimit-remaining"] for response in responses] == [*"1000"]
    assert 0 < int(responses[-1].headers["retry-after"]) <= 60
    assert responses[-1].body == (b"later" if has_custom_refusal else b"Too Many Requests")


def test_accepted_handshake_is_refunded_and_closed_one_is_a_failure():
    async def app(scope, receive, send):
        await send({"type": "websocket.accept" if scope["path"] == "/open" else "websocket.close"})

    middleware = asgi.RateLimitMiddleware(app, "5/hour", count="failures")
    for path, expected_used in [("/open", 0), ("/closed", 1)]:
        call_asgi(middleware, type="websocket", path=path)
        assert middleware.limiter.peek("unknown").used == expected_used


def test_handshake_is_closed_if_the_server_lacks_the_denial_extension():
    messages = call_asgi(asgi.RateLimitMiddleware(None, "0/s"), type="websocket")
    assert messages == [{"type": "websocket.close", "code": 1008}]


def test_lifespan_events_are_not_limited():
    events = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        events.append("started")
        yield
        events.append("stopped")

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(asgi.RateLimitMiddleware, limit="0/s")
    with run_asgi_app(app) as port:
        assert fetch(port).status == 429
    assert events == ["started", "stopped"]


@pytest.mark.parametrize("adapter", ["middleware", "dependency"])
@pytest.mark.parametrize("path", ["/stream", "/slow"])
def test_asgi_disconnect_is_a_failure(adapter, path):
    limiter, has_disconnected = Limiter("5/hour"), threading.Event()
    limit = RateLimit(limiter, count="successes")
    app = FastAPI(dependencies=[Depends(limit)] if adapter == "dependency" else [])
    if adapter == "middleware":
        app.add_middleware(asgi.RateLimitMiddleware, limit=limiter, count="successes")

    async def wait_for_disconnect():
        await asyncio.to_thread(has_disconnected.wait)
        await asyncio.sleep(0.2)

    async def generate_chunks():
        yield b"first"
        await wait_for_disconnect()

    app.get("/slow")(wait_for_disconnect)
    app.get("/stream")(lambda: StreamingResponse(generate_chunks()))
    with run_asgi_app(app) as port:
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
            wait_until(lambda: limiter.peek("127.0.0.1").used == 1)
        has_disconnected.set()
        wait_until(lambda: limiter.peek("127.0.0.1").used == 0, 10)


@pytest.mark.parametrize("has_disconnected", [False, True])
def test_outcome_is_recorded_under_trio(has_disconnected, live_store):
    async def receive():
        await trio.sleep(0 if has_disconnected else 60)
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    options = {"name": "site", "store": live_store, "count": "failures"}
    app = asgi.RateLimitMiddleware(PlainTextResponse(), "5/hour", **options)
    scope = {"type": "http", "headers": []}
    # The clock advances only when every task is blocked, so machine load cannot expire the probe.
    trio.run(app, scope, receive, send, clock=trio.testing.MockClock(autojump_threshold=0))
    assert app.limiter.peek("unknown").used == has_disconnected


def test_wsgi_body_closed_early_is_a_failure():
    app = wsgi.RateLimitMiddleware(Response(["a", "b"]), "5/hour", count="failures")
    for read_body, expected_used in [(list, 0), (next, 1), (id, 2)]:
        with contextlib.closing(app(create_environ(), lambda *_: None)) as body:
            read_body(body)
        assert app.limiter.peek("unknown").used == expected_used


def test_frozen_redis_results_in_503():
    with run_redis_server() as server:
        app = FastAPI()
        store = Store(server.url, timeout=0.3)
        app.add_middleware(asgi.RateLimitMiddleware, limit="999/s", name="a", store=store)
        with run_asgi_app(app) as port:
            wait_until(lambda: fetch(port).status == 404)
            server.send_signal(signal.SIGSTOP)
            assert fetch(port).status == 503


def test_full_memory_store_results_in_503(name):
    store = Store("memory://", prefix=name, max_bytes=64 * 1024)
    app = asgi.RateLimitMiddleware(PlainTextResponse(), "1/hour", store=store)
    clients = ((f"10.0.{index // 250}.{index % 250}", 1) for index in range(60_000))

    async def find_first_error():
        async def send(message):
            statuses.append(message.get("status", 200))

        statuses = [200]
        while max(statuses[-2:]) == 200:
            await app({"type": "http", "headers": [], "client": next(clients)}, None, send)
        return max(statuses)

    assert asyncio.run(find_first_error()) == 503


@pytest.mark.parametrize("exempt_path", ["/health", "/api/health"])
def test_exempt_matches_with_and_without_the_root_path(exempt_path):
    limit = RateLimit("0/s", exempt=[exempt_path])
    app = FastAPI(dependencies=[Depends(limit)])
    app.add_middleware(asgi.RateLimitMiddleware, limit="0/s", exempt=[exempt_path])
    app.get("/health")(lambda: 1)
    with run_asgi_app(app, root_path="/api") as port:
        assert fetch_statuses(port, "/health", "/other", "/health%3Fx") == [200, 429, 429]
    client = Client(wsgi.RateLimitMiddleware(Response(), "0/s", exempt=[exempt_path]))
    responses = [client.get(path, "http://localhost/api") for path in ("/health", "/health%3Fx")]
    assert [response.status_code for response in responses] == [200, 429]


@pytest.mark.parametrize("is_cors_outermost", [False, True])
def test_preflight_passes_and_only_outer_cors_labels_a_refusal(is_cors_outermost):
    limit = {"limit": "1/hour", "key": lambda request: request.headers.get("x-key")}
    layers = [(CORSMiddleware, {"allow_origins": ["*"]}), (asgi.RateLimitMiddleware, limit)]
    app = FastAPI()
    for middleware, options in reversed(layers) if is_cors_outermost else layers:
        app.add_middleware(middleware, **options)
    origin = {"origin": "https://app.example"}
    with run_asgi_app(app) as port:
        preflight = fetch(port, "/", origin | {"access-control-request-method": "GET"}, "OPTIONS")
        *_, refusal = [fetch(port, "/", origin | {"x-key": "a"}) for _ in range(2)]
    assert (preflight.status, refusal.status) == (200, 429)
    assert bool(refusal.getheader("access-control-allow-origin")) == is_cors_outermost


def test_key_function_reads_the_client_behind_a_proxy():
    options = {"trusted_proxies": 1, "key": lambda it: f"{get_client_key(it)} {it.client}"}
    wsgi_app = wsgi.RateLimitMiddleware(Response(), "5/hour", **options)
    Client(wsgi_app).get(headers={"x-forwarded-for": "192.0.2.7"})
    asgi_app = asgi.RateLimitMiddleware(PlainTextResponse(), "5/hour", **options)
    call_asgi(asgi_app, headers=[(b"x-forwarded-for", b"192.0.2.7")])
    assert [app.limiter.peek("192.0.2.7 192.0.2.7").used for app in (wsgi_app, asgi_app)] == [1, 1]


def test_asgi_request_decodes_and_joins_headers():
    headers = [[b"X-A", b"caf\xe9"], (b"x-b", b"1"), (b"x-a", b"2")]
    assert asgi.Request({"headers": iter(headers)}).headers == {"x-a": "café, 2", "x-b": "1"}


def test_dry_run_and_ignored_forwarding_header_are_logged(caplog):
    caplog.set_level("INFO", "paceline")
    app = wsgi.RateLimitMiddleware(Response(), "1/hour", dry_run=True)
    for _ in range(2):
        app(create_environ(headers={"X-Forwarded-For": "192.0.2.1"}), lambda *_: None)
    assert (caplog.text.count("X-Forwarded-For"), caplog.text.count("would refuse")) == (1, 1)


def test_dry_run_survives_a_failing_is_success(caplog):
    options = {"dry_run": True, "count": "failures", "is_success": lambda *_: 1 / 0}
    assert Client(wsgi.RateLimitMiddleware(Response(), "1/s", **options)).get().status_code == 200
    assert "ZeroDivisionError" in caplog.text


def test_inspection_uses_the_limit_that_the_keys_requests_get(live_store):
    options = {"name": "plans", "store": live_store, "key": lambda request: request.path}
    app = wsgi.RateLimitMiddleware(Response(), lambda it: f"{it.path[1:]}/hour", **options)
    for path in ("/2", "/2", "/2", "/5"):
        Client(app).get(path)
    assert [app.limiter.peek(key).remaining for key in ("/2", "/5")] == [0, 4]
    assert [app.limiter.get_usage(key).rules[0].limit for key in ("/2", "/5")] == [2, 5]


def test_limit_function_can_return_a_concurrent_rule():
    app = wsgi.RateLimitMiddleware(Response(["a", "b"]), lambda request: "1 concurrent")
    with Client(app).get() as response:
        assert (response.status_code, Client(app).get().status_code) == (200, 429)
    assert Client(app).get().status_code == 200


def test_handler_can_settle_the_charge_of_a_request_with_a_permit():
    def settle_charge(environ, start_response):
        environ["paceline.decision"].settle(7)
        return Response()(environ, start_response)

    app = wsgi.RateLimitMiddleware(settle_charge, "10/hour; 1 concurrent")
    Client(app).get(buffered=True)
    assert [rule.used for rule in app.limiter.get_usage("unknown").rules] == [7, 0]


@pytest.mark.parametrize("adapter", ["middleware", "dependency"])
def test_websocket_holds_its_permit_until_it_closes(adapter):
    limit = RateLimit("1 concurrent")
    app = FastAPI(dependencies=[Depends(limit)] if adapter == "dependency" else [])
    if adapter == "middleware":
        app.add_middleware(asgi.RateLimitMiddleware, limit="1 concurrent")

    @app.websocket("/")
    async def greet(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text("hello")
        await websocket.receive()

    with run_asgi_app(app) as port:
        with connect(f"ws://127.0.0.1:{port}", proxy=None):
            assert open_websocket(port).status_code == 429
        wait_until(lambda: open_websocket(port).status_code == 101, 10)


def test_limiters_lists_the_parts_of_limits():
    parts = [Limiter("1/s"), Limiter("2/s")]
    app = wsgi.RateLimitMiddleware(None, limits=[(part, None) for part in parts])
    assert app.limiters == parts
    with pytest.raises(ConfigError, match="has 2 limiters"):
        _ = app.limiter


@pytest.mark.parametrize(
    "create_adapter",
    [
        flask.rate_limit,
        django.rate_limit,
        RateLimit,
        lambda **it: asgi.RateLimitMiddleware(0, **it),
    ],
)
@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({"limit": None}, TypeError, "limit must be"),
        ({"limit": "10"}, ConfigError, "10"),
        ({"key_func": len}, TypeError, "key_func"),
        ({"key": "user"}, TypeError, "key must be a function"),
        ({"cost": -1}, ConfigError, "cost"),
        ({"count": "errors"}, ConfigError, "count must be"),
        ({"dry_run": "no"}, TypeError, "dry_run must be a bool"),
        ({"exempt": [1]}, TypeError, "exempt path must be a str"),
        ({"trusted_proxies": True}, TypeError, "trusted_proxies"),
        ({"trusted_proxies": ["proxy"]}, ConfigError, "trusted proxy"),
        ({"ipv6_prefix": 129}, ConfigError, "129"),
        ({"ietf": "draft-1"}, ConfigError, "draft-1"),
        ({"limits": [(Limiter("1/s"), None)]}, ConfigError, "one or the other"),
        ({"limit": None, "limits": []}, ConfigError, "empty"),
        ({"limit": Limiter("1/s"), "store": "memory://"}, ConfigError, "Limiter itself"),
    ],
)
def test_invalid_options_fail_at_construction(
    create_adapter, options, error_type, expected_message
):
    with pytest.raises(error_type, match=expected_message):
        create_adapter(**{"limit": "1/s", **options})


@pytest.mark.parametrize("client", [{}, {"client": None}, {"client": ["testclient", 1]}])
def test_peers_without_address_share_a_key_and_the_message_is_not_modified(client):
    start = {"type": "http.response.start", "status": 204}

    async def app(scope, receive, send):
        assert scope["paceline.decision"].remaining == 4
        await send(start)

    limiter = Limiter("5/hour")
    messages = call_asgi(asgi.RateLimitMiddleware(app, limiter), headers=[[b"a", b"b"]], **client)
    assert (b"x-ratelimit-remaining", b"4") in messages[0]["headers"]
    assert ("headers" in start, limiter.peek("unknown").used) == (False, 1)


def test_reused_environment_gets_current_headers_and_can_be_copied():
    app, environ, headers = wsgi.RateLimitMiddleware(Response(), "1/hour"), create_environ(), []
    for _ in range(2):
        app(environ, lambda *_: None)
    app.limiter.reset("unknown")
    app(environ, lambda status, pairs, exc_info: headers.extend(pairs))
    assert "Retry-After" not in dict(headers)
    context = environ["paceline.context"]
    assert (copy.deepcopy(context), pickle.loads(pickle.dumps(context))) == (None, None)


def test_get_client_key_applies_proxy_and_prefix_options():
    forwarded_for = "1.1.1.1, 192.0.2.7, 10.0.0.2"
    assert get_client_key("10.0.0.1:80", forwarded_for) == "10.0.0.1"
    assert get_client_key(None, forwarded_for, trusted_proxies=2) == "192.0.2.7"
    assert get_client_key("10.0.0.1", forwarded_for, trusted_proxies=["10.0.0.0/8"]) == "192.0.2.7"
    assert get_client_key("2001:db8:0:1::5", ipv6_prefix=64) == "2001:db8:0:1::/64"
    assert get_client_key(None) == "unknown"


def test_get_client_key_rejects_what_it_cannot_resolve():
    with pytest.raises(ConfigError, match="no Paceline adapter"):
        get_client_key(wsgi.Request(create_environ()))
    with pytest.raises(TypeError, match="takes no options"):
        get_client_key(wsgi.Request(create_environ()), trusted_proxies=1)
    with pytest.raises(TypeError, match="got tuple"):
        get_client_key(("127.0.0.1", 80))


def test_build_headers_reports_an_admission_and_a_refusal(clock):
    limiter = Limiter("1/minute", store=Store(clock=clock))
    headers = build_headers(limiter.try_acquire())
    assert 59 <= int(headers.pop("X-RateLimit-Reset")) - time.time() <= 61
    assert headers == {"X-RateLimit-Limit": "1", "X-RateLimit-Remaining": "0"}
    assert build_headers(limiter.try_acquire(), x_headers=False, ietf="draft-8", name="api") == {
        "Retry-After": "60",
        "RateLimit-Policy": '"api";q=1;w=60',
        "RateLimit": '"api";r=0;t=60',
    }
