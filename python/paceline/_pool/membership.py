"""Joins the pool: a worker at its first limiter, a supervisor when it starts a worker."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from .. import _native
from .._errors import ConfigError
from .detection import (
    PREPARATION_KEY,
    Role,
    find_starting_role,
    find_supervisor_pid,
    is_before_uwsgi_fork,
)
from .frames import walk_stack


class _Unnamed(Protocol):
    """A `Limiter` or an `EventLog`."""

    def _set_pool_identity(self, identity: str) -> None: ...


class _Membership:
    """This process's state. A forked child inherits it."""

    supervisor_pid: int | None = None
    joined_supervisor_pid: int | None = None
    # The process in which `join_pool_if_worker` last ran, or `None` if it has never run.
    checked_pid: int | None = None
    is_sharing_enabled = False
    has_started_worker = False


_membership = _Membership()
# The live unnamed objects that have no store and no identity.
_private_objects: set[weakref.ref[_Unnamed]] = set()
_logged_call_sites: set[tuple[str, int]] = set()


def join_pool_if_worker() -> None:
    """Call this before creating a limiter that has no `store`."""
    if _membership.checked_pid != os.getpid():
        _membership.is_sharing_enabled = _read_sharing_option()
        _install_spawn_hooks()
        _native.remove_ended_pools()
        _join_pool(_membership)
        _membership.checked_pid = os.getpid()


def get_joined_supervisor_pid() -> int | None:
    """Return the supervisor of the pool whose storage this process uses, if there is one."""
    return _membership.joined_supervisor_pid


def has_started_worker() -> bool:
    """Whether this process, or one that it was forked from, has started a pool worker."""
    return _membership.has_started_worker


def register_unnamed(target: _Unnamed, identity: str | None) -> None:
    """Share a new unnamed object under `identity`, or else keep it private until the next fork."""
    if identity is not None:
        target._set_pool_identity(identity)
    elif is_before_uwsgi_fork():
        target._set_pool_identity(_generate_identity())
    else:
        reference = weakref.ref(target, _private_objects.discard)
        _private_objects.add(reference)
        if _membership.joined_supervisor_pid not in (None, os.getpid()):
            _schedule_private_warning(reference)


def share_limiter(target: _Unnamed, identity: str | None = None) -> None:
    """Share a private object under `identity`, or a unique one. Others are left unchanged."""
    reference = weakref.ref(target)
    if reference in _private_objects:
        _private_objects.discard(reference)
        target._set_pool_identity(identity or _generate_identity())


def _generate_identity() -> str:
    return os.urandom(16).hex()


def _resolve_supervisor_pid() -> int | None:
    if _membership.supervisor_pid is None:
        _membership.supervisor_pid = find_supervisor_pid()
    return _membership.supervisor_pid


def _prepare_worker_start(is_fork: bool) -> int | None:
    """Return the supervisor of the child that this thread is starting, if the child is a worker."""
    role = find_starting_role(sys._getframe())
    if role is Role.STANDALONE:
        return None
    if role is Role.SERVER_WORKER or _resolve_supervisor_pid() is None:
        _membership.supervisor_pid = os.getpid()
    _membership.has_started_worker = True
    if is_fork:
        for reference in _private_objects.copy():
            if (target := reference()) is not None:
                share_limiter(target)
    _join_pool(_membership)
    return _membership.supervisor_pid


def _join_pool(membership: _Membership) -> None:
    supervisor_pid = _resolve_supervisor_pid() if membership.is_sharing_enabled else None
    if supervisor_pid is not None and supervisor_pid != membership.joined_supervisor_pid:
        _native.join_pool(supervisor_pid)
        membership.joined_supervisor_pid = supervisor_pid


def _read_sharing_option() -> bool:
    value = os.environ.get("PACELINE_SHARE_WORKERS") or "1"
    if value not in ("0", "1"):
        raise ConfigError(f"PACELINE_SHARE_WORKERS must be 0 or 1, got {value!r}")
    return value == "1"


@functools.cache
def _install_spawn_hooks() -> None:
    """multiprocessing has no hook for spawning, so this wraps a function that each spawn calls."""
    from multiprocessing import spawn, util

    get_preparation_data: Callable[[str], dict[str, Any]] = spawn.get_preparation_data

    @functools.wraps(get_preparation_data)
    def get_preparation_data_with_pool(name: str) -> dict[str, Any]:
        return {**get_preparation_data(name), PREPARATION_KEY: _prepare_worker_start(False)}

    spawn.get_preparation_data = get_preparation_data_with_pool
    # A forkserver that preloads the app forks workers without being their supervisor.
    util.register_after_fork(_membership, _join_pool)


def _schedule_private_warning(reference: weakref.ref[_Unnamed]) -> None:
    """The warning waits for the next decision, because a web adapter may yet share the object."""
    frame = next(
        frame
        for (module, _), frame in walk_stack(sys._getframe())
        if module.partition(".")[0] != "paceline" or frame.f_back is None
    )
    call_site = (frame.f_code.co_filename, frame.f_lineno)
    if call_site not in _logged_call_sites:
        _logged_call_sites.add(call_site)
        _native.call_at_next_flush(functools.partial(_warn_if_private, reference, call_site))


def _warn_if_private(reference: weakref.ref[_Unnamed], call_site: tuple[str, int]) -> None:
    import logging

    target = reference()
    if target is None or reference in _private_objects:
        logging.getLogger("paceline").warning(
            "the unnamed limiter created at %s:%d is private to this worker process: "
            'pass name= to share it among workers, or store="memory://" to keep it private',
            *call_site,
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=functools.partial(_prepare_worker_start, True))
# A worker without limiters must still pass its supervisor on to a nested pool.
if "multiprocessing" in sys.modules:
    _install_spawn_hooks()
