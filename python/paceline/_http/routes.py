"""Default names of per-route limiters. They are stored keys, so a client must not vary them."""

from collections.abc import Iterable


def select_template(aliases: Iterable[str]) -> str:
    """Return the shortest of a view's path templates, regardless of registration order."""
    return min(aliases, key=lambda template: (len(template), template))
