"""The static types of `rate_limit`.

Type checkers bind and override only function types, and a function type has no attributes. So a
method, recognized by its `self` or `cls` parameter, stays a function type and has no `.limiter`.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from ._limiter import Limiter

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
Awaited: TypeAlias = Coroutine[Any, Any, R]


class LimitedFunction(Protocol[P, R_co]):
    """A function wrapped by `rate_limit`."""

    __name__: str
    limiter: Limiter

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class _InstanceMethod(Protocol[P, R_co]):
    def __call__(_, self: Any, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class _ClassMethod(Protocol[P, R_co]):
    def __call__(_, cls: Any, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


Method = TypeVar("Method", bound="_InstanceMethod[..., Any] | _ClassMethod[..., Any]")


class Decorator(Protocol):
    """Keeps the function's result type."""

    @overload
    def __call__(self, method: Method, /) -> Method: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> LimitedFunction[P, R]: ...


class OptionalResultDecorator(Protocol):
    """Adds `None` to the function's result type."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, method: _InstanceMethod[P, Awaited[R]], /
    ) -> Callable[Concatenate[Any, P], Awaited[R | None]]: ...
    @overload
    def __call__(
        self, method: _InstanceMethod[P, R], /
    ) -> Callable[Concatenate[Any, P], R | None]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, method: _ClassMethod[P, Awaited[R]], /
    ) -> Callable[Concatenate[Any, P], Awaited[R | None]]: ...
    @overload
    def __call__(
        self, method: _ClassMethod[P, R], /
    ) -> Callable[Concatenate[Any, P], R | None]: ...
    @overload
    def __call__(
        self, function: Callable[P, Awaited[R]], /
    ) -> LimitedFunction[P, Awaited[R | None]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> LimitedFunction[P, R | None]: ...
