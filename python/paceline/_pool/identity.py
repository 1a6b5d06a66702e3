"""Derives the identity by which each worker recognizes the same unnamed limiter.

An identity consists of a description, the calling functions and an ordinal. It has no line
numbers and no directories, so usage survives an edit or a reload from another release directory.
"""

import itertools
import os
import sys
from collections.abc import Iterator

from .detection import WORKER_ENTRIES
from .frames import walk_stack
from .membership import has_started_worker

# Every worker runs these once, so a limiter made by an app factory counts as made during import.
_APP_LOADERS = {
    ("granian._internal", "load_target"),
    ("gunicorn.util", "import_app"),
    ("hypercorn.utils", "load_application"),
    ("uvicorn.config", "load"),
}
# The main script never finishes, and may go on creating limiters with distinct limit texts.
_MAX_MAIN_SCRIPT_IDENTITIES = 10_000

_ordinals: dict[str, Iterator[int]] = {}


def derive_identity(description: str) -> str | None:
    """Return the identity of an object that is being created, or `None` outside an import."""
    callers = _list_importing_callers()
    return None if callers is None else _append_ordinal(description, callers)


def derive_adapter_identity(description: str) -> str:
    """Return the identity of a web adapter, which frameworks may create at the first request."""
    return _append_ordinal(description, _list_importing_callers() or [])


def _append_ordinal(description: str, callers: list[str]) -> str:
    stem = "\n".join([description, *callers])
    return f"{stem}\n{next(_ordinals.setdefault(stem, itertools.count()))}"


def _list_importing_callers() -> list[str] | None:
    """List the callers up to the module that is being imported, or return `None` if none is."""
    callers: list[str] = []
    for location, frame in walk_stack(sys._getframe()):
        if location in _APP_LOADERS:
            return callers
        if location in WORKER_ENTRIES:
            return None
        module, function = location
        if module.partition(".")[0] == "paceline":
            continue
        path = frame.f_code.co_filename
        # A spawned multiprocessing child imports the main script as `__mp_main__`.
        canonical_module = "__main__" if module == "__mp_main__" else module
        callers.append(f"{canonical_module} {os.path.basename(path)} {function}")
        # Code that is run by `eval` or `exec` is also named `<module>`.
        if function == "<module>" and not path.startswith("<"):
            is_main_script_running = module == "__main__" and (
                has_started_worker() or len(_ordinals) >= _MAX_MAIN_SCRIPT_IDENTITIES
            )
            return None if is_main_script_running else callers
    return None
