"""Makes the workers of a process pool share the limiters that have no `store`."""

from .identity import derive_adapter_identity, derive_identity
from .membership import (
    get_joined_supervisor_pid,
    join_pool_if_worker,
    register_unnamed,
    share_limiter,
)

__all__ = [
    "derive_adapter_identity",
    "derive_identity",
    "get_joined_supervisor_pid",
    "join_pool_if_worker",
    "register_unnamed",
    "share_limiter",
]
