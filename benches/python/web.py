"""The time that a limiter adds to a request, and requests per second on a real server."""

import asyncio
import contextlib
import functools
import multiprocessing
import random
import re
import statistics
import subprocess
import time
import uuid
from collections.abc import Callable
from typing import Any

from werkzeug.test import create_environ

import web_apps
from harness import format_peer_name, measure_medians, report_case
from servers import build_gunicorn_command, build_uvicorn_command, fetch, find_free_port, run_server

HEADERS = {"host": "localhost", "user-agent": "bench", "accept": "*/*", "accept-encoding": "gzip"}
# Many short rounds, because the difference is a few microseconds and the machine's speed drifts.
ROUND_COUNT, REQUEST_COUNT = 150, 50
CLIENT_COUNT = 10_000


def generate_clients() -> list[tuple[str, str]]:
    """Return the address and the 36-byte API key of each request of one round."""
    indexes = random.choices(range(CLIENT_COUNT), k=REQUEST_COUNT)
    return [(f"10.0.{it // 250}.{it % 250}", str(uuid.UUID(int=it))) for it in indexes]


def time_asgi_round(app: Any, loop: asyncio.AbstractEventLoop) -> float:
    headers = [(name.encode(), value.encode()) for name, value in HEADERS.items()]
    base = {"type": "http", "method": "GET", "path": "/", "query_string": b""}
    scopes = [
        {**base, "client": (address, 4000), "headers": [*headers, (b"x-api-key", key.encode())]}
        for address, key in generate_clients()
    ]

    async def receive() -> dict[str, Any]:
        return {"type": "http.request"}

    async def send(message: dict[str, Any]) -> None:
        assert message.get("status", 200) == 200

    async def serve_requests() -> float:
        started = time.perf_counter()
        while scopes:
            await app(scopes.pop(), receive, send)
        return time.perf_counter() - started

    return loop.run_until_complete(serve_requests())


def time_wsgi_round(app: Any) -> float:
    def start_response(status: str, headers: object) -> None:
        assert status == "200 OK"

    base = create_environ(headers=HEADERS)
    environs = [
        {**base, "REMOTE_ADDR": address, "HTTP_X_API_KEY": key}
        for address, key in generate_clients()
    ]
    started = time.perf_counter()
    while environs:
        list(app(environs.pop(), start_response))
    return time.perf_counter() - started


def measure_added_micros(
    time_round: Callable[[Any], float], create_app: Callable[[str], Any], *variants: str
) -> dict[str, float]:
    """Return the microseconds that each variant adds to a request of the bare app."""
    apps = {variant: create_app(variant) for variant in ("none", *variants)}
    rounds = [
        {variant: time_round(apps[variant]) for variant in random.sample(list(apps), len(apps))}
        for _ in range(ROUND_COUNT)
    ]
    return {
        variant: statistics.median(it[variant] - it["none"] for it in rounds) / REQUEST_COUNT * 1e6
        for variant in variants
    }


def measure_fastapi(has_key: bool = False, condition: str = "") -> None:
    time_round = functools.partial(time_asgi_round, loop=asyncio.new_event_loop())
    create_app = functools.partial(web_apps.create_fastapi_app, has_key=has_key)
    variants = ("peer", "middleware", "dependency", "constant_headers")
    added = measure_added_micros(time_round, create_app, *variants)
    peers = {format_peer_name("slowapi", "ASGI middleware"): added["peer"]}
    for variant, target in [("middleware", 25), ("dependency", 8)]:
        case = f"time added to a FastAPI request, {variant}{condition}"
        row, target = ("W3", 10) if condition else ("W1", target)
        report_case(row, case, "µs", added[variant], peers, target)
    if not condition:
        floor = {"a middleware that only sets constant headers": added["constant_headers"]}
        case = "time added to a FastAPI request, middleware"
        report_case("W1", case, "µs", added["middleware"], floor)


def measure_flask(has_key: bool = False, condition: str = "") -> None:
    create_app = functools.partial(web_apps.create_flask_app, has_key=has_key)
    pairs = {"decorator": "peer", "extension": "peer_default"}
    added = measure_added_micros(time_wsgi_round, create_app, *pairs, *pairs.values())
    for variant, peer in pairs.items():
        case = f"time added to a Flask request, {variant}{condition}"
        peers = {format_peer_name("Flask-Limiter"): added[peer]}
        report_case("W3", case, "µs", added[variant], peers, 10)


def measure_key_functions() -> None:
    measure_fastapi(True, ", with a key function")
    measure_flask(True, ", with a key function")


def measure_django() -> None:
    web_apps.configure_django()
    for framework, create_app, peer, variants in [
        ("Django", web_apps.create_django_app, "django-ratelimit", ["decorator", "middleware"]),
        ("Django REST framework", web_apps.create_drf_app, "djangorestframework", ["throttle"]),
    ]:
        added = measure_added_micros(time_wsgi_round, create_app, "peer", *variants)
        for variant in variants:
            case = f"time added to a {framework} request, {variant}"
            peers = {format_peer_name(peer): added["peer"]}
            report_case("W3", case, "µs", added[variant], peers, 10)


def measure_pool_worker() -> None:
    """Paceline uses the pool's shared memory here. The peers still use process memory."""
    for measure in (measure_fastapi, measure_flask):
        arguments = (False, ", in a pool's worker")
        worker = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        worker.start()
        worker.join()
        assert worker.exitcode == 0


def run_wrk(port: int) -> float:
    output = subprocess.check_output(["wrk", "-t1", "-c16", "-d1s", f"http://127.0.0.1:{port}/"])
    assert b"Non-2xx" not in output, output
    return float(re.findall(rb"Requests/sec:\s*(\S+)", output)[0])


def measure_throughput() -> None:
    for framework, adapter, peer, build_command in [
        ("FastAPI", "middleware", "slowapi", build_uvicorn_command),
        ("Flask", "decorator", "Flask-Limiter", build_gunicorn_command),
    ]:
        with contextlib.ExitStack() as stack:
            trials = {}
            for variant in ("none", "peer", adapter):
                app, port = f"web_apps:{framework.lower()}_{variant}", find_free_port()
                stack.enter_context(
                    run_server(build_command(app, port, "--log-level", "error"), port)
                )
                assert bool(fetch(port).getheader("x-ratelimit-limit")) == (variant != "none")
                trials[variant] = functools.partial(run_wrk, port)
            rates = measure_medians(trials)
        for name, variant in [(format_peer_name(peer), "peer"), ("no limiter", "none")]:
            case = f"{framework}, one worker"
            report_case("wrk", case, "/s", rates[adapter], {name: rates[variant]})
