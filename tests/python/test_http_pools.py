"""With no `store`, a server's workers share every adapter's limiters."""

import contextlib
import http.client
from pathlib import Path

import pytest

from servers import (
    build_gunicorn_command,
    build_uvicorn_command,
    find_free_port,
    run_server,
    wait_until,
)

PATHS = {
    "fastapi": ["/one/", "/first", "/limiter", "/second", "/two/"],
    "flask": ["/first", "/default", "/blueprint", "/text", "/limiter", "/second"],
    "django": ["/first", "/middleware", "/drf", "/second"],
}


def send_request(connection, path):
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read()


@pytest.mark.parametrize(
    ("framework", "options"),
    [("fastapi", []), ("flask", []), ("flask", ["--preload"]), ("django", [])],
)
def test_workers_share_each_limit_whatever_their_request_order(framework, options):
    app, port = f"http_pool_apps:create_{framework}_app", find_free_port()
    if framework == "fastapi":
        options = ["--factory", "--workers", 2, "--timeout-keep-alive", 60]
        command = build_uvicorn_command(app, port, *options)
    else:
        options = [*options, "--workers", 2, "--threads", 2, "--keep-alive", 60]
        command = build_gunicorn_command(f"{app}()", port, *options)
    with run_server(command, port, cwd=Path(__file__).parent), contextlib.ExitStack() as stack:
        # A keep-alive connection stays with one worker.
        connections = {}

        def connect_to_both_workers():
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            stack.callback(connection.close)
            if connections.setdefault(send_request(connection, "/pid"), connection) != connection:
                connection.close()
            return len(connections) == 2

        wait_until(connect_to_both_workers)
        statuses = {path: [] for path in PATHS[framework]}
        for connection, step in zip(connections.values(), (1, -1), strict=True):
            for index, path in list(enumerate(statuses))[::step]:
                # Unequal counts reveal a worker that swaps two limiters.
                count = 1 + index % 3 if step == 1 else 4
                statuses[path] += [send_request(connection, path)[0] for _ in range(count)]
    for path, actual in statuses.items():
        assert actual == [200] * 4 + [429] * (len(actual) - 4), path
