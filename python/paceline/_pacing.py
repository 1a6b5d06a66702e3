"""The iterator that `Limiter.pace` returns."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Generic, TypeVar

from . import _native
from ._native import PendingCall
from ._runtime.awaiting import await_call
from ._types import Key

T = TypeVar("T")


class PacedIterator(Generic[T]):
    """Yields each item once it is admitted, to `for` or to `async for`."""

    def __init__(
        self,
        limiter: _native.Limiter,
        items: Iterable[T] | AsyncIterable[T],
        key: Key,
        cost: int | Callable[[T], int],
    ) -> None:
        if not callable(cost):
            _native.check_cost(cost)
        self._limiter, self._key, self._cost = limiter, key, cost
        self._items = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        # An item whose wait was cancelled or failed. The next step retries it.
        self._pending: list[T] = []

    def __iter__(self) -> PacedIterator[T]:
        return self

    def __aiter__(self) -> PacedIterator[T]:
        return self

    def __next__(self) -> T:
        if not isinstance(self._items, Iterator):
            raise TypeError("pace was given an async iterable, so iterate it with `async for`")
        if not self._pending:
            self._pending.append(next(self._items))
        self._limiter.acquire(self._key, self._compute_cost())
        return self._pending.pop()

    async def __anext__(self) -> T:
        if not self._pending:
            self._pending.append(await self._read_item())
        result = self._limiter._acquire(self._key, self._compute_cost())
        if isinstance(result, PendingCall):
            await await_call(result)
        return self._pending.pop()

    async def _read_item(self) -> T:
        if isinstance(self._items, AsyncIterator):
            return await anext(self._items)
        for item in self._items:
            return item
        raise StopAsyncIteration

    def _compute_cost(self) -> int:
        return self._cost(self._pending[0]) if callable(self._cost) else self._cost
