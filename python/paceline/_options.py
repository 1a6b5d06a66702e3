"""The options of `Limiter`, as decorators and middleware forward them."""

from ._errors import ConfigError
from ._limiter import Limiter, LimiterOptions
from ._native import Store

__all__ = ["LimiterOptions", "check_options", "create_limiter", "is_shared"]


def check_options(limit: object, options: LimiterOptions) -> None:
    """Validate `limit` and `options` eagerly, and reject options that would be ignored."""
    for option in options:
        if option not in LimiterOptions.__annotations__:
            raise TypeError(f"unknown option {option!r}")
    if isinstance(limit, str):
        # The name keeps this temporary limiter from taking a pool identity.
        name = options.get("name")
        Limiter._create(limit, {**options, "name": "unused" if name is None else name}, None)
    elif options:
        raise ConfigError(f"limit is a Limiter, so set {', '.join(options)} on the Limiter itself")


def is_shared(options: LimiterOptions) -> bool:
    """Whether `store` is shared between processes, which makes `name` required."""
    store = options.get("store")
    if isinstance(store, str):
        store = Store(store)
    return isinstance(store, Store) and store.shared


def create_limiter(
    limit: str, options: LimiterOptions, default_name: str | None, identity: str | None = None
) -> Limiter:
    """Create a limiter. Without `name`, a shared store uses `default_name`; a pool, `identity`."""
    if options.get("name") is None and is_shared(options):
        options = {**options, "name": default_name}
    limiter = Limiter._create(limit, options, identity)
    limiter._default_name = default_name
    return limiter
