"""One wrapper for each kind of function, so that `inspect` and frameworks see the same kind."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, NamedTuple, TypeAlias

from ._arguments import Forwarding
from ._callables import get_function_name, is_async
from ._errors import ConfigError, RateLimited
from ._limiter import Limiter
from ._native import PendingCall, PermitHandle, acquire_permit_all
from ._runtime.awaiting import await_call
from ._types import Seconds

Function: TypeAlias = Callable[..., Any]

# Compiled for each function, as dataclasses' methods are: with the function's own parameters, a
# call costs half of what `*args, **kwargs` does. Only parameter names are interpolated.
# `_pl_admit` returns None for an immediate admission, which saves allocating a Decision.
_WRAPPER = """
{async_}def limited({parameters}):
    _pl_out = _pl_admit({claim})
    if _pl_out is None or (_pl_out := {wait} if _pl_type(_pl_out) is _pl_Call else _pl_out):
        return {await_}_pl_function({arguments})
    if _pl_fallback is None:
        raise _pl_RateLimited(_pl_out)
    return {await_}_pl_fallback({arguments})
"""
# For a `concurrent` rule. `_pl_function` takes the permit as well, and releases it.
_PERMIT_WRAPPER = """
{async_}def limited({parameters}):
    _pl_out = _pl_admit({claim})
    _pl_out = {wait}
    if _pl_out.decision:
        return {await_}_pl_function(_pl_out, {arguments})
    if _pl_fallback is None:
        raise _pl_RateLimited(_pl_out.decision)
    return {await_}_pl_fallback({arguments})
"""
_SYNC = {"async_": "", "await_": "", "wait": "_pl_out.wait()"}
_ASYNC = {"async_": "async ", "await_": "await ", "wait": "await _pl_await(_pl_out)"}
_HELPERS = {"await": await_call, "type": type, "Call": PendingCall, "RateLimited": RateLimited}


class _HeldGenerator(NamedTuple):
    """A generator that has not started, and the permit to release when it ends."""

    items: Any
    permit: PermitHandle | None


def build_wrapper(
    function: Function,
    limiter: Limiter,
    forwarding: Forwarding,
    on_limit: object,
    timeout: Seconds | None,
) -> Function:
    """Return a function of the same kind that charges `limiter` before it calls `function`."""
    fallback = on_limit if callable(on_limit) else _return_none if on_limit == "drop" else None
    holds_permit = limiter._has_concurrency_rule
    template = _PERMIT_WRAPPER if holds_permit else _WRAPPER
    admit = _select_admit_function(limiter, on_limit == "wait", timeout, not forwarding.claim)

    def compile_wrapper(
        style: dict[str, str], function: Function, fallback: Function | None
    ) -> Function:
        names = {**_HELPERS, **forwarding.names}
        names |= {"admit": admit, "function": function, "fallback": fallback}
        namespace = {f"_pl_{name}": value for name, value in names.items()}
        source = template.format(**style, **forwarding._asdict())
        exec(compile(source, "<paceline.rate_limit>", "exec"), namespace)
        limited: Function = namespace["limited"]
        return limited

    def select_target(call_with_permit: Function) -> Function:
        return functools.partial(call_with_permit, function) if holds_permit else function

    async_fallback = fallback and _make_async(fallback)
    if is_async(function):
        return compile_wrapper(_ASYNC, select_target(_await_with_permit), async_fallback)
    if inspect.isasyncgenfunction(function):
        create_generator = _make_async(select_target(_create_held_generator))
        return _wrap_async_generator(compile_wrapper(_ASYNC, create_generator, async_fallback))
    if fallback is not None and is_async(fallback):
        raise ConfigError(
            f"on_limit must be synchronous because {get_function_name(function)} is synchronous, "
            f"got a coroutine function"
        )
    if inspect.isgeneratorfunction(function):
        create_generator = select_target(_create_held_generator)
        return _wrap_generator(compile_wrapper(_SYNC, create_generator, fallback))
    return compile_wrapper(_SYNC, select_target(_call_with_permit), fallback)


def _select_admit_function(
    limiter: Limiter, waits: bool, timeout: Seconds | None, is_keyless: bool
) -> Function:
    if limiter._has_concurrency_rule:
        return lambda key="", cost=1: acquire_permit_all([(limiter, key, cost)], waits, timeout)
    if waits:
        return functools.partial(limiter._acquire, timeout=timeout)
    return limiter._admit_keyless if is_keyless else limiter._admit


def _call_with_permit(
    function: Function, permit: PermitHandle, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return function(*args, **kwargs)
    finally:
        permit.release()


async def _await_with_permit(
    function: Function, permit: PermitHandle, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return await function(*args, **kwargs)
    finally:
        permit.release_detached()


def _create_held_generator(
    function: Function, permit: PermitHandle, /, *args: Any, **kwargs: Any
) -> _HeldGenerator:
    try:
        return _HeldGenerator(function(*args, **kwargs), permit)
    except BaseException:
        permit.release_detached()
        raise


def _split_permit(result: object) -> _HeldGenerator:
    return result if type(result) is _HeldGenerator else _HeldGenerator(result, None)


def _return_none(*args: object, **kwargs: object) -> None:
    return None


def _make_async(function: Function) -> Function:
    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return await result if result is not None and inspect.isawaitable(result) else result

    return call_and_await


def _wrap_generator(start: Function) -> Function:
    def limited(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        items, permit = _split_permit(start(*args, **kwargs))
        try:
            return None if items is None else (yield from items)
        finally:
            if permit is not None:
                permit.release()

    return limited


def _wrap_async_generator(start: Function) -> Function:
    async def limited(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        items, permit = _split_permit(await start(*args, **kwargs))
        if not inspect.isasyncgen(items):
            for item in items or ():
                yield item
            return
        # Async generators have no `yield from`, so forward `asend`, `athrow` and `aclose`.
        inner: AsyncGenerator[Any, Any] = items
        resume = inner.asend(None)
        try:
            while True:
                try:
                    item = await resume
                except StopAsyncIteration:
                    return
                try:
                    sent = yield item
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    resume = inner.athrow(error)
                else:
                    resume = inner.asend(sent)
        finally:
            if permit is not None:
                permit.release_detached()

    return limited
