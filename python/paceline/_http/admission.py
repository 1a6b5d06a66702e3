"""The results of checking a request, and the refund and the permit of an admitted one."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple, TypeAlias

from .._errors import StoreError
from .._native import Decision, HttpPolicy, PendingCall, PermitHandle, RequestContext
from .callbacks import Wait, resolve_result, run_sync, wait_async, wait_blocking

logger = logging.getLogger("paceline")


# A request's `(limiter, key)` items, its cost, and the result of the limit function.
Claims: TypeAlias = tuple[list[tuple[Any, str]], int, str | None]


class Rejection(NamedTuple):
    """The response to a request that is not forwarded. `refusal` supplies `custom_response`."""

    status: int
    body: str
    decision: Decision | None = None
    custom_response: Any = None


class OutcomeRule(NamedTuple):
    """What `count` needs in order to refund or confirm one request's charge."""

    policy: HttpPolicy
    is_success: Callable[[Any, Any], Any] | None
    request: Any
    context: RequestContext
    claims: Claims

    async def should_refund(self, response: Any, wait: Wait) -> bool:
        if response is None:
            return self.policy.should_refund(None)
        if self.is_success is None:
            status, content_type = response.status_code, response.headers.get("content-type")
            return self.policy.should_refund_response(self.context, status, content_type)
        try:
            is_success = await resolve_result(wait, self.is_success(self.request, response))
        except Exception as error:
            if self.policy.select_error_action("config", f"is_success raised {error!r}"):
                raise
            return False
        return self.policy.should_refund(bool(is_success))


async def correct_charge(correction: PendingCall[None] | None, wait: Wait) -> None:
    """Run a refund or a confirmation. A store failure is logged, and the response stands."""
    try:
        if correction is not None:
            await wait(correction)
    except StoreError as error:
        logger.warning("cannot record the outcome of a request: %s", error)


class AdmittedRequest:
    """A forwarded request whose adapter must call `finish` on every exit path.

    Attributes:
        outcome_rule: `None` if `count` is "all", and once the outcome is recorded.
    """

    __slots__ = ("_permit", "decision", "outcome_rule")

    def __init__(
        self, decision: Decision, permit: PermitHandle | None, outcome_rule: OutcomeRule | None
    ) -> None:
        self.decision = decision
        self._permit = permit
        self.outcome_rule = outcome_rule

    async def record_outcome(self, response: Any, wait: Wait) -> None:
        """Apply `count`, once. A `response` of `None` means an exception or a disconnect."""
        rule, self.outcome_rule = self.outcome_rule, None
        if rule is None:
            return
        is_refunded = await rule.should_refund(response, wait)
        await correct_charge(
            self.decision._settle(0) if is_refunded else rule.policy.confirm_items(*rule.claims),
            wait,
        )

    async def finish(self, response: Any, wait: Wait) -> None:
        """Record the outcome and release the permit, once the handler and the body have ended."""
        try:
            await self.record_outcome(response, wait)
        finally:
            permit, self._permit = self._permit, None
            if permit is not None:
                release = permit.release if wait is wait_blocking else permit.release_detached
                release()

    def finish_sync(self, response: Any) -> None:
        """`finish` for sync frameworks."""
        run_sync(self.finish(response, wait_blocking))


def store_decision(
    state: MutableMapping[str, Any], result: Decision | AdmittedRequest | None
) -> Decision | None:
    """Expose the decision of a forwarded request to its handler, and return it."""
    decision = result.decision if isinstance(result, AdmittedRequest) else result
    if decision is not None:
        state["paceline.decision"] = decision
    return decision


class TrackedBody:
    """A streamed body that finishes `admitted`. Closing it before its end aborts the request.

    Attributes:
        response: The response head. A WSGI app can start its response during iteration.
    """

    def __init__(self, body: Iterable[Any], admitted: AdmittedRequest, response: Any) -> None:
        self._body = body
        self._chunks: Iterator[Any] | None = None
        self._admitted = admitted
        self.response = response
        self._byte_count = 0

    def __iter__(self) -> TrackedBody:
        return self

    def __next__(self) -> Any:
        try:
            # `iter` can run the app's code, so it is called only once `response` can be updated.
            if self._chunks is None:
                self._chunks = iter(self._body)
            chunk = next(self._chunks)
        except BaseException as error:
            is_complete = isinstance(error, StopIteration)
            self._admitted.finish_sync(self.response if is_complete else None)
            raise
        self._byte_count += len(chunk)
        response = self.response
        # A client that has `Content-Length` bytes can send its next request at once.
        if response is not None and response.headers.get("content-length") == str(self._byte_count):
            self._admitted.finish_sync(response)
        return chunk

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._body.close()
        finally:
            self._admitted.finish_sync(None)


class TrackedAsyncBody:
    """`TrackedBody` for an async iterable. Django calls `close` from a worker thread."""

    def __init__(self, body: AsyncIterable[Any], admitted: AdmittedRequest, response: Any) -> None:
        self._chunks = aiter(body)
        self._admitted = admitted
        self._response = response

    def __aiter__(self) -> TrackedAsyncBody:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._chunks)
        except BaseException as error:
            is_complete = isinstance(error, StopAsyncIteration)
            await self._admitted.finish(self._response if is_complete else None, wait_async)
            raise

    def close(self) -> None:
        self._admitted.finish_sync(None)
