"""Oversized input is rejected in a process whose memory limit does not allow copying it."""

import pytest

SCRIPT = """
import itertools, resource, sys
from paceline import ConfigError, EventLog, Limiter, Policy, Store, try_acquire_all

ascii, wide = "k" * 200_000_000, "键" * 100_000_000
with open(sys.argv[1], "wb") as sparse:
    sparse.truncate(50 << 30)
api, log = Limiter("1/s"), EventLog("1/s")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
for huge in (ascii, wide):
    try:
        eval(sys.argv[2])
    except ConfigError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("call", "error_contains"),
    [
        ("api.try_acquire(huge)", "shorter than 65536"),
        ("api.acquire(huge)", "shorter than 65536"),
        ("api.block(huge, 1)", "shorter than 65536"),
        ("api.reset(huge)", "shorter than 65536"),
        ("try_acquire_all([(api, huge)])", "shorter than 65536"),
        ("try_acquire_all(itertools.repeat((api, 'key')))", "256 items"),
        ("log.add(huge, 'id')", "shorter than 65536"),
        ("log.add('key', huge)", "shorter than 65536"),
        ("log.add('key', 'id', kind=huge)", "shorter than 65536"),
        ("Limiter(huge)", "shorter than 65536"),
        ("api.try_acquire(limit=huge)", "shorter than 65536"),
        ("Limiter('1/s', name=huge)", "shorter than 65536"),
        ("Store(huge)", "shorter than 65536"),
        ("Store(prefix=huge)", "shorter than 65536"),
        ("Policy.load(sys.argv[1])", "16 MiB"),
        ("Policy.load('/dev/zero')", "/dev/zero"),
    ],
)
def test_oversized_input_is_rejected_under_memory_limit(run_script, tmp_path, call, error_contains):
    errors = run_script(SCRIPT, tmp_path / "limits.toml", call).splitlines()
    assert [(error_contains in error, len(error) < 500) for error in errors] == [
        (True, True)
    ] * 2, errors
