import subprocess
import sys
import textwrap
import uuid

import pytest

from paceline import ManualClock, Store
from servers import run_redis_server


@pytest.fixture(scope="session")
def redis_url():
    with run_redis_server() as server:
        yield server.url


@pytest.fixture(params=["memory", "shm", "redis", "file"])
def url(request):
    return _get_store_url(request)


@pytest.fixture(params=["shm", "redis", "file"])
def shared_url(request):
    return _get_store_url(request)


def _get_store_url(request):
    if request.param == "memory":
        return "memory://"
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    directory = request.getfixturevalue("tmp_path")
    return directory.as_uri() if request.param == "file" else f"shm://test?directory={directory}"


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def clock():
    return ManualClock(1_800_000_000)


@pytest.fixture
def store(url, clock, name):
    """A fresh store of each kind, on the manual clock."""
    return Store(url, prefix=name, clock=clock, timeout=30)


@pytest.fixture
def live_store(url, name):
    """A fresh store of each kind, on real time."""
    return Store(url, prefix=name, timeout=30)


@pytest.fixture
def run_script(tmp_path):
    """Runs code in a new interpreter, which must exit cleanly, and returns its standard output."""

    def run_code(code, *arguments):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code))
        command = [sys.executable, "-W", "ignore::DeprecationWarning", script, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=90)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    return run_code
