"""The base class that carries a `Limiter` or an `EventLog` into other processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import _pool
from ._errors import ConfigError

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")


class Shareable:
    """Implements pool identities, pickling and copying. No copy has a separate limit."""

    __slots__ = ()
    # Creates an equal object. It takes the pool identity, and is picklable if the options are.
    _constructor: Callable[[str | None], object]
    _has_default_store: bool
    _pool_identity: str | None

    if TYPE_CHECKING:

        def _is_on_shared_store(self) -> bool: ...
        def _set_core_identity(self, identity: str) -> None: ...

    def _set_pool_identity(self, identity: str) -> None:
        self._pool_identity = identity  # type: ignore[misc]
        self._set_core_identity(identity)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        supervisor_pid = _pool.get_joined_supervisor_pid() if self._has_default_store else None
        if supervisor_pid is not None:
            _pool.share_limiter(self)
            return _restore_in_pool, (self._constructor, self._pool_identity, supervisor_pid)
        if self._is_on_shared_store():
            return self._constructor, (None,)
        raise TypeError(
            f"cannot pickle this {type(self).__name__}: its usage is in process memory, so a copy "
            f'would have a separate limit; pass a name and a store such as "shm://app"'
        )


def _restore_in_pool(
    constructor: Callable[[str | None], T], identity: str | None, supervisor_pid: int
) -> T:
    _pool.join_pool_if_worker()
    if _pool.get_joined_supervisor_pid() != supervisor_pid:
        raise ConfigError(
            f"cannot unpickle a limiter without a store outside the worker pool of process "
            f'{supervisor_pid}; pass a name and a store such as "shm://app"'
        )
    return constructor(identity)
