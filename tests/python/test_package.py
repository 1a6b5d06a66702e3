"""The wheel, in an empty directory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from installed import install_wheel
from paceline import Limiter, Store

USAGE_SCRIPT = """
import sys
import paceline, paceline.asgi, paceline.testing, paceline.wsgi

@paceline.rate_limit("3/hour", on_limit="drop", store=sys.argv[1], name=sys.argv[2])
def work():
    return "ran"

print(paceline.__file__.startswith(sys.prefix), *(work() for _ in range(4)))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return install_wheel(tmp_path_factory.mktemp("wheel"))


def test_installed_wheel_limits_function(python, url, name, tmp_path):
    stdout = subprocess.check_output(
        [python, "-c", USAGE_SCRIPT, url, name], cwd=tmp_path, text=True
    )
    assert stdout == "True ran ran ran None\n"


def test_installed_command_unblocks_key_and_keeps_usage(python, shared_url, name):
    limiter = Limiter("5/hour", name=name, store=Store(shared_url, timeout=30))
    limiter.acquire("ключ", 3)
    limiter.block("ключ", 600)
    options = [name, "ключ", "--store", shared_url]
    subprocess.run([python.with_name("paceline"), "unblock", *options], check=True)
    assert limiter.try_acquire("ключ").used == 4
    result = subprocess.run([python, "-m", "paceline", "check", "5/x"], capture_output=True)
    assert (result.returncode > 0, b"5/x" in result.stderr) == (True, True)


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_user_code_passes_type_checking(python, tmp_path, checker):
    shutil.copy(Path(__file__).with_name("typed_usage.py"), tmp_path)
    (tmp_path / "pyrightconfig.json").write_text('{"reportUnnecessaryTypeIgnoreComment": "error"}')
    options = {"mypy": ["--strict", "--python-executable"], "pyright": ["--pythonpath"]}[checker]
    command = [sys.executable, "-m", checker, *options, python, "typed_usage.py"]
    # Without this, the pyright package asks PyPI for its latest version.
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
