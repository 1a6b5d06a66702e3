"""Real servers on loopback, for the tests and the benchmarks."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.01)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_server(command, port, **options):
    """Runs a server, with any workers, in a process group of its own until the block ends."""
    options.setdefault("stdout", subprocess.DEVNULL)
    process = subprocess.Popen([str(part) for part in command], start_new_session=True, **options)
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port))
        assert process.poll() is None, f"{command} did not start"
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def run_redis_server(port=None, *options):
    """Yields the server's process, which has a `url`."""
    port = port or find_free_port()
    binary = os.environ.get("REDIS_SERVER", "redis-server")
    command = [binary, *options, "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with run_server(command, port) as process:
        process.url = f"redis://127.0.0.1:{port}"
        yield process


def build_uvicorn_command(app, port, *options):
    """uvicorn's own reading of X-Forwarded-For is off, so that Paceline's is the one under test."""
    return [sys.executable, "-m", "uvicorn", app, "--port", port, "--no-proxy-headers", *options]


def build_gunicorn_command(app, port, *options):
    bind = f"127.0.0.1:{port}"
    return [sys.executable, "-m", "gunicorn", app, "--bind", bind, "--no-control-socket", *options]


def fetch(port, path="/", headers=None, method="GET", body=None, first_line=False):
    """Returns the response, with its `body` read."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers or {})
        with connection.getresponse() as response:
            response.body = (response.readline() if first_line else response.read()).decode()
    return response


def fetch_statuses(port, *paths, **options):
    return [fetch(port, path, **options).status for path in paths]


@contextlib.contextmanager
def run_asgi_app(app, **options):
    """Serves `app` with uvicorn in a thread of this process, and yields the port."""
    import uvicorn

    port = find_free_port()
    config = uvicorn.Config(app, port=port, proxy_headers=False, log_config=None, **options)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield port
    finally:
        server.should_exit = True
        thread.join()
