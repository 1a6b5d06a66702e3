import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, Generic, TypeAlias, TypeVar, final

from typing_extensions import Self

from ._types import Key, Seconds

_T_co = TypeVar("_T_co", covariant=True)
UsageRow: TypeAlias = tuple[list[tuple[str, int, int, int, float]], float]

__version__: str

@final
class ManualClock:
    """A clock for tests, which moves only on `advance` or when a call waits on it."""

    def __new__(cls, start: float | datetime | None = None) -> Self: ...
    def advance(self, seconds: Seconds) -> None:
        """Move the clock. A negative amount steps it back."""
    def now(self) -> float:
        """The clock's Unix time."""

@final
class Store:
    """Where usage is stored: `memory://`, `shm://name`, `file:///path` or a Redis URL."""

    def __new__(
        cls,
        url: str = "memory://",
        *,
        prefix: str = "paceline",
        timeout: Seconds = 1.0,
        clock: ManualClock | None = None,
        max_bytes: int | None = None,
        credentials: Callable[[], str | tuple[str, str]] | None = None,
    ) -> Self: ...
    @property
    def shared(self) -> bool:
        """Whether other processes can use this store, so that its limiters need names."""

class Decision:
    """The result of one call. It is true if the call was allowed."""

    @property
    def allowed(self) -> bool:
        """Whether the call was admitted (from `peek`: whether it would be)."""
    @property
    def limit(self) -> int | float:
        """The rule's count, or a bucket's burst. `math.inf` if unlimited."""
    @property
    def used(self) -> int:
        """Permits in use."""
    @property
    def remaining(self) -> int | float:
        """Permits that could be taken now. `math.inf` if unlimited."""
    @property
    def retry_after(self) -> float:
        """Seconds until the same call passes: 0 if allowed, `math.inf` if it never can."""
    @property
    def reset_after(self) -> float:
        """Seconds until nothing is used."""
    @property
    def degraded(self) -> bool:
        """Whether the store failed and `on_store_error` made this decision."""
    def refund(self) -> None:
        """Return the charged permits. Does nothing on a refusal or after an earlier correction."""
    def settle(self, actual: int) -> None:
        """Replace the charge with the real cost. What does not fit is carried forward."""
    async def refund_async(self) -> None:
        """`refund` that never blocks the event loop."""
    async def settle_async(self, actual: int) -> None:
        """`settle` that never blocks the event loop."""
    def __bool__(self) -> bool: ...
    def _settle(self, actual: int) -> PendingCall[None]: ...
    def _format_refusal(self) -> str: ...

@final
class Decisions(Decision):
    """The result of an all-or-none call. Its fields are those of the most restrictive part."""

    @property
    def parts(self) -> tuple[Decision, ...]:
        """One `Decision` per item, in order. Each can be settled separately."""

class Limiter:
    def __new__(cls, handle: LimiterHandle) -> Self: ...
    def try_acquire(self, key: Key = "", cost: int = 1, *, limit: str | None = None) -> Decision:
        """Charge `cost` to `key`, or refuse, now. `limit` replaces the text for this call."""
    def acquire(
        self,
        key: Key = "",
        cost: int = 1,
        *,
        limit: str | None = None,
        timeout: Seconds | None = None,
        priority: int = 0,
    ) -> Decision:
        """Wait until admitted. Raises `RateLimited` immediately if `timeout` cannot be met."""
    def peek(self, key: Key = "", cost: int = 1, *, limit: str | None = None) -> Decision:
        """Whether `try_acquire` would pass. Charges nothing."""
    def refresh(self, key: Key = "") -> None:
        """Drop the cached result of `limit_for` for this key."""
    @property
    def name(self) -> str | None:
        """The limiter's name, if it has one."""
    @property
    def limit(self) -> str:
        """The limiter's own limit, as canonical text."""
    def _try_acquire(
        self, key: Key, cost: int, limit: str | None
    ) -> Decision | PendingCall[Decision]: ...
    def _acquire(
        self,
        key: Key = "",
        cost: int = 1,
        limit: str | None = None,
        timeout: Seconds | None = None,
        priority: int = 0,
    ) -> Decision | PendingCall[Decision]: ...
    def _peek(self, key: Key, cost: int, limit: str | None) -> Decision | PendingCall[Decision]: ...
    def _admit(self, key: Key = "", cost: int = 1) -> Decision | PendingCall[Decision] | None: ...
    def _admit_keyless(self) -> Decision | PendingCall[Decision] | None: ...
    def _block(self, key: Key, duration: Seconds) -> PendingCall[None]: ...
    def _unblock(self, key: Key) -> PendingCall[bool]: ...
    def _reset(self, key: Key) -> PendingCall[bool]: ...
    def _get_usage(self, key: Key, limit: str | None) -> PendingCall[UsageRow]: ...
    def _list_keys(
        self, limited_only: bool, max_count: int
    ) -> PendingCall[list[tuple[str, UsageRow]]]: ...
    def _apply_response(
        self, key: Key, status: int, headers: object
    ) -> PendingCall[float | None]: ...
    @property
    def _has_concurrency_rule(self) -> bool: ...
    def _is_on_shared_store(self) -> bool: ...
    def _set_core_identity(self, identity: str) -> None: ...
    def _get_stats(self) -> tuple[int, int, int, int, int]: ...

@final
class LimiterHandle: ...

@final
class ClientPolicy:
    def __new__(
        cls,
        timeout: Seconds | None,
        max_retries: int | None,
        max_pause: Seconds | None,
        max_request_delay: Seconds | None,
    ) -> Self: ...
    def start_request(
        self, items: Iterable[tuple[Any, ...]], priority: int, headers: object, attempt: int
    ) -> PendingCall[OutgoingRequest]: ...

@final
class OutgoingRequest:
    def record_response(self, status: int, headers: object) -> PendingCall[bool]: ...
    def settle(self, item_index: int, actual: int) -> PendingCall[None]: ...
    @property
    def holds_slot(self) -> bool: ...
    def set_reading(self, is_reading: bool) -> None: ...
    def close(self) -> None: ...

@final
class PermitHandle:
    @property
    def decision(self) -> Decision: ...
    @property
    def decisions(self) -> Decisions: ...
    @property
    def lost(self) -> bool: ...
    def release(self) -> None: ...
    def release_detached(self) -> None: ...

@final
class PendingCall(Generic[_T_co]):
    def wait(self) -> _T_co: ...

@final
class Driver:
    def __new__(cls, wakeup_socket: int) -> Self: ...
    def start_call(self, call: PendingCall[Any], waiter: object) -> tuple[int, Any]: ...
    def enable_io(self, watch_io: Callable[[int | None], object]) -> None: ...
    def poll_ready_calls(self) -> list[Any]: ...
    def take_result(self, call_id: int) -> Any: ...
    def cancel_call(self, call_id: int) -> None: ...
    def close(self) -> None: ...

@final
class LookupResponder:
    def send_limit(self, limit: str | None) -> None: ...
    def send_error(self, cause: str) -> None: ...

@final
class Policy:
    def __new__(cls, path: str | os.PathLike[str], store: Store | str | None) -> Self: ...
    def create_limiter(self, name: str, options: dict[str, Any]) -> LimiterHandle: ...

@final
class EventLog:
    def __new__(
        cls, limit: str, kinds: list[tuple[str, str]], name: str | None, store: Store | str | None
    ) -> Self: ...
    def add(
        self, key: Key, id: Key, kind: str | None, at: float | datetime | None
    ) -> PendingCall[Decision]: ...
    def recent(
        self, key: Key, kind: str | None
    ) -> PendingCall[list[tuple[str, str | None, float]]]: ...
    @property
    def is_on_shared_store(self) -> bool: ...
    def set_pool_identity(self, identity: str) -> None: ...
    def remove(self, key: Key, id: Key) -> PendingCall[bool]: ...

@final
class RequestContext:
    @property
    def client_key(self) -> str: ...
    @property
    def is_preflight(self) -> bool: ...
    def merge_headers(self, headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]: ...
    def update_header_store(self, store: dict[str, tuple[str, str]]) -> None: ...

@final
class HttpPolicy:
    def __new__(
        cls, *, has_is_success: bool = False, fast_path_cost: int | None = None, **options: object
    ) -> Self: ...
    def is_exempt(self, path: str, app_path: str) -> bool: ...
    def is_asgi_exempt(self, scope: Mapping[str, Any]) -> bool: ...
    def get_client_key(self, peer: str | None, forwarded_for: str | None) -> str: ...
    def build_headers(self, decision: Decision) -> dict[str, str]: ...
    def open_asgi_request(self, scope: Mapping[str, Any]) -> RequestContext: ...
    def open_wsgi_request(
        self, environ: Mapping[str, Any], state: Mapping[str, Any]
    ) -> RequestContext: ...
    def start_asgi_request(
        self,
        scope: Mapping[str, Any],
        limiter: Limiter | None,
        key_function: object,
        request: object,
        send: object,
    ) -> Any: ...
    def start_wsgi_request(
        self,
        environ: Mapping[str, Any],
        state: Mapping[str, Any],
        limiter: Limiter | None,
        key_function: object,
        request: object,
    ) -> Any: ...
    def charge_items(
        self, items: list[tuple[Any, str]], cost: int, limit: str | None, is_batch: bool
    ) -> Decision | PendingCall[Decision | PermitHandle]: ...
    def confirm_items(
        self, items: list[tuple[Any, str]], cost: int, limit: str | None
    ) -> PendingCall[None] | None: ...
    def select_action(
        self, context: RequestContext, decision: Decision, key: str
    ) -> tuple[tuple[int, str] | None, bool]: ...
    def select_error_action(self, kind: str, message: str) -> tuple[int, str] | None: ...
    def should_refund_response(
        self, context: RequestContext, status: int, content_type: str | None
    ) -> bool: ...
    def should_refund(self, is_success: bool | None) -> bool: ...

def convert_key(key: Key) -> str: ...
def decode_asgi_headers(headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]: ...
def format_route_name(method: str, template: str, stack_index: int) -> str: ...
def normalize_method(method: str | None) -> str: ...

@final
class SendWithHeaders:
    def __new__(
        cls, send: object, scope: Mapping[str, Any], notifies_observer: bool = False
    ) -> Self: ...
    def __call__(self, message: Mapping[str, Any]) -> Awaitable[None]: ...

@final
class ScopeGuard:
    def close(self) -> None: ...

def build_limiter(limit: str, options: dict[str, Any]) -> LimiterHandle: ...
def try_acquire_all(items: Iterable[tuple[Any, ...]]) -> PendingCall[Decisions]: ...
def acquire_all(
    items: Iterable[tuple[Any, ...]], timeout: Seconds | None, priority: int
) -> PendingCall[Decisions]: ...
def acquire_permit_all(
    items: Iterable[tuple[Any, ...]],
    wait: bool,
    timeout: Seconds | None = None,
    priority: int = 0,
    limit: str | None = None,
) -> PendingCall[PermitHandle]: ...
def format_host_key(url: str) -> str: ...
def check_cost(cost: object) -> None: ...
def check_timeout(timeout: Seconds | None) -> None: ...
def isolated(clock: ManualClock | None) -> ScopeGuard: ...
def disabled() -> ScopeGuard: ...
def register_wait_callbacks(
    settle_async: Callable[[Decision, Any], Awaitable[None]],
    find_gevent_wait: Callable[[], Callable[[PendingCall[Any]], Any] | None],
) -> None: ...
def join_pool(supervisor_pid: int) -> None: ...
def remove_ended_pools() -> None: ...
def call_at_next_flush(callback: Callable[[], None]) -> None: ...
def run_command(arguments: list[str]) -> int: ...
def flush_logs() -> None: ...
