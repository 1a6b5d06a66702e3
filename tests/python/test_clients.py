"""Each client adapter against a strict local upstream."""

import asyncio
import contextlib
import gc
import inspect
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx2
import openai
import pytest

import paceline
from paceline import ConfigError, Limiter, RateLimited, Store
from servers import find_free_port, wait_until
from upstream import CLIENTS, COMPLETION, Upstream, send_at_upstream_limit


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture(params=CLIENTS)
def client_name(request):
    return request.param


@pytest.fixture
def create_client(client_name):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(CLIENTS[client_name](*args, **options))
        )


def list_used(limiter, key):
    return [rule.used for rule in limiter.get_usage(key).rules]


def read_total_tokens(response):
    async def read_async(body):
        return (await body)["usage"]["total_tokens"]

    body = response.json()
    return read_async(body) if inspect.isawaitable(body) else body["usage"]["total_tokens"]


def test_clients_at_upstream_limit_get_no_429_despite_variable_delay():
    cases = [(name, *limit) for name in CLIENTS for limit in [(10, 1, 30), (6, 2, 12)]]
    with ThreadPoolExecutor(len(cases)) as threads:
        upstreams = list(threads.map(lambda case: send_at_upstream_limit(*case), cases))
    assert [it.statuses for it in upstreams] == [{200: case[-1]} for case in cases]


def test_concurrent_rule_bounds_responses_in_progress(create_client, upstream):
    client = create_client("3 concurrent")
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(client.post, [f"{upstream.url}?interval=0.05"] * 9))
    assert results == [(200, COMPLETION)] * 9
    assert (upstream.peak_active_count, list_used(client.adapter.limiter, upstream.key)) == (3, [0])


@pytest.mark.parametrize(
    ("client_name", "ending"),
    [
        case
        for case in itertools.product(CLIENTS, ["read", "close", "collect", "truncate"])
        # An open connection keeps an aiohttp response alive, so only `permit_ttl` releases it.
        if case != ("aiohttp", "collect")
    ],
)
def test_streamed_response_holds_slot_until_it_ends(create_client, upstream, ending):
    client = create_client("1 concurrent", timeout=0, permit_ttl=3600)
    read_body, close_response = client.open_stream(f"{upstream.url}?hold=1&{ending}=1")
    with pytest.raises(RateLimited):
        client.post(upstream.url)
    if ending == "close":
        close_response()
    elif ending == "collect":
        del read_body, close_response
        gc.collect()
    elif ending == "read":
        upstream.may_finish.set()
        assert json.loads(read_body()) == COMPLETION
    else:
        upstream.may_finish.set()
        with pytest.raises(
            Exception, match=r"(?i)incomplete|without sending complete|not completed"
        ):
            read_body()
    wait_until(lambda: list_used(client.adapter.limiter, upstream.key) == [0], 5)


def test_slow_body_keeps_slot_and_unread_body_releases_it(create_client, upstream, caplog):
    client = create_client("1 concurrent", permit_ttl=0.2)
    read_body, _ = client.open_stream(f"{upstream.url}?hold=1")
    with ThreadPoolExecutor() as threads:
        body = threads.submit(read_body)
        time.sleep(0.45)
        used_while_reading = list_used(client.adapter.limiter, upstream.key)
        upstream.may_finish.set()
    assert (used_while_reading, json.loads(body.result())) == ([1], COMPLETION)
    upstream.may_finish.clear()
    _, close_response = client.open_stream(f"{upstream.url}?hold=1")
    assert client.post(upstream.url)[0] == 200
    assert "permit_ttl" in caplog.text
    close_response()


def test_connection_failure_releases_slot(create_client):
    client, port = create_client("1 concurrent"), find_free_port()
    with pytest.raises(Exception, match=r"(?i)connect") as raised:
        client.post(f"http://127.0.0.1:{port}")
    assert list_used(client.adapter.limiter, f"127.0.0.1:{port}") == [0], raised


@pytest.mark.parametrize("client_name", ["httpx async", "httpx2 async", "aiohttp"])
def test_cancellation_during_body_or_wait_releases_slot(create_client, upstream):
    client = create_client("1 concurrent")

    async def cancel_requests():
        tasks = [asyncio.create_task(client.post_async(f"{upstream.url}?hold=1")) for _ in range(3)]
        await asyncio.to_thread(wait_until, lambda: upstream.active_count)
        for task in reversed(tasks):
            task.cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    errors = client.run_coroutine(cancel_requests())
    assert list_used(client.adapter.limiter, upstream.key) == [0], errors


def test_retry_after_pauses_other_processes_with_same_credential(
    upstream, shared_url, name, run_script
):
    upstream.scripted_responses.append((429, {"Retry-After": "600"}))
    code = f"""
        import httpx, paceline
        transport = paceline.httpx.RateLimitTransport("100/s", name={name!r}, store={shared_url!r})
        client = httpx.Client(transport=transport, headers={{"Authorization": "Bearer first"}})
        print(client.get({upstream.url!r}).status_code)
    """
    assert run_script(code) == "429"
    for create in CLIENTS.values():
        options = {"name": name, "store": Store(shared_url, timeout=30), "timeout": 5}
        with contextlib.closing(create("100/s", **options)) as client:
            with pytest.raises(RateLimited) as raised:
                client.post(upstream.url, headers={"Authorization": "Bearer first"})
            assert 500 < raised.value.decision.retry_after <= 600
            assert client.post(upstream.url, headers={"Authorization": "Bearer second"})[0] == 200


def test_max_retries_repeats_only_replayable_bodies(create_client, upstream):
    client = create_client("100/s; 1 concurrent", max_retries=2)
    refusal = (429, {"retry-after-ms": "30"})
    upstream.scripted_responses += [refusal] * 2
    assert client.post(upstream.url, b"body")[0] == 200
    assert upstream.arrival_times[2] - upstream.arrival_times[0] >= 0.06
    upstream.scripted_responses += [refusal] * 4
    assert client.post(upstream.url, b"again")[0] == 429
    assert client.post(upstream.url, iter([b"once"]))[0] == 429
    assert upstream.bodies == [b"body"] * 3 + [b"again"] * 3 + [b"once"]


@pytest.mark.parametrize("query", ["", "gzip=1"])
def test_actual_cost_settles_only_estimated_item(create_client, upstream, query):
    calls, tokens = Limiter("100/hour; 2 concurrent"), Limiter("1000/hour")
    limits = [(calls, None, 1), (tokens, lambda request: request.headers["Team"], lambda _: 400)]
    client = create_client(limits=limits, actual_cost=read_total_tokens)
    for _ in range(3):
        assert client.post(f"{upstream.url}?{query}", headers={"Team": "a"}) == (200, COMPLETION)
    assert (list_used(calls, upstream.key), list_used(tokens, "a")) == ([3, 0], [21])


@pytest.mark.parametrize("client_name", ["requests", "httpx", "httpx2 async"])
def test_actual_cost_sees_streamed_body_after_its_end(create_client, upstream):
    client = create_client("1000/hour", key="a", cost=400, actual_cost=read_total_tokens)
    read_body, _ = client.open_stream(f"{upstream.url}?hold=1&gzip=1")
    assert list_used(client.adapter.limiter, "a") == [400]
    upstream.may_finish.set()
    assert json.loads(read_body()) == COMPLETION
    assert list_used(client.adapter.limiter, "a") == [7]


def test_failing_actual_cost_is_logged_and_keeps_estimate(create_client, upstream, caplog):
    client = create_client("1000/hour; 1 concurrent", cost=400, actual_cost=lambda _: 1 / 0)
    assert client.post(upstream.url) == (200, COMPLETION)
    assert list_used(client.adapter.limiter, upstream.key) == [400, 0]
    assert "ZeroDivisionError" in caplog.text


def test_higher_priority_request_is_sent_first(create_client, upstream):
    client = create_client("1 concurrent", priority=lambda request: int(request.headers["Rank"]))
    limiter = client.adapter.limiter
    with ThreadPoolExecutor(3) as threads, limiter.acquire_permit(upstream.key):
        for count, rank in enumerate("132", 1):
            threads.submit(client.post, upstream.url, rank.encode(), {"Rank": rank})
            wait_until(lambda count=count: limiter.stats().waiting == count)
    assert upstream.bodies == [b"3", b"2", b"1"]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_openai_client_settles_tokens_and_obeys_retry_after(upstream, is_async):
    calls, tokens = Limiter("500/minute; 8 concurrent"), Limiter("30000/minute")
    options = {"limits": [calls, (tokens, None, 2000)], "max_retries": 1}
    options["actual_cost"] = read_total_tokens
    settings = {"base_url": upstream.url, "api_key": "test", "max_retries": 0}
    question = {"model": "test", "messages": [{"role": "user", "content": "hello"}]}
    upstream.scripted_responses.append((429, {"retry-after-ms": "20"}))

    async def ask_async():
        http_client = httpx2.AsyncClient(
            transport=paceline.httpx2.AsyncRateLimitTransport(**options)
        )
        async with openai.AsyncOpenAI(http_client=http_client, **settings) as client:
            return await client.chat.completions.create(**question)

    def ask():
        http_client = httpx2.Client(transport=paceline.httpx2.RateLimitTransport(**options))
        with openai.OpenAI(http_client=http_client, **settings) as client:
            return client.chat.completions.create(**question)

    completion = asyncio.run(ask_async()) if is_async else ask()
    assert completion.choices[0].message.content == "hello"
    assert list_used(calls, upstream.key) == [2, 0]
    # The refused attempt keeps its estimate.
    assert list_used(tokens, upstream.key) == [2007]


def test_transport_wraps_transport_that_has_read_its_body():
    mock = httpx.MockTransport(lambda _: httpx.Response(200, json=COMPLETION))
    transport = paceline.httpx.RateLimitTransport(
        "100/hour; 1 concurrent", transport=mock, cost=50, actual_cost=read_total_tokens
    )
    assert httpx.Client(transport=transport).get("https://api.test/v1").json() == COMPLETION
    assert list_used(transport.limiter, "api.test:443") == [7, 0]


def test_apply_response_blocks_key_for_requested_pause(store):
    limiter = Limiter("100/s", name="a", store=store)
    assert limiter.apply_response("a", 200, {"Retry-After": "60"}) is None
    assert limiter.apply_response("a", 429, httpx.Headers({"Retry-After": "60"})) == 60
    assert asyncio.run(limiter.apply_response_async("b", 503, [(b"retry-after", b"1.5")])) == 1.5
    assert [limiter.peek(key).retry_after for key in "ab"] == [60, 1.5]
    with pytest.raises(TypeError, match="pair"):
        limiter.apply_response("a", 429, ["ab"])
    with pytest.raises(ConfigError, match="status"):
        limiter.apply_response("a", 70000, {})


@pytest.mark.parametrize(
    ("options", "error", "error_contains"),
    [
        ({}, ConfigError, "either limit or limits"),
        ({"limit": "1/s", "limits": [Limiter("1/s")]}, ConfigError, "either limit or limits"),
        ({"limit": 10}, TypeError, "limit must be"),
        ({"limits": []}, ConfigError, "at least one"),
        ({"limits": ["1/s"]}, TypeError, "an item of limits"),
        ({"limits": [Limiter("1/s")], "name": "a"}, ConfigError, "on the Limiter itself"),
        ({"limits": [Limiter("1/s")] * 2, "actual_cost": len}, ConfigError, "actual_cost needs"),
        ({"limit": "1/s", "store": "redis://127.0.0.1:1"}, ConfigError, "name is required"),
        ({"limit": "1/s", "retries": 1}, TypeError, "retries"),
        ({"limit": "1/s", "key": 1.5}, TypeError, "key must be"),
        ({"limit": "1/s", "cost": 10**13}, ConfigError, "cost"),
        ({"limit": "1/s", "priority": "high"}, TypeError, "priority"),
        ({"limit": "1/s", "actual_cost": 5}, TypeError, "actual_cost must be a function"),
        ({"limit": "1/s", "max_retries": -1}, ConfigError, "max_retries"),
        ({"limit": "1/s", "max_pause": "1h"}, TypeError, "max_pause"),
    ],
)
def test_invalid_options_raise_at_construction(options, error, error_contains):
    with pytest.raises(error, match=error_contains):
        paceline.requests.RateLimitAdapter(**options)
