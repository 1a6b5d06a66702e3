"""Limiters read from a file."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from . import _native, _pool
from ._limiter import BehaviorOptions, Limiter
from ._native import Store

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Policy:
    """Named limiters in a TOML file. Edits apply live; a bad edit is logged and ignored."""

    __module__ = "paceline"

    def __init__(self, path: str | os.PathLike[str], *, store: Store | str | None = None) -> None:
        if store is None:
            _pool.join_pool_if_worker()
        self._policy = _native.Policy(path, store)
        self._path, self._store = os.path.abspath(path), store
        self._limiters: dict[str, Limiter] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, store: Store | str | None = None) -> Policy:
        """Load the file and watch it for edits. `store` overrides the file's own."""
        return cls(path, store=store)

    def limiter(self, name: str, **options: Unpack[BehaviorOptions]) -> Limiter:
        """The limiter under `[limiters.<name>]`. `options` override those in the file."""
        if options:
            return self._create_limiter(name, options)
        if not isinstance(name, str) or name not in self._limiters:
            self._limiters.setdefault(name, self._create_limiter(name, {}))
        return self._limiters[name]

    def _create_limiter(self, name: str, options: BehaviorOptions) -> Limiter:
        build_handle = functools.partial(self._policy.create_limiter, name)
        limiter = Limiter._build(build_handle, options)
        limiter._constructor = functools.partial(
            _load_limiter, self._path, self._store, name, options
        )
        limiter._has_default_store = self._store is None and not limiter._is_on_shared_store()
        return limiter


def _load_limiter(
    path: str, store: Store | str | None, name: str, options: BehaviorOptions, _identity: str | None
) -> Limiter:
    return Policy(path, store=store).limiter(name, **options)
