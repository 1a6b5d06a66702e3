"""Runs the user's callbacks for one request, charges it, and applies the core's `HttpPolicy`.

The flow is written once, as coroutines. Sync adapters run them without an event loop.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Coroutine, Mapping
from typing import Any, TypeAlias, cast

from .. import _native
from .._callables import check_callable
from .._errors import BadKeyError, ConfigError, StoreError
from .._limiter import Limiter
from .._native import Decision, Decisions, HttpPolicy, PendingCall, PermitHandle, RequestContext
from .._options import LimiterOptions
from .admission import AdmittedRequest, Claims, OutcomeRule, Rejection
from .callbacks import Wait, resolve_result
from .limiters import LimiterSet
from .options import Limit, Options, RequestFunction

logger = logging.getLogger("paceline")

FastPathState: TypeAlias = tuple[RequestContext, Any, list[Any]]
# A `Decision` needs no further calls. `None` means that the request is forwarded uncharged.
CheckResult: TypeAlias = Decision | AdmittedRequest | Rejection | None

_CALLBACK_OPTIONS = ("key", "skip", "refusal", "is_success")
_POLICY_OPTIONS = (
    *("exempt", "count", "dry_run"),
    *("trusted_proxies", "ipv6_prefix", "x_headers", "ietf"),
)


class RequestHandler:
    """One adapter's validated options and its limiters.

    An adapter calls `policy.start_asgi_request` or `start_wsgi_request`, which admits most
    requests natively, and passes the rest to `resume_request`.

    Attributes:
        limiter: The limiter of every request, unless there is one per route or several.
    """

    def __init__(
        self,
        limit: Limit | None,
        options: Options,
        identity: str,
        *,
        is_per_route: bool = False,
        default_name: str | None = None,
    ) -> None:
        remaining: dict[str, Any] = dict(options)
        for option in _CALLBACK_OPTIONS:
            check_callable(option, options.get(option))
        self.key_function, self._skip, self.refusal, self._is_success = (
            remaining.pop(option, None) for option in _CALLBACK_OPTIONS
        )
        self._cost = remaining.pop("cost", 1)
        if not callable(self._cost):
            _native.check_cost(self._cost)
        self._limit_function = limit if callable(limit) else None
        pairs = _validate_pairs(remaining.pop("limits", None), limit, self.key_function)
        self._key_functions = [key_function for _, key_function in pairs] or [self.key_function]
        self._is_batch = bool(pairs)
        self.name = options.get("name")
        self.has_exempt_paths = bool(options.get("exempt"))
        self.is_dry_run = bool(options.get("dry_run"))
        other_callbacks = (limit, self._cost, self._skip)
        self.has_callbacks = any(map(callable, (*other_callbacks, *self._key_functions)))
        has_fast_path = not (
            any(map(callable, other_callbacks))
            or self._is_batch
            or self.is_dry_run
            or options.get("count") not in (None, "all")
        )
        self.policy = HttpPolicy(
            has_is_success=self._is_success is not None,
            fast_path_cost=self._cost if has_fast_path else None,
            name=limit.name if isinstance(limit, Limiter) else self.name,
            **{option: remaining.pop(option, None) for option in _POLICY_OPTIONS},
        )
        self.limiters = LimiterSet(
            limit,
            [limiter for limiter, _ in pairs],
            cast(LimiterOptions, remaining),
            identity,
            is_per_route,
            default_name,
        )
        self.limiter = self.limiters.fixed[0] if len(self.limiters.fixed) == 1 else None

    def resume_request(
        self, request: Any, state: FastPathState, wait: Wait, limiter: Limiter | None
    ) -> Coroutine[Any, Any, CheckResult]:
        """Check a request that `policy.start_*_request` did not admit, from the `state` it left."""
        context, charge, key_results = state
        if charge is None:
            return self._run_callbacks(request, context, wait, limiter, key_results)
        return self._resolve_decision(request, context, wait, charge, ([], self._cost, None))

    async def charge_client(
        self, request: Any, state: FastPathState, wait: Wait, limiter: Limiter | None
    ) -> CheckResult:
        """Charge the client's address, for a request that the callbacks cannot read."""
        if self._limit_function is not None:
            return None
        context = state[0]
        keys = [context.client_key] * len(self._key_functions)
        cost = 1 if callable(self._cost) else self._cost
        return await self._charge(request, context, wait, limiter, keys, cost, None)

    async def _run_callbacks(
        self,
        request: Any,
        context: RequestContext,
        wait: Wait,
        limiter: Limiter | None,
        key_results: list[Any],
    ) -> CheckResult:
        """The general flow. `key_results` has the key function's result if it has been called."""
        try:
            if self._skip is not None and await resolve_result(wait, self._skip(request)):
                return None
            keys = []
            for index, key_function in enumerate(self._key_functions):
                if key_function is None:
                    keys.append(context.client_key)
                    continue
                key = key_results[index] if key_results else key_function(request)
                key = await resolve_result(wait, key)
                if key is None and context.is_preflight:
                    key = context.client_key
                try:
                    keys.append(_native.convert_key(key))
                except (TypeError, BadKeyError) as error:
                    return self._resolve_error("key", error)
            cost, limit = self._cost, None
            if callable(cost):
                cost = await resolve_result(wait, cost(request))
            if self._limit_function is not None:
                limit = await resolve_result(wait, self._limit_function(request))
                if limit is None:
                    raise TypeError(
                        'the limit function must return limit text or "unlimited", got None'
                    )
        except Exception as error:
            return self._resolve_error("config", error)
        return await self._charge(request, context, wait, limiter, keys, cost, limit)

    async def _charge(
        self,
        request: Any,
        context: RequestContext,
        wait: Wait,
        limiter: Limiter | None,
        keys: list[str],
        cost: Any,
        limit: Any,
    ) -> CheckResult:
        items = list(zip([limiter] if limiter else self.limiters.fixed, keys, strict=True))
        charge: Decision | PendingCall[Any] | Exception
        try:
            charge = self.policy.charge_items(items, cost, limit, self._is_batch)
        except Exception as error:
            charge = error
        return await self._resolve_decision(request, context, wait, charge, (items, cost, limit))

    async def _resolve_decision(
        self, request: Any, context: RequestContext, wait: Wait, charge: Any, claims: Claims
    ) -> CheckResult:
        """Apply the policy to `charge`, which is a result of `charge_items` or an error."""
        try:
            if isinstance(charge, Exception):
                raise charge
            result = await wait(charge) if type(charge) is PendingCall else charge
        except Exception as error:
            return self._resolve_error(_classify_error(error), error)
        permit = result if type(result) is PermitHandle else None
        decision: Decision = result.decisions if permit else result
        if isinstance(decision, Decisions) and not self._is_batch:
            (decision,) = decision.parts
        logged_key = ", ".join(key for _, key in claims[0]) if self.is_dry_run else ""
        rejection, tracks_outcome = self.policy.select_action(context, decision, logged_key)
        if rejection is not None:
            custom_response = None
            if self.refusal is not None:
                custom_response = await resolve_result(wait, self.refusal(request, decision))
            return Rejection(*rejection, decision, custom_response)
        if not tracks_outcome and permit is None:
            return decision
        outcome = OutcomeRule(self.policy, self._is_success, request, context, claims)
        return AdmittedRequest(decision, permit, outcome if tracks_outcome else None)

    def _resolve_error(self, kind: str, error: Exception) -> Rejection | None:
        """Return the rejection for `error`, or `None` in a dry run, or raise it."""
        rejection = self.policy.select_error_action(kind, repr(error))
        if rejection is None:
            return None
        if rejection[0] == 500:
            raise error
        logger.debug("responding with %d: %r", rejection[0], error)
        return Rejection(*rejection)


def validate_settings(options: Mapping[str, Any], inherited: Collection[str], limit: str) -> None:
    """Validate app settings that lack `limit`. Only the `inherited` options have an effect."""
    RequestHandler("1/s", cast(Options, options), "settings", is_per_route=True)
    if unused := sorted(options.keys() - set(inherited)):
        raise ConfigError(f"{limit} is not set, so these options have no effect: {unused}")


def _classify_error(error: Exception) -> str:
    if isinstance(error, BadKeyError):
        return "key"
    return "store" if isinstance(error, StoreError) else "config"


def _validate_pairs(
    limits: Any, limit: object, key: object
) -> list[tuple[Limiter, RequestFunction | None]]:
    if limits is None:
        return []
    if limit is not None or key is not None:
        raise ConfigError("limits replaces limit and key: give one or the other")
    pairs = list(limits)
    if not pairs:
        raise ConfigError("limits is empty: give at least one (limiter, key function) pair")
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], Limiter):
            raise TypeError(f"limits must contain (Limiter, key function) pairs, got {pair!r}")
        check_callable("a key in limits", pair[1])
    return pairs
