"""Values, errors and `paceline.testing`."""

import asyncio
import enum
import gc
import math
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from paceline import (
    ConfigError,
    Limiter,
    ManualClock,
    PacelineError,
    RateLimited,
    Store,
    StoreError,
    testing,
    try_acquire_all,
)


def test_decision_truth_value_and_repr_reflect_fields(store):
    limiter = Limiter("1/minute", name="a", store=store)
    assert limiter.try_acquire()
    refusal = limiter.try_acquire()
    assert not refusal
    assert repr(refusal) == (
        "Decision(allowed=False, limit=1, used=1, remaining=0, retry_after=60.0, "
        "reset_after=60.0, degraded=False)"
    )
    assert limiter.stats() == (1, 1, 0, 0, 0)


def test_integer_key_equals_its_decimal_string():
    limiter = Limiter("1/hour")
    seven = enum.IntEnum("Number", {"SEVEN": 7}).SEVEN
    assert [bool(limiter.try_acquire(key)) for key in (7, "7", seven)] == [True, False, False]
    assert limiter.try_acquire(-(10**30))
    assert not limiter.try_acquire(str(-(10**30)))


@pytest.mark.parametrize(
    ("key", "cost", "error", "error_contains"),
    [
        *[(key, 1, TypeError, "str or an int") for key in (None, True, b"a", 1.0, ("a",))],
        ("\ud800", 1, ConfigError, "surrogate"),
        pytest.param("k" * 8193, 1, ConfigError, "8192|8 KiB", id="long"),
        pytest.param(10**9000, 1, ConfigError, "key", id="huge"),
        *[("", cost, TypeError, "cost must be an int") for cost in (None, True, "1")],
        *[("", cost, ConfigError, "cost") for cost in (-1, 1.5, math.nan, math.inf, 10**13, 2**64)],
    ],
)
def test_invalid_key_or_cost_raises_without_charging(store, key, cost, error, error_contains):
    limiter = Limiter("5/hour", name="a", store=store)
    for method in (limiter.try_acquire, limiter.acquire, limiter.peek):
        with pytest.raises(error, match=error_contains):
            method(key, cost)
    with pytest.raises(error, match=error_contains):
        asyncio.run(limiter.try_acquire_async(key, cost))
    with pytest.raises(error, match=error_contains):
        try_acquire_all([(limiter, "", 1), (limiter, key, cost)])
    assert limiter.peek().used == 0


@pytest.mark.parametrize(
    ("create", "error", "error_contains"),
    [
        (lambda: Limiter(10), TypeError, "limit must be a str"),
        (lambda: Limiter("1/s", nmae="a"), TypeError, "nmae"),
        (lambda: Limiter("1/s", store=object()), TypeError, "Store or a URL"),
        (lambda: Limiter("1/s", store="redis://127.0.0.1"), ConfigError, "name is required"),
        (lambda: Limiter("1/s", store="mongodb://a"), ConfigError, "redis"),
        (lambda: Limiter("1/s", block_for=-1), ConfigError, "block_for must not be negative"),
        (lambda: Limiter("1/s", block_for=math.inf), ConfigError, "shorter than"),
        (lambda: Limiter("1/s", block_for="1"), TypeError, "seconds or a timedelta"),
        (lambda: Limiter("1/s", on_store_error="ignore"), ConfigError, "ignore"),
        (lambda: Limiter("1/s", limit_for="plans"), TypeError, "must be a function"),
        (lambda: Limiter("1/s").acquire(timeout=math.nan), ConfigError, "timeout must not be NaN"),
        (lambda: Limiter("1/s").try_acquire(limit="lots"), ConfigError, "lots"),
        (lambda: Limiter("1/s").acquire(priority="high"), TypeError, "priority must be an int"),
        (lambda: Limiter("1/s").acquire(priority=2**31), ConfigError, "priority must fit"),
        (lambda: Limiter("1/s", max_waiting=-1), ConfigError, "max_waiting"),
        (lambda: Limiter("1 concurrent", permit_ttl=0), ConfigError, "permit_ttl"),
        (lambda: Limiter("1/s", on_refusal="log"), TypeError, "on_refusal must be a function"),
        (lambda: Limiter("1/s", on_refusal=asyncio.sleep), TypeError, "on_refusal must be a sync"),
        (lambda: Limiter("1/s", lease="yes"), TypeError, "lease must be a bool"),
        (lambda: Limiter("1/s").pace([], cost=-1), ConfigError, "cost"),
        (lambda: Limiter("1/s").list_keys(max_count=-1), ConfigError, "max_count"),
        (lambda: Store(None), TypeError, "None"),
        (lambda: Store(credentials="secret"), TypeError, "credentials must be a function"),
        (lambda: Store(credentials=str), ConfigError, "credentials"),
        (lambda: Store(timeout=0), ConfigError, "timeout"),
        (lambda: Store(max_bytes=-1), ConfigError, "max_bytes"),
        (lambda: ManualClock(-1), ConfigError, "start"),
        (lambda: ManualClock(math.inf), ConfigError, "clock|start"),
        (lambda: ManualClock().advance(math.inf), ConfigError, "clock"),
        (lambda: try_acquire_all([Limiter("1/s")]), TypeError, "an item must be"),
        (lambda: try_acquire_all(iter(lambda: (Limiter("1/s"), ""), 0)), ConfigError, "at most"),
    ],
)
def test_invalid_option_error_names_parameter(create, error, error_contains):
    with pytest.raises(error, match=error_contains):
        create()


def test_errors_share_base_class_and_pickle():
    limiter = Limiter("1/hour")
    with pytest.raises(RateLimited, match="never fit") as raised:
        limiter.acquire(cost=2)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.decision.retry_after) == (str(raised.value), math.inf)
    for error in (ConfigError("a"), StoreError("b")):
        assert repr(pickle.loads(pickle.dumps(error))) == repr(error)
    assert all(issubclass(it, PacelineError) for it in (RateLimited, ConfigError, StoreError))
    assert issubclass(ConfigError, ValueError)


def test_retained_decisions_keep_their_fields_and_charges():
    """Decision objects are reused once nothing references them."""
    limiter, generator, retained = Limiter("300/hour"), random.Random(1), {}
    for index in range(1, 301):
        decision = limiter.try_acquire("a")
        if generator.random() < 0.3:
            retained[index] = decision
        limiter.peek("a").refund()
        limiter.try_acquire("b", 301).refund()
    assert {index: it.used for index, it in retained.items()} == {it: it for it in retained}
    for decision in [*retained.values()] * 2:
        decision.refund()
    assert limiter.peek("a").used == 300 - len(retained)


def test_refund_on_unpickled_decision_has_no_effect():
    limiter = Limiter("1/hour")
    pickle.loads(pickle.dumps(limiter.try_acquire())).refund()
    assert limiter.peek().used == 1


def test_invalid_settle_leaves_charge_refundable():
    limiter = Limiter("10/hour")
    charge = try_acquire_all([(limiter, "a", 5), (limiter, "b")])
    with pytest.raises(ConfigError):
        charge.parts[0].settle(10**13)
    with pytest.raises(TypeError, match="settle each"):
        charge.settle(3)
    charge.refund()
    assert (limiter.peek("a").used, limiter.peek("b").used) == (0, 0)


def test_durations_accept_timedelta_and_negative_clock_step(store, clock):
    limiter = Limiter("1/s", name="a", store=store)
    limiter.block("a", timedelta(minutes=2))
    clock.advance(timedelta(seconds=30))
    assert limiter.peek("a").retry_after == 90
    clock.advance(-0.25)
    assert clock.now() == 1_800_000_029.75


def test_repr_redacts_password():
    store = Store("redis://user:hunter2@127.0.0.1:1")
    assert "hunter2" not in repr(store) + repr(Limiter("1/s", name="a", store=store))


def test_full_memory_store_raises_store_error():
    limiter = Limiter("1/hour", store=Store(max_bytes=1 << 20))
    with pytest.raises(StoreError, match="max_bytes"):
        for key in range(1_000_000):
            limiter.try_acquire(key)


def test_concurrent_calls_admit_exactly_limit(live_store):
    limiter = Limiter("5/minute", name="a", store=live_store)
    with ThreadPoolExecutor(50) as pool:
        assert sum(map(bool, pool.map(limiter.try_acquire, ["threads"] * 1000))) == 5

    async def acquire_concurrently():
        return await asyncio.gather(*(limiter.try_acquire_async("tasks") for _ in range(1000)))

    assert sum(map(bool, asyncio.run(acquire_concurrently()))) == 5


def test_unawaited_call_is_not_charged():
    limiter = Limiter("1/hour")
    limiter.try_acquire_async().close()
    assert limiter.peek().used == 0


def test_reference_cycle_through_limit_for_is_collected():
    class Service:
        def __init__(self):
            self.limiter = Limiter("1/s", limit_for=self.plan)

        def plan(self, key):
            return None

    service = weakref.ref(Service())
    gc.collect()
    assert service() is None


def test_isolated_redirects_existing_limiters_to_empty_memory(live_store, clock):
    limiter = Limiter("1/hour", name="a", store=live_store)
    assert limiter.try_acquire()
    with testing.isolated(clock):
        assert limiter.try_acquire()
        assert limiter.acquire()
        assert clock.now() == 1_800_003_600
    assert limiter.peek().used == 1


def test_disabled_admits_all_calls_and_ends_on_exception():
    limiter = Limiter("0/s")
    with pytest.raises(KeyError), testing.disabled():
        assert limiter.try_acquire()
        raise KeyError
    assert not limiter.try_acquire()
