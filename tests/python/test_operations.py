"""Inspecting and operating limiters: usage, blocks, refusal callbacks and metrics."""

import asyncio
import contextvars
import gc
import json
import weakref

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest

import paceline.opentelemetry
import paceline.prometheus
from paceline import Limiter, Policy, RateLimited, StoreError, list_limiters, rate_limit
from servers import find_free_port


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def call_method(request):
    def call_variant(target, method, *args, **kwargs):
        if request.param:
            return asyncio.run(getattr(target, f"{method}_async")(*args, **kwargs))
        return getattr(target, method)(*args, **kwargs)

    return call_variant


def test_get_usage_reports_each_rule_and_converts_to_json(store, clock, call_method):
    limiter = Limiter("5/minute; 100/day", name="a", store=store)
    limiter.acquire("acme", 3)
    limiter.block("acme", 30)
    clock.advance(10)
    usage = call_method(limiter, "get_usage", "acme")
    assert (usage.blocked_for, usage.rules[1].remaining) == (20, 97)
    assert json.loads(json.dumps(usage, allow_nan=False)) == {
        "rules": [
            {"rule": "5/minute", "limit": 5, "used": 3, "remaining": 2, "reset_after": 50},
            {"rule": "100/day", "limit": 100, "used": 3, "remaining": 97, "reset_after": 86390},
        ],
        "blocked_for": 20,
    }
    unlimited = call_method(limiter, "get_usage", "visitor", limit="unlimited")
    assert json.dumps(unlimited, allow_nan=False) == '{"rules": [], "blocked_for": 0.0}'


def test_on_refusal_gets_key_and_decision_in_caller_context(store, call_method):
    refusals, request_id = [], contextvars.ContextVar("request_id")

    def record_refusal(key, decision):
        refusals.append((key, decision.retry_after, request_id.get()))

    limiter = Limiter("1/hour", name="a", store=store, on_refusal=record_refusal)
    request_id.set("first")
    for method in ("try_acquire", "try_acquire", "peek"):
        call_method(limiter, method, 7)
    request_id.set("second")
    with pytest.raises(RateLimited):
        call_method(limiter, "acquire", 7, timeout=1)
    assert refusals == [("7", 3600, "first"), ("7", 3600, "second")]


def test_on_refusal_may_call_its_limiter_and_its_exception_is_logged(store, call_method, caplog):
    def block_and_fail(key, decision):
        limiter.block(key, 7200)
        raise ValueError("broken callback")

    limiter = Limiter("0/hour", name="a", store=store, on_refusal=block_and_fail)
    assert not call_method(limiter, "try_acquire", "acme")
    assert limiter.get_usage("acme").blocked_for == 7200
    assert "ValueError: broken callback" in caplog.text


def test_list_limiters_includes_decorators_and_keeps_nothing_alive():
    class Service:
        def __init__(self):
            self.limiter = Limiter("1/s", on_refusal=self.log_refusal)

        def log_refusal(self, key, decision):
            pass

    service, decorated = Service(), rate_limit("1/s")(len)
    assert list_limiters()[-2:] == [service.limiter, decorated.limiter]
    reference = weakref.ref(service.limiter)
    del service
    gc.collect()
    assert reference() is None


def test_policy_limiter_takes_limiter_options(tmp_path, store):
    path, refused_keys = tmp_path / "limits.toml", []
    path.write_text('[limiters.api]\nlimit = "1/minute"\nblock_for = "1h"\n')
    policy = Policy.load(path, store=store)
    api = policy.limiter("api", block_for=7200, on_refusal=lambda key, _: refused_keys.append(key))
    assert [api.try_acquire("a").retry_after for _ in range(2)] == [0, 7200]
    assert [policy.limiter("api").try_acquire("b").retry_after for _ in range(2)] == [0, 3600]
    assert refused_keys == ["a"]
    with pytest.raises(TypeError, match="blok_for"):
        policy.limiter("api", blok_for=1)


def create_used_limiters(name):
    """Their totals are 2 allowed, 1 refused, 1 degraded and 1 error."""
    unreachable = f"redis://127.0.0.1:{find_free_port()}"
    limiters = [
        Limiter("1/hour", name=name, store="memory://"),
        Limiter("1/hour", name=name, store=unreachable, on_store_error="allow"),
        Limiter("1/hour", name=name, store=unreachable),
    ]
    for limiter in (limiters[0], limiters[0], limiters[1]):
        limiter.try_acquire("secret key")
    with pytest.raises(StoreError):
        limiters[2].try_acquire("secret key")
    return limiters


def test_prometheus_exports_totals_that_outlive_limiters(name):
    registry = CollectorRegistry()
    paceline.prometheus.register_metrics(registry)
    limiters, decorated = create_used_limiters(name), rate_limit("1/s")(repr)
    expected = {
        f'paceline_calls_total{{limiter="{name}",outcome="allowed"}} 2.0',
        f'paceline_calls_total{{limiter="{name}",outcome="refused"}} 1.0',
        f'paceline_degraded_total{{limiter="{name}"}} 1.0',
        f'paceline_errors_total{{limiter="{name}"}} 1.0',
        f'paceline_waiting{{limiter="{name}"}} 0.0',
        'paceline_calls_total{limiter="builtins.repr",outcome="allowed"} 1.0',
    }
    decorated(1)
    for _ in range(3):
        text = generate_latest(registry).decode()
        assert expected <= set(text.splitlines())
        assert "secret key" not in text
        limiters.pop()
        gc.collect()


def test_opentelemetry_exports_totals(name):
    reader = InMemoryMetricReader()
    paceline.opentelemetry.register_metrics(MeterProvider([reader], shutdown_on_exit=False))
    limiters = create_used_limiters(name)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    values = {
        (metric.name, point.attributes.get("outcome")): point.value
        for metric in scope.metrics
        for point in metric.data.data_points
        if point.attributes["limiter"] == limiters[0].name
    }
    assert values == {
        ("paceline.calls", "allowed"): 2,
        ("paceline.calls", "refused"): 1,
        ("paceline.degraded", None): 1,
        ("paceline.errors", None): 1,
        ("paceline.waiting", None): 0,
    }


def test_unblock_keeps_usage_and_reset_deletes_it(store, call_method):
    limiter = Limiter("5/hour", name="a", store=store)
    limiter.acquire("acme", 3)
    limiter.block("acme", 60)
    assert [call_method(limiter, "unblock", "acme") for _ in range(2)] == [True, False]
    assert limiter.try_acquire("acme").used == 4
    assert [call_method(limiter, "reset", "acme") for _ in range(2)] == [True, False]


def test_list_keys_returns_most_used_first(store, call_method):
    limiter = Limiter("5/hour", name="a", store=store)
    for key, cost in [("light", 1), ("exhausted", 5), ("ключ", 3)]:
        limiter.acquire(key, cost)

    def list_used(**options):
        return [(key, it.rules[0].used) for key, it in call_method(limiter, "list_keys", **options)]

    assert list_used() == [("exhausted", 5), ("ключ", 3), ("light", 1)]
    assert list_used(max_count=2) == [("exhausted", 5), ("ключ", 3)]
    assert list_used(limited_only=True) == [("exhausted", 5)]
