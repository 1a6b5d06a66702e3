"""Version 0.1.0 and this one on the same store, as in a rolling deploy."""

import json
import os
import subprocess
import sys
import venv

import pytest

from servers import ROOT, run_redis_server

RELEASED_COMMIT = "933fd58"
# Evaluates one expression a line, so that one test drives both versions.
INTERPRETER = """
import json, sys
from paceline import EventLog, Limiter, Store
store = Store(sys.argv[1], timeout=30)
kept = []
def open_limiter(limit, **options):
    return Limiter(limit, name="api", store=store, **options)
posts = EventLog("5/hour", kinds={"video": "2/hour"}, name="posts", store=store)
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def released_python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    source = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=source, cwd=directory, check=True)
    environment = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target/released")}
    unoptimised = ["--config", 'profile.dev.package."*".opt-level=0', "--strip"]
    maturin = [sys.executable, "-m", "maturin", "build", "--quiet", "--out", "dist", *unoptimised]
    subprocess.run(maturin, cwd=directory, env=environment, check=True)
    venv.create(directory / "env", symlinks=True)
    python = directory / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    (wheel,) = directory.glob("dist/paceline-0.1.0-*.whl")
    subprocess.run([*pip, "install", "--quiet", "--no-index", wheel], check=True)
    return python


@pytest.fixture(params=["file", "redis"])
def versions(request, released_python, tmp_path):
    """Two functions that evaluate an expression: in the released version and in this one."""

    def create_evaluator(process):
        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return evaluate

    with run_redis_server() as server:
        url = server.url if request.param == "redis" else tmp_path.as_uri()
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            subprocess.Popen([released_python, "-I", "-c", INTERPRETER, url], **options) as old,
            subprocess.Popen([sys.executable, "-c", INTERPRETER, url], **options) as new,
        ):
            yield create_evaluator(old), create_evaluator(new)


@pytest.mark.parametrize(
    "limit",
    [
        "9/day",
        "9/day fixed",
        "1/day burst 9",
        "9/year calendar Asia/Shanghai",
        "9/day; 500/week; 20/day fixed; 1/day burst 30",
    ],
)
def test_alternating_versions_admit_exactly_the_limit(versions, limit):
    call = f"open_limiter({limit!r}).try_acquire('ключ').allowed"
    assert [evaluate(call) for evaluate in versions * 6] == [True] * 9 + [False] * 3


def test_blocks_debt_and_resets_apply_across_versions(versions):
    for first, second in (versions, reversed(versions)):
        first("open_limiter('5/day').try_acquire('k').settle(8)")
        assert second("open_limiter('5/day').peek('k').used") == 8
        first("open_limiter('5/day').reset('k')")
        assert second("open_limiter('5/day').peek('k').used") == 0
        first("open_limiter('5/day').block('k', 600)")
        assert 500 < second("open_limiter('5/day').try_acquire('k').retry_after") <= 600
        second("open_limiter('5/day').reset('k')")


def test_events_of_both_versions_share_one_log(versions):
    old, new = versions
    add = "bool(posts.add('alice', {!r}, kind='video'))".format
    assert [old(add("a")), new(add("b")), old(add("c")), new(add("d"))] == [
        True,
        True,
        False,
        False,
    ]
    assert new("posts.remove('alice', 'a')") and old(add("e"))
    assert old("posts.remove('alice', 'b')") and new(add("f"))
    for evaluate in versions:
        assert evaluate("[event.id for event in posts.recent('alice')]") == ["f", "e"]


def test_permits_and_billing_anchors_leave_released_version_working(versions):
    old, new = versions
    upgraded = "open_limiter('5/day; 90/year calendar from 2020-02-29; 2 concurrent')"
    list_used = f"[rule.used for rule in {upgraded}.get_usage('k').rules]"
    assert old("open_limiter('5/day').try_acquire('k').used") == 1
    new(f"kept.append({upgraded}.acquire_permit('k'))")
    assert old("open_limiter('5/day').try_acquire('k').used") == 3
    assert new(list_used) == [3, 1, 1]
    old("open_limiter('5/day').reset('k')")
    assert new(list_used) == [0, 0, 1]
    new("kept.pop().release()")
    assert new(list_used) == [0, 0, 0]
