"""Runs `limit_for` lookups. The core implements the cache, the timeout and the fallback."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ._callables import check_callable, is_async
from ._native import LookupResponder
from ._types import LimitLookup

# Bounds on threads and database connections when many keys are new or the database hangs.
MAX_THREADS = 32
MAX_BACKLOG = 10_000

# Runs an awaitable lookup result on an event loop. It may be called from any thread.
_AwaitableRunner = Callable[[Awaitable[str | None], LookupResponder], object]


class _ThreadPool:
    """Daemon threads that exit when idle. `concurrent.futures` would join a hung one at exit."""

    def __init__(self) -> None:
        self.owner_pid = os.getpid()
        self._backlog: deque[Callable[[], None]] = deque()
        self._available_threads = threading.Semaphore(MAX_THREADS)

    def submit_job(self, job: Callable[[], None]) -> bool:
        """Queue `job`, or return `False` if the backlog is full."""
        if len(self._backlog) >= MAX_BACKLOG:
            return False
        self._backlog.append(job)
        self._start_worker()
        return True

    def _start_worker(self) -> None:
        if self._backlog and self._available_threads.acquire(blocking=False):
            thread = threading.Thread(target=self._run_jobs, name="paceline-limit-for", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                self._available_threads.release()
                raise

    def _run_jobs(self) -> None:
        try:
            with contextlib.suppress(IndexError):
                while True:
                    self._backlog.popleft()()
        finally:
            self._available_threads.release()
            # A job may have been queued between the empty `popleft` and the release.
            self._start_worker()


class LookupRunner:
    """Runs one limiter's `limit_for` without blocking the caller or interpreter exit."""

    def __init__(self, lookup: LimitLookup) -> None:
        check_callable("limit_for", lookup)
        self._lookup = lookup
        self._is_async = is_async(lookup)
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = _ThreadPool()

    def __call__(
        self,
        key: str,
        responder: LookupResponder,
        is_caller_blocking: bool,
        caller_context: contextvars.Context | None,
    ) -> None:
        context = contextvars.copy_context() if caller_context is None else caller_context.copy()
        run_awaitable = self._select_awaitable_runner(is_caller_blocking)
        run_lookup = functools.partial(self._run_lookup, key, responder, run_awaitable)
        if self._is_async and run_awaitable not in (_run_on_new_loop, _run_on_new_trio_loop):
            context.run(run_lookup)
            return
        if self._threads.owner_pid != os.getpid():
            self._threads = _ThreadPool()
        if not self._threads.submit_job(lambda: context.run(run_lookup)):
            responder.send_error(f"the backlog of limit_for lookups is full ({MAX_BACKLOG})")

    def _run_lookup(
        self, key: str, responder: LookupResponder, run_awaitable: _AwaitableRunner
    ) -> None:
        try:
            result = self._lookup(key) if self._is_async else self._call_sync_lookup(key)
            if inspect.isawaitable(result):
                run_awaitable(result, responder)
            else:
                responder.send_limit(result)
        except Exception as error:
            responder.send_error(repr(error))

    def _call_sync_lookup(self, key: str) -> str | Awaitable[str | None] | None:
        try:
            return self._lookup(key)
        finally:
            # Django opens a connection per thread, and closes it only at the end of a request.
            database = sys.modules.get("django.db")
            if database is not None and sys.modules["django.conf"].settings.configured:
                database.connections.close_all()

    def _select_awaitable_runner(self, is_caller_blocking: bool) -> _AwaitableRunner:
        """A blocking call on a loop's thread stalls that loop, so the lookup needs a new one."""
        if trio := sys.modules.get("trio"):
            with contextlib.suppress(RuntimeError):
                start_task = functools.partial(_start_trio_task, trio.lowlevel.current_trio_token())
                return _run_on_new_trio_loop if is_caller_blocking else start_task
        if not is_caller_blocking and (loop := asyncio._get_running_loop()):
            return lambda *arguments: loop.call_soon_threadsafe(
                self._start_asyncio_task, *arguments
            )
        return _run_on_new_loop

    def _start_asyncio_task(
        self, awaitable: Awaitable[str | None], responder: LookupResponder
    ) -> None:
        task = asyncio.create_task(_forward_result(awaitable, responder))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _run_on_new_loop(awaitable: Awaitable[str | None], responder: LookupResponder) -> None:
    asyncio.run(_forward_result(awaitable, responder))


def _run_on_new_trio_loop(awaitable: Awaitable[str | None], responder: LookupResponder) -> None:
    sys.modules["trio"].run(_forward_result, awaitable, responder)


def _start_trio_task(
    token: Any, awaitable: Awaitable[str | None], responder: LookupResponder
) -> None:
    from trio.lowlevel import spawn_system_task

    spawn = functools.partial(spawn_system_task, context=contextvars.copy_context())
    token.run_sync_soon(spawn, _forward_result, awaitable, responder)


async def _forward_result(awaitable: Awaitable[str | None], responder: LookupResponder) -> None:
    try:
        responder.send_limit(await awaitable)
    except asyncio.CancelledError:
        responder.send_error("the limit_for task was cancelled")
        raise
    except Exception as error:
        responder.send_error(repr(error))
