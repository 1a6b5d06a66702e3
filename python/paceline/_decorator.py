"""The `rate_limit` decorator: its options and its default name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _pool
from ._errors import ConfigError
from ._limiter import Limiter
from ._native import check_timeout
from ._options import LimiterOptions, check_options, create_limiter, is_shared
from ._types import Key, Seconds

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._decorator_types import Decorator, OptionalResultDecorator


@overload
def rate_limit(
    limit: str | Limiter,
    *,
    key: str | Callable[..., Key] | None = None,
    cost: int | str | Callable[..., int] = 1,
    on_limit: Literal["raise", "wait"] | Callable[..., object] = "raise",
    timeout: Seconds | None = None,
    **options: Unpack[LimiterOptions],
) -> Decorator: ...
@overload
def rate_limit(
    limit: str | Limiter,
    *,
    key: str | Callable[..., Key] | None = None,
    cost: int | str | Callable[..., int] = 1,
    on_limit: Literal["drop"],
    **options: Unpack[LimiterOptions],
) -> OptionalResultDecorator: ...
def rate_limit(
    limit: str | Limiter,
    *,
    key: str | Callable[..., Key] | None = None,
    cost: int | str | Callable[..., int] = 1,
    on_limit: str | Callable[..., object] = "raise",
    timeout: Seconds | None = None,
    **options: Unpack[LimiterOptions],
) -> Any:
    """Limit calls to a function, coroutine, method, generator or async generator.

    A generator is charged once, when it starts. Under a `concurrent` rule, a call holds its slot
    until the function or generator ends. The wrapper's `.limiter` is its `Limiter`.

    Args:
        limit: Limit text, or a `Limiter` to share.
        key: A parameter's name, or a function of the arguments. By default all calls share a key.
        cost: A number, a parameter's name, or a function of the arguments.
        on_limit: `"raise"` (`RateLimited`), `"wait"`, `"drop"` (return `None`), or a function
            to call instead, with the same arguments.
        timeout: The maximum wait under `"wait"`, after which the call raises `RateLimited`.
        options: Passed to `Limiter`. On a shared store, `name` defaults to the function's
            module and qualified name; a lambda, a closure or a bound method must be given one.
    """
    # `inspect` is slow to import, and only decorating needs it.
    from ._arguments import build_forwarding
    from ._wrappers import build_wrapper

    if not isinstance(limit, str | Limiter):
        raise TypeError(
            f'limit must be limit text or a Limiter, got {limit!r}: write @rate_limit("10/s")'
        )
    check_options(limit, options)
    if not callable(on_limit) and on_limit not in ("raise", "wait", "drop"):
        raise ConfigError(
            f'on_limit must be "raise", "wait", "drop" or a function, got {on_limit!r}'
        )
    check_timeout(timeout)
    if timeout is not None and on_limit != "wait":
        raise ConfigError(f'timeout applies only with on_limit="wait", got {on_limit!r}')

    def decorate_function(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate_function(function.__func__))
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"rate_limit decorates functions, got {function!r}")
        depth = getattr(function, "_paceline_depth", 0) + 1
        if isinstance(limit, str):
            limiter = _create_function_limiter(function, depth, limit, options)
        else:
            limiter = limit
        arguments = build_forwarding(function, key, cost, has_fallback=callable(on_limit))
        wrapper: Any = build_wrapper(function, limiter, arguments, on_limit, timeout)
        functools.update_wrapper(wrapper, function)
        wrapper.limiter = limiter
        wrapper._paceline_depth = depth
        return wrapper

    return decorate_function


def _create_function_limiter(
    function: Callable[..., object], depth: int, limit: str, options: LimiterOptions
) -> Limiter:
    """`depth` counts this decorator and those already on `function`."""
    from ._callables import get_function_name, has_unique_name

    module = getattr(function, "__module__", None)
    # A spawned multiprocessing child imports the main module as `__mp_main__`.
    name = f"{'__main__' if module == '__mp_main__' else module}.{get_function_name(function)}"
    if depth > 1:
        name += f"#{depth}"
    identity = None
    if options.get("name") is None:
        if options.get("store") is None:
            identity = _pool.derive_identity(f"{name} {limit}")
        elif is_shared(options) and not has_unique_name(function):
            raise ConfigError(
                f"name is required on a shared store, because other lambdas, closures, partials "
                f"or bound methods can have the same default name as this one, {name!r}"
            )
    return create_limiter(limit, options, name, identity)
