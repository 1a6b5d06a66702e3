"""Checks on user-supplied callables."""

import inspect
import sys
from collections.abc import Callable


def is_async(function: Callable[..., object]) -> bool:
    """Whether `function` returns a coroutine. Covers objects with an async `__call__`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """`inspect.signature` that accepts annotations with names that are not defined yet."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    else:
        return inspect.signature(function)


def check_callable(option: str, value: object) -> None:
    """Raise `TypeError` unless `value` is callable or `None`."""
    if value is not None and not callable(value):
        raise TypeError(f"{option} must be a function, got {type(value).__name__}")


def get_function_name(function: object) -> str:
    """Return the qualified name of `function`, or of its type if it has none."""
    return getattr(function, "__qualname__", type(function).__qualname__)


def has_unique_name(function: Callable[..., object]) -> bool:
    """Whether the module and qualified name of `function` identify no other callable."""

    def is_bound(candidate: object) -> bool:
        instance = getattr(candidate, "__self__", None)
        return instance is not None and not inspect.ismodule(instance)

    # `<lambda>` and `<locals>` are the only parts of a qualified name that contain "<".
    has_stable_name = "<" not in getattr(function, "__qualname__", "<anonymous>")
    return has_stable_name and not is_bound(inspect.unwrap(function, stop=is_bound))
