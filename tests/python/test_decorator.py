import asyncio
import functools
import inspect
import sys

import pytest

from paceline import ConfigError, Limiter, RateLimited, rate_limit


def plain(x):
    """Documented."""
    return x


async def coroutine(x):
    return x


def generator(x):
    yield x


async def async_generator(x):
    yield x


KINDS = [plain, coroutine, generator, async_generator]


def call_and_resolve(function, *args):
    """Returns the call's result, or the first item that it yields."""
    result = function(*args)
    if inspect.isgenerator(result):
        return next(result, None)

    async def resolve_result():
        return await (anext(result, None) if inspect.isasyncgen(result) else result)

    return (
        asyncio.run(resolve_result())
        if inspect.isawaitable(result) or inspect.isasyncgen(result)
        else result
    )


@pytest.mark.parametrize("function", KINDS)
def test_wrapper_preserves_kind_signature_and_docstring(function):
    limited = rate_limit("1/hour")(function)
    checks = [inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction]
    for inspect_function in [*checks, inspect.signature, inspect.getdoc]:
        assert inspect_function(limited) == inspect_function(function)
    assert limited.limiter.limit == "1/hour"


@pytest.mark.parametrize("function", KINDS)
def test_on_limit_raises_drops_falls_back_or_waits(function, store, clock):
    def create_exhausted(name, **options):
        limited = rate_limit("1/hour", store=store, name=name, **options)(function)
        assert call_and_resolve(limited, "first") == "first"
        return limited

    with pytest.raises(RateLimited) as raised:
        call_and_resolve(create_exhausted("raise"), 1)
    assert raised.value.decision.retry_after == 3600
    assert call_and_resolve(create_exhausted("drop", on_limit="drop"), 1) is None
    assert call_and_resolve(create_exhausted("fallback", on_limit=lambda x: function(-x)), 1) == -1
    with pytest.raises(RateLimited):
        call_and_resolve(create_exhausted("timeout", on_limit="wait", timeout=60), 1)
    assert call_and_resolve(create_exhausted("wait", on_limit="wait"), 1) == 1
    assert clock.now() == 1_800_003_600


def wrap_with_varargs(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def test_wrapper_forwards_every_parameter_kind():
    def function(type, /, limited=[], *args, step, run=object(), **kwargs):  # noqa: B006, B008
        return type, id(limited), args, step, run, kwargs

    limited = rate_limit("9/hour", cost=2)(function)
    for args, kwargs in [((1,), {"step": 2}), ((1, 2, 3), {"step": 4, "run": 5, "type": 6})]:
        assert limited(*args, **kwargs) == function(*args, **kwargs)
    with pytest.raises(TypeError, match="step"):
        limited(1)
    assert limited.limiter.peek().used == 4


@pytest.mark.parametrize("inner", [lambda function: function, wrap_with_varargs])
def test_key_and_cost_are_read_from_positional_keyword_and_default_arguments(inner):
    class Mailer:
        @rate_limit("10/hour", key="user", cost="copies")
        @inner
        def send(self, user, *rest, copies=2):
            pass

    Mailer().send("a")
    Mailer().send(user="a", copies=3)
    Mailer().send("b", 9, 9)
    assert [Mailer.send.limiter.peek(user).used for user in "ab"] == [5, 2]
    with pytest.raises(TypeError, match=r"missing.*argument: 'user'"):
        Mailer().send()
    with pytest.raises(TypeError, match="got NoneType"):
        Mailer().send(None)


@pytest.mark.parametrize("key", [None, "user"])
def test_annotation_may_name_enclosing_class(run_script, key):
    # Annotations are evaluated lazily from Python 3.14 on, and need quotes before.
    annotation = "Client" if sys.version_info >= (3, 14) else '"Client"'
    code = f"""
        from paceline import rate_limit
        class Client:
            @rate_limit("1/hour", key={key!r}, on_limit="drop")
            def clone(self, user: str) -> {annotation}:
                return self
        print([Client().clone("a") is None for _ in range(2)])
    """
    assert run_script(code) == "[False, True]"


def test_key_and_cost_functions_charge_given_limiter():
    limiter = Limiter("10/hour")
    rate_limit(limiter, key=str.lower, cost=len)(plain)("ABC")
    rate_limit(limiter, key="x", cost=4)(plain)("abc")
    assert limiter.peek("abc").used == 7


def test_decorator_applies_inside_or_outside_static_and_class_methods():
    class Service:
        outer = rate_limit("1/hour", on_limit="drop")(classmethod(plain))
        inner = staticmethod(rate_limit("1/hour", on_limit="drop")(plain))

    assert [Service.outer(), Service().outer()] == [Service, None]
    assert [Service.inner(1), Service().inner(1)] == [1, None]


def test_stacked_decorators_get_distinct_default_names(redis_url):
    inner = rate_limit("5/hour", store=redis_url)(plain)
    outer = rate_limit("9/hour", store=redis_url)(inner)
    outer(1)
    assert (inner.limiter.name, outer.limiter.name) == (f"{__name__}.plain", f"{__name__}.plain#2")
    assert inner.limiter.peek().used == 1


def create_closure(value):
    def get_value():
        return value

    return get_value


class Client:
    def send(self):
        pass

    @classmethod
    def connect(cls):
        pass


@pytest.mark.parametrize(
    "function",
    [
        lambda: 1,
        functools.partial(plain, 1),
        create_closure(1),
        Client().send,
        Client.connect,
        wrap_with_varargs(Client().send),
        [].append,
    ],
)
def test_function_without_unique_name_requires_name_on_shared_store(shared_url, function):
    with pytest.raises(ConfigError, match="name is required"):
        rate_limit("1/s", store=shared_url)(function)
    assert rate_limit("1/s", store=shared_url, name="a")(function).limiter.name == "a"
    assert rate_limit("1/s")(function).limiter.name is None


def test_unbound_method_and_builtin_get_default_names(shared_url):
    decorate = rate_limit("1/s", store=shared_url)
    assert decorate(Client.send).limiter.name == f"{__name__}.Client.send"
    assert decorate(len).limiter.name == "builtins.len"


def test_async_generator_wrapper_forwards_send_throw_and_close():
    events = []

    @rate_limit("1/hour")
    async def echo():
        try:
            events.append((yield 1))
            yield 2
        except KeyError:
            yield 3
        finally:
            events.append("closed")

    async def run_generator():
        items = echo()
        yielded = [await anext(items), await items.asend("sent"), await items.athrow(KeyError())]
        await items.aclose()
        return yielded, list(events)

    assert asyncio.run(run_generator()) == ([1, 2, 3], ["sent", "closed"])


@pytest.mark.parametrize(
    ("decorate", "error", "error_contains"),
    [
        (lambda: rate_limit(plain), TypeError, "write @rate_limit"),
        (lambda: rate_limit("10"), ConfigError, "10"),
        (lambda: rate_limit("1/s", on_limit="sleep"), ConfigError, "on_limit must be"),
        (lambda: rate_limit("1/s", timeout=1), ConfigError, "only with"),
        (lambda: rate_limit("1/s", on_limit="wait", timeout=-1), ConfigError, "negative"),
        (lambda: rate_limit("1/s", stor="memory://"), TypeError, "stor"),
        (lambda: rate_limit(Limiter("1/s"), name="a"), ConfigError, "on the Limiter itself"),
        (lambda: rate_limit("1/s", key="y")(plain), ConfigError, "not a parameter"),
        (lambda: rate_limit("1/s", key=coroutine)(plain), TypeError, "sync function"),
        (lambda: rate_limit("1/s", cost=-1)(plain), ConfigError, "cost"),
        (lambda: rate_limit("1/s", on_limit=coroutine)(plain), ConfigError, "must be synchronous"),
    ],
)
def test_invalid_options_raise_at_decoration(decorate, error, error_contains):
    with pytest.raises(error, match=error_contains):
        decorate()
