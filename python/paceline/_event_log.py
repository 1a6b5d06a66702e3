"""Exact limits on events that have ids."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from . import _native, _pool
from ._native import Decision, Store
from ._runtime.awaiting import await_call
from ._shareable import Shareable
from ._types import Key


class Event(NamedTuple):
    """An event that still counts against its key's limit. `at` is Unix time."""

    id: str
    kind: str | None
    at: float


class EventLog(Shareable):
    """A sliding limit that records each counted event, such as five posts an hour.

    Args:
        limit: The overall limit, which may be `"unlimited"`.
        kinds: A further limit for each kind of event.
        name: Logs with one name on one store share events. Required on a shared store.
        store: A `Store` or its URL. The default is process memory, or in a worker of a pool
            the memory that the pool shares.
    """

    __module__ = "paceline"

    def __init__(
        self,
        limit: str,
        *,
        kinds: Mapping[str, str] | None = None,
        name: str | None = None,
        store: Store | str | None = None,
    ) -> None:
        if kinds is not None and not isinstance(kinds, Mapping):
            raise TypeError(f"kinds must map each kind to limit text, got {type(kinds).__name__}")
        self._initialize(limit, dict(kinds or {}), name, store, None)

    def _initialize(
        self,
        limit: str,
        kinds: dict[str, str],
        name: str | None,
        store: Store | str | None,
        identity: str | None,
    ) -> None:
        if store is None:
            _pool.join_pool_if_worker()
        self._log = _native.EventLog(limit, list(kinds.items()), name, store)
        self._constructor = functools.partial(type(self)._create, limit, kinds, name, store)
        self._has_default_store = store is None
        self._pool_identity = None
        if store is None and name is None:
            description = f"EventLog {limit} {sorted(kinds.items())}"
            _pool.register_unnamed(self, identity or _pool.derive_identity(description))

    @classmethod
    def _create(cls, *arguments: Any) -> EventLog:
        self = cls.__new__(cls)
        self._initialize(*arguments)
        return self

    def _is_on_shared_store(self) -> bool:
        return self._log.is_on_shared_store

    def _set_core_identity(self, identity: str) -> None:
        self._log.set_pool_identity(identity)

    def add(
        self, key: Key, id: Key, *, kind: str | None = None, at: float | datetime | None = None
    ) -> Decision:
        """Count the event, or refuse it. An id still in the window is allowed, and not recounted.

        `at` is the event's own creation time. `refund()` on the result removes what it counted.
        """
        return self._log.add(key, id, kind, at).wait()

    async def add_async(
        self, key: Key, id: Key, *, kind: str | None = None, at: float | datetime | None = None
    ) -> Decision:
        """`add` that never blocks the event loop."""
        return await await_call(self._log.add(key, id, kind, at))

    def recent(self, key: Key, *, kind: str | None = None) -> list[Event]:
        """The key's events that are still in the window, newest first."""
        return [Event(*row) for row in self._log.recent(key, kind).wait()]

    async def recent_async(self, key: Key, *, kind: str | None = None) -> list[Event]:
        """`recent` that never blocks the event loop."""
        return [Event(*row) for row in await await_call(self._log.recent(key, kind))]

    def remove(self, key: Key, id: Key) -> bool:
        """Remove the event. Returns whether it was in the window."""
        return self._log.remove(key, id).wait()

    async def remove_async(self, key: Key, id: Key) -> bool:
        """`remove` that never blocks the event loop."""
        return await await_call(self._log.remove(key, id))
