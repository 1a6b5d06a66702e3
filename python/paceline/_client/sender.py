"""Sends one request under a limit. It is a coroutine, which sync adapters run without a loop."""

import abc
import logging
from typing import Any, NamedTuple, cast

from .. import _native, _pool
from .._callables import check_callable
from .._errors import ConfigError
from .._http.callbacks import Wait, resolve_result
from .._limiter import Limiter, LimiterOptions
from .._native import OutgoingRequest
from .._options import check_options, create_limiter
from .._types import Headers
from .options import ClientOptions, CountSource, KeySource


class _Item(NamedTuple):
    limiter: Limiter
    key: KeySource
    cost: CountSource


class LimitedSender(abc.ABC):
    """The base of the client adapters. A subclass supplies the methods that know its library."""

    def __init__(self, limit: str | Limiter | None, options: ClientOptions) -> None:
        remaining: dict[str, Any] = dict(options)
        limits = remaining.pop("limits", None)
        key, cost = remaining.pop("key", None), remaining.pop("cost", 1)
        self._priority = remaining.pop("priority", 0)
        self._actual_cost = remaining.pop("actual_cost", None)
        check_callable("actual_cost", self._actual_cost)
        policy_options = ("timeout", "max_retries", "max_pause", "max_request_delay")
        self._policy = _native.ClientPolicy(*(remaining.pop(it, None) for it in policy_options))
        limiter_options = cast(LimiterOptions, remaining)
        if (limit is None) == (limits is None):
            raise ConfigError("pass either limit or limits")
        if limit is not None and not isinstance(limit, str | Limiter):
            raise TypeError(f"limit must be limit text or a Limiter, got {type(limit).__name__}")
        check_options(limit, limiter_options)
        identity = _pool.derive_adapter_identity(f"client {getattr(limit, 'limit', limit)}")
        if isinstance(limit, str):
            limit = create_limiter(limit, limiter_options, None, identity)
        self._items = [_read_item(it, key, cost) for it in ([limit] if limits is None else limits)]
        if not self._items:
            raise ConfigError("limits must have at least one item")
        for index, item in enumerate(self._items):
            _pool.share_limiter(item.limiter, f"{identity} {index}")
        self._check_constants()
        self._estimated_indexes = self._list_estimated_indexes()

    @property
    def limiter(self) -> Limiter:
        """The limiter, or the first of `limits`."""
        return self._items[0].limiter

    @property
    def limiters(self) -> list[Limiter]:
        """Every limiter that a request is charged to."""
        return [item.limiter for item in self._items]

    def _get_headers(self, message: Any) -> Headers:
        """Return the headers of a request or a response."""
        headers: Headers = message.headers
        return headers

    @abc.abstractmethod
    def _get_status(self, response: Any) -> int: ...

    @abc.abstractmethod
    def _is_replayable(self, request: Any) -> bool: ...

    @abc.abstractmethod
    def _discard_response(self, response: Any) -> object:
        """Close `response`. The result may be an awaitable."""

    async def _send_limited(
        self, request: Any, send: Any, wait: Wait
    ) -> tuple[Any, OutgoingRequest]:
        """Return the result of `send(request)`, and the admission, which the caller must close."""

        async def evaluate_option(option: Any) -> Any:
            return await resolve_result(wait, option(request)) if callable(option) else option

        items = []
        for limiter, key, cost in self._items:
            key = _native.format_host_key(str(request.url)) if key is None else key
            items.append((limiter, await evaluate_option(key), await evaluate_option(cost)))
        priority = await evaluate_option(self._priority)
        attempt = 0
        while True:
            call = self._policy.start_request(items, priority, self._get_headers(request), attempt)
            outgoing: OutgoingRequest = await wait(call)
            response = None
            try:
                response = await resolve_result(wait, send(request))
                status, headers = self._get_status(response), self._get_headers(response)
                should_retry = await wait(outgoing.record_response(status, headers))
            except BaseException:
                outgoing.close()
                if response is not None:
                    await resolve_result(wait, self._discard_response(response))
                raise
            if not (should_retry and self._is_replayable(request)):
                if status == 101:
                    # The connection now carries another protocol, and the response never ends.
                    outgoing.close()
                return response, outgoing
            try:
                await resolve_result(wait, self._discard_response(response))
            finally:
                outgoing.close()
            attempt += 1

    async def _settle_cost(self, outgoing: OutgoingRequest, response: Any, wait: Wait) -> None:
        """Apply `actual_cost`. A failure is only logged, since the response is valid regardless."""
        if self._actual_cost is None:
            return
        try:
            actual = await resolve_result(wait, self._actual_cost(response))
            if actual is not None:
                for index in self._estimated_indexes:
                    await wait(outgoing.settle(index, actual))
        except Exception as error:
            logging.getLogger("paceline").warning(
                "cannot apply actual_cost to a response with status %d, so its estimate stays: %r",
                self._get_status(response),
                error,
            )

    def _check_constants(self) -> None:
        """Validate the keys, costs and priority that are not functions. The call never runs."""
        items = [
            (limiter, "" if key is None or callable(key) else key, 1 if callable(cost) else cost)
            for limiter, key, cost in self._items
        ]
        _native.acquire_all(items, None, 0 if callable(self._priority) else self._priority)
        for _, _, cost in items:
            _native.check_cost(cost)

    def _list_estimated_indexes(self) -> list[int]:
        """The items that `actual_cost` settles. One with a cost of 1 counts requests."""
        if len(self._items) == 1:
            return [0]
        indexes = [index for index, item in enumerate(self._items) if item.cost != 1]
        if self._actual_cost is not None and not indexes:
            raise ConfigError("actual_cost needs an item of limits whose cost is not 1")
        return indexes


def _read_item(item: Any, default_key: KeySource, default_cost: CountSource) -> _Item:
    match item:
        case Limiter() as limiter:
            return _Item(limiter, default_key, default_cost)
        case (Limiter() as limiter, key):
            return _Item(limiter, default_key if key is None else key, default_cost)
        case (Limiter() as limiter, key, cost):
            return _Item(limiter, default_key if key is None else key, cost)
    raise TypeError(f"an item of limits must be (limiter, key, cost) or a prefix, got {item!r}")
