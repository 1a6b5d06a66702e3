"""`Limiter`. Its hot methods are inherited from the native class, to save a Python frame."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import AsyncIterable, Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeVar

from . import _native, _pool
from ._native import Decision, LimiterHandle, PendingCall, Store
from ._pacing import PacedIterator
from ._permit import EnteredPermits, Permit, PermitRequest
from ._runtime.awaiting import await_call
from ._shareable import Shareable
from ._types import Headers, Key, LimitLookup, OnStoreError, Seconds
from ._usage import Usage, build_usage

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


class Stats(NamedTuple):
    """One limiter's counts in this process."""

    allowed: int
    refused: int
    degraded: int
    waiting: int
    errors: int


class BehaviorOptions(TypedDict, total=False):
    """The options of `Limiter` other than `name` and `store`."""

    block_for: Seconds | None
    on_store_error: OnStoreError
    lease: bool
    limit_for: LimitLookup | None
    limit_ttl: Seconds | None
    limit_timeout: Seconds | None
    max_waiting: int | None
    permit_ttl: Seconds | None
    on_refusal: Callable[[str, Decision], object] | None


class LimiterOptions(BehaviorOptions, total=False):
    """See `Limiter`."""

    name: str | None
    store: Store | str | None


class Limiter(Shareable, _native.Limiter):
    """Applies a limit such as `"10/s; 1000/day"` to each key. Safe to share among threads.

    `try_acquire` decides immediately; `acquire` waits until the call is admitted.

    Args:
        limit: The limit text.
        name: Limiters with one name on one store share usage. Required on a shared store.
        store: A `Store` or its URL. The default is process memory, or in a worker of a pool
            the memory that the pool shares.
        block_for: Block a key for this long when it is first refused.
        on_store_error: What a call does while the store is failing.
        lease: Take permits from Redis in blocks and spend them locally.
        limit_for: Returns a key's own limit text, or `None` for the default. Sync or async.
        limit_ttl: How long a result of `limit_for` is cached.
        limit_timeout: How long a call waits for `limit_for` before it falls back.
        max_waiting: A call that would be one more waiter on its key is refused immediately.
        permit_ttl: How long the slots of a killed process stay taken. The default is 10 seconds.
        on_refusal: Called with the key and the `Decision` of each refused call.
    """

    __module__ = "paceline"
    __slots__ = (
        "__weakref__",
        "_callbacks",
        "_constructor",
        "_default_name",
        "_entered_permits",
        "_has_default_store",
        "_pool_identity",
    )
    _callbacks: list[object]
    # The route or function that an unnamed limiter belongs to, for metrics.
    _default_name: str | None
    # `None` without a `concurrent` rule, since there is nothing to release.
    _entered_permits: EnteredPermits | None

    def __new__(
        cls,
        limit: str,
        *,
        name: str | None = None,
        store: Store | str | None = None,
        block_for: Seconds | None = None,
        on_store_error: OnStoreError = "raise",
        lease: bool = False,
        limit_for: LimitLookup | None = None,
        limit_ttl: Seconds | None = None,
        limit_timeout: Seconds | None = None,
        max_waiting: int | None = None,
        permit_ttl: Seconds | None = None,
        on_refusal: Callable[[str, Decision], object] | None = None,
    ) -> Self:
        options = LimiterOptions(
            name=name,
            store=store,
            block_for=block_for,
            on_store_error=on_store_error,
            lease=lease,
            limit_for=limit_for,
            limit_ttl=limit_ttl,
            limit_timeout=limit_timeout,
            max_waiting=max_waiting,
            permit_ttl=permit_ttl,
            on_refusal=on_refusal,
        )
        return cls._create(limit, options, None)

    @classmethod
    def _create(cls, limit: str, options: LimiterOptions, identity: str | None) -> Self:
        """`identity` replaces the derived pool identity of an unnamed limiter."""
        has_default_store = options.get("store") is None
        if has_default_store:
            _pool.join_pool_if_worker()
        self = cls._build(functools.partial(_native.build_limiter, limit), options)
        self._constructor = functools.partial(cls._create, limit, options)
        self._has_default_store = has_default_store
        if has_default_store and options.get("name") is None:
            _pool.register_unnamed(self, identity or _pool.derive_identity(self.limit))
        return self

    @classmethod
    def _build(cls, build_handle: Callable[..., LimiterHandle], options: BehaviorOptions) -> Self:
        callbacks: dict[str, object] = {}
        if (limit_for := options.get("limit_for")) is not None:
            from ._lookup import LookupRunner

            callbacks["limit_for"] = LookupRunner(limit_for)
        if (on_refusal := options.get("on_refusal")) is not None:
            from ._refusal import RefusalNotifier

            callbacks["on_refusal"] = RefusalNotifier(on_refusal)
        # The core holds callbacks weakly, so that the garbage collector can see reference cycles.
        references = {option: weakref.ref(callback) for option, callback in callbacks.items()}
        self = _native.Limiter.__new__(cls, build_handle({**options, **references}))
        self._callbacks = list(callbacks.values())
        self._default_name = None
        self._entered_permits = EnteredPermits() if self._has_concurrency_rule else None
        self._pool_identity = None
        _limiters[id(self)] = self
        return self

    async def try_acquire_async(
        self, key: Key = "", cost: int = 1, *, limit: str | None = None
    ) -> Decision:
        """`try_acquire` that never blocks the event loop."""
        result = self._try_acquire(key, cost, limit)
        return await await_call(result) if isinstance(result, PendingCall) else result

    async def acquire_async(
        self,
        key: Key = "",
        cost: int = 1,
        *,
        limit: str | None = None,
        timeout: Seconds | None = None,
        priority: int = 0,
    ) -> Decision:
        """`acquire` that never blocks the event loop. A cancelled waiter is charged nothing."""
        result = self._acquire(key, cost, limit, timeout, priority)
        return await await_call(result) if isinstance(result, PendingCall) else result

    async def peek_async(
        self, key: Key = "", cost: int = 1, *, limit: str | None = None
    ) -> Decision:
        """`peek` that never blocks the event loop."""
        result = self._peek(key, cost, limit)
        return await await_call(result) if isinstance(result, PendingCall) else result

    def block(self, key: Key, duration: Seconds) -> None:
        """Refuse the key everywhere for `duration`. Never shortens a block."""
        self._block(key, duration).wait()

    async def block_async(self, key: Key, duration: Seconds) -> None:
        """`block` that never blocks the event loop."""
        await await_call(self._block(key, duration))

    def unblock(self, key: Key = "") -> bool:
        """End the key's block and keep its usage. Returns whether it was blocked."""
        return self._unblock(key).wait()

    async def unblock_async(self, key: Key = "") -> bool:
        """`unblock` that never blocks the event loop."""
        return await await_call(self._unblock(key))

    def reset(self, key: Key = "") -> bool:
        """Delete the key's usage and block, but not its permits. Returns whether it had either."""
        return self._reset(key).wait()

    async def reset_async(self, key: Key = "") -> bool:
        """`reset` that never blocks the event loop."""
        return await await_call(self._reset(key))

    def acquire_permit(
        self,
        key: Key = "",
        cost: int = 1,
        *,
        limit: str | None = None,
        timeout: Seconds | None = None,
        priority: int = 0,
    ) -> Permit:
        """`acquire` that also holds a slot of a `concurrent` rule until the permit is released."""
        call = _native.acquire_permit_all([(self, key, cost)], True, timeout, priority, limit)
        handle = call.wait()
        return Permit(handle, handle.decision)

    def acquire_permit_async(
        self,
        key: Key = "",
        cost: int = 1,
        *,
        limit: str | None = None,
        timeout: Seconds | None = None,
        priority: int = 0,
    ) -> PermitRequest:
        """`acquire_permit` for `await` or `async with`. It never blocks the event loop."""

        async def request_permit() -> Permit:
            call = _native.acquire_permit_all([(self, key, cost)], True, timeout, priority, limit)
            handle = await await_call(call)
            return Permit(handle, handle.decision)

        return PermitRequest(request_permit())

    def __enter__(self) -> Permit:
        return self._enter_block(id(sys._getframe(1)), self.acquire_permit())

    def __exit__(self, *exception: object) -> None:
        if self._entered_permits is not None:
            self._entered_permits.pop_permit(id(sys._getframe(1))).release()

    async def __aenter__(self) -> Permit:
        return self._enter_block(id(sys._getframe(1)), await self.acquire_permit_async())

    async def __aexit__(self, *exception: object) -> None:
        if self._entered_permits is not None:
            await self._entered_permits.pop_permit(id(sys._getframe(1))).release_async()

    def _enter_block(self, frame_id: int, permit: Permit) -> Permit:
        if self._entered_permits is not None:
            self._entered_permits.add_permit(frame_id, permit)
        return permit

    def pace(
        self,
        iterable: Iterable[T] | AsyncIterable[T],
        key: Key = "",
        cost: int | Callable[[T], int] = 1,
    ) -> PacedIterator[T]:
        """Yield each item once admitted, to `for` or `async for`. `cost` may be a function."""
        return PacedIterator(self, iterable, key, cost)

    pace_async = pace

    def apply_response(self, key: Key, status: int, headers: Headers) -> float | None:
        """Block `key` for as long as an upstream's response asks. Returns that time, or `None`."""
        return self._apply_response(key, status, headers).wait()

    async def apply_response_async(self, key: Key, status: int, headers: Headers) -> float | None:
        """`apply_response` that never blocks the event loop."""
        return await await_call(self._apply_response(key, status, headers))

    def get_usage(self, key: Key = "", *, limit: str | None = None) -> Usage:
        """The key's usage of each rule, and its block. Charges nothing."""
        return build_usage(self._get_usage(key, limit).wait())

    async def get_usage_async(self, key: Key = "", *, limit: str | None = None) -> Usage:
        """`get_usage` that never blocks the event loop."""
        return build_usage(await await_call(self._get_usage(key, limit)))

    def list_keys(
        self, limited_only: bool = False, max_count: int = 100
    ) -> list[tuple[str, Usage]]:
        """Scan the store for keys with usage or a block, and return the most used first."""
        rows = self._list_keys(limited_only, max_count).wait()
        return [(key, build_usage(row)) for key, row in rows]

    async def list_keys_async(
        self, limited_only: bool = False, max_count: int = 100
    ) -> list[tuple[str, Usage]]:
        """`list_keys` that never blocks the event loop."""
        rows = await await_call(self._list_keys(limited_only, max_count))
        return [(key, build_usage(row)) for key, row in rows]

    def stats(self) -> Stats:
        """This process's counts."""
        return Stats(*self._get_stats())


_limiters: weakref.WeakValueDictionary[int, Limiter] = weakref.WeakValueDictionary()


def list_limiters() -> list[Limiter]:
    """Every live limiter of this process, those of decorators and adapters too, oldest first."""
    # Unlike iterating the dictionary, `valuerefs` is safe while other threads add to it.
    return [limiter for reference in _limiters.valuerefs() if (limiter := reference()) is not None]
