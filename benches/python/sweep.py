"""Every operation, kind of rule and shape of key, on each store. The cases are in `sweep.json`."""

import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paceline
from harness import Trial, measure_medians, measure_nanoseconds_per_call, report_case
from in_memory import build_peers_by_kind
from paceline.asgi import RateLimitMiddleware
from servers import run_redis_server

BATCH = 500
# Each key has to be charged once before the timing, which is slow on a store with I/O.
SHARED_KEYS = 200
Call = Callable[[str], object]


def build_call(name: str, limit: str, store: paceline.Store) -> Call:
    limiter, other = (paceline.Limiter(limit, name=it, store=store) for it in ("first", "second"))
    if name == "event":
        log = paceline.EventLog(limit, name="log", store=store)
        return lambda key: log.add(key, "id") and log.remove(key, "id")
    calls: dict[str, Call] = {
        "try_acquire": limiter.try_acquire,
        "acquire": limiter.acquire,
        "peek": lambda key: limiter.peek(key).used or limiter.try_acquire(key),
        "refund": lambda key: limiter.try_acquire(key).refund(),
        "settle": lambda key: limiter.try_acquire(key).settle(3),
        "reset": lambda key: limiter.try_acquire(key) and limiter.reset(key),
        "block": lambda key: limiter.block(key, 60),
        "all": lambda key: paceline.try_acquire_all([(limiter, key), (other, key)]),
    }
    return calls[name]


def build_asgi_call(limit: str, store: paceline.Store) -> Call:
    """The middleware around an app that only starts a response. Nothing in it waits."""

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": []})

    async def send(message: Any) -> None:
        pass

    limited = RateLimitMiddleware(app, limit, store=store, key=lambda it: it.scope["user"])

    def send_request(key: str) -> object:
        scope = {"type": "http", "path": "/", "headers": [], "client": ("10.0.0.1", 1), "user": key}
        return next(limited(scope, None, send).__await__(), None)  # type: ignore[arg-type]

    return send_request


def build_trial(call: Call, key_prefix: str, count: int, batches: int) -> Trial:
    def measure_batch() -> float:
        keys = [f"{key_prefix}{index}" for index in random.choices(range(count), k=BATCH)]
        return measure_nanoseconds_per_call(call, keys)

    for index in range(count):
        call(f"{key_prefix}{index}")
    return lambda: sum(measure_batch() for _ in range(batches)) / batches


def measure_case(kind: str, store: paceline.Store, case: dict[str, Any]) -> None:
    shape = (case["key_prefix"] * case["repeat"], min(case["keys"], SHARED_KEYS), 1)
    if kind in ("memory", "ASGI"):
        shape = (shape[0], case["keys"], 20)
    if kind == "ASGI":
        call = build_asgi_call(case["limit"], store)
    else:
        call = build_call(case["operation"], case["limit"], store)
    peers = (
        build_peers_by_kind(10**9)["fixed"]
        if kind == "memory" and case["compare_with_peer"]
        else {}
    )
    times = measure_medians(
        {name: build_trial(it, *shape) for name, it in {"": call, **peers}.items()}
    )
    value = times.pop("")
    report_case("sweep", f"{kind}: {case['name']}", "ns", value)
    if peers:
        report_case("keys", case["name"], "ns", value, times)


def measure_all_cases() -> None:
    sweep = json.loads((Path(__file__).parents[1] / "sweep.json").read_text())
    cases = [sweep["defaults"] | case for case in sweep["cases"]]
    on_any_store = [case for case in cases if not case["only_memory"]]
    with tempfile.TemporaryDirectory() as directory, run_redis_server() as server:
        for kind, url, chosen in [
            ("ASGI", "memory://", [it for it in on_any_store if it["operation"] == "try_acquire"]),
            ("file", Path(directory).as_uri(), on_any_store),
            ("Redis", server.url, on_any_store),
            ("memory", "memory://", cases),
        ]:
            max_bytes = 4 << 30 if kind == "memory" else None
            for index, case in enumerate(chosen):
                measure_case(
                    kind, paceline.Store(url, prefix=f"{kind}{index}", max_bytes=max_bytes), case
                )
