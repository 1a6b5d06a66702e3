"""Recognizes pool workers and their supervisors.

Servers have no common API for this, and environment variables would also reach unrelated
subprocesses. The function that started a worker, however, stays on the worker's call stack.
"""

import enum
import os
import sys
from types import FrameType
from typing import Any

from .frames import get_main_frame, walk_stack

# The entry in multiprocessing's preparation data, which a spawned child reads before any import.
PREPARATION_KEY = "paceline_supervisor_pid"

_GUNICORN_FORK = ("gunicorn.arbiter", "spawn_worker")
_PROCESS_START = {("multiprocessing.process", "start"), ("billiard.process", "start")}
_PROCESS_RUN = {("multiprocessing.process", "_bootstrap"), ("billiard.process", "_bootstrap")}
_SPAWN_ENTRY = ("multiprocessing.spawn", "spawn_main")
_SPAWN_PREPARE = ("multiprocessing.spawn", "_main")

# In a forked worker, the frames outside these belong to the supervisor.
WORKER_ENTRIES = {_GUNICORN_FORK, *_PROCESS_RUN}


class Role(enum.Enum):
    """How a child process relates to its parent's pool."""

    # Joins the parent's pool, or starts one with the parent as the supervisor.
    WORKER = enum.auto()
    # Its parent is a server, which always has a pool of its own.
    SERVER_WORKER = enum.auto()
    # The child of a test runner or a development reloader.
    STANDALONE = enum.auto()


def find_starting_role(frame: FrameType) -> Role:
    """Return the role of the child that this thread is starting from `frame`."""
    for location, caller in walk_stack(frame):
        if location == _GUNICORN_FORK and caller.f_locals["self"].pid == os.getpid():
            return Role.SERVER_WORKER
        if location in _PROCESS_START and caller.f_locals["self"]._parent_pid == os.getpid():
            return _classify_process(caller.f_locals["self"])
    return Role.STANDALONE


def find_supervisor_pid() -> int | None:
    """Return the pid of the supervisor of this process's pool, if it is a worker."""
    supervisor_pid = _find_uwsgi_supervisor_pid()
    for location, frame in reversed(list(walk_stack(get_main_frame()))):
        if location == _GUNICORN_FORK:
            supervisor_pid = frame.f_locals["self"].pid
        elif location == _SPAWN_ENTRY:
            # Replaced below, unless the process object has yet to be unpickled.
            supervisor_pid = frame.f_locals["parent_pid"] or os.getppid()
        elif location == _SPAWN_PREPARE:
            preparation_data = frame.f_locals.get("preparation_data", {})
            supervisor_pid = preparation_data.get(PREPARATION_KEY, supervisor_pid)
        elif location in _PROCESS_RUN:
            process = frame.f_locals["self"]
            role = _classify_process(process)
            if role is Role.STANDALONE:
                supervisor_pid = None
            elif role is Role.SERVER_WORKER or supervisor_pid is None:
                supervisor_pid = process._parent_pid
    return supervisor_pid


def is_before_uwsgi_fork() -> bool:
    """Whether uWSGI is loading the app in order to fork it, which runs no Python fork hooks."""
    uwsgi = _get_uwsgi_module()
    return uwsgi is not None and uwsgi.worker_id() == 0 and uwsgi.mule_id() == 0


def _get_uwsgi_module() -> Any:
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi if hasattr(uwsgi, "masterpid") else None


def _find_uwsgi_supervisor_pid() -> int | None:
    uwsgi = _get_uwsgi_module()
    if uwsgi is None:
        return None
    if master_pid := uwsgi.masterpid():
        return int(master_pid)
    # Without a master, the process that becomes worker 1 forks the others.
    return os.getpid() if uwsgi.worker_id() <= 1 else os.getppid()


def _classify_process(process: Any) -> Role:
    module = _get_module_name(getattr(process, "_target", None))
    if module == "multiprocessing.pool" and len(process._args) > 2:
        initializer = process._args[2]
        is_test_worker = _get_module_name(initializer) == "django.test.runner"
        return Role.STANDALONE if is_test_worker else Role.WORKER
    package = module.partition(".")[0]
    if package == "watchfiles":
        return Role.STANDALONE
    config = getattr(process, "_kwargs", {}).get("config")
    if module == "uvicorn._subprocess":
        is_reloaded = config.should_reload  # type: ignore[union-attr]
    elif package == "hypercorn" and config is not None:
        is_reloaded = config.use_reloader and config.workers == 1
    elif package == "granian":
        # A worker is not told the server's options.
        options = {argument.partition("=")[0] for argument in sys.argv} | os.environ.keys()
        is_reloaded = "--reload" in options and not options & {"--workers", "GRANIAN_WORKERS"}
    else:
        return Role.WORKER
    return Role.STANDALONE if is_reloaded else Role.SERVER_WORKER


def _get_module_name(function: object) -> str:
    """Return the module that defines `function`, or the function in a `functools.partial`."""
    return getattr(getattr(function, "func", function), "__module__", None) or ""
