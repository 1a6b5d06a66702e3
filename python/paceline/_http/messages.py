"""The response type of plain ASGI and WSGI, which define no response class."""

from typing import NamedTuple

PLAIN_TEXT = "text/plain; charset=utf-8"


class Response(NamedTuple):
    """The response head that `is_success` receives. Header names are lower case."""

    status_code: int
    headers: dict[str, str]
