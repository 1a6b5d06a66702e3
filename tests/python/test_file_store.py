"""The file store beside Python's own copy of SQLite."""

import sqlite3
import subprocess
import sys
from contextlib import closing

from paceline import Limiter

WORKER = """
import sys
from paceline import Limiter
limiter = Limiter("10/hour", name="api", store=sys.argv[1])
print(sum(limiter.try_acquire("k").allowed for _ in range(5)))
"""


def test_backup_from_inside_the_process_does_not_split_the_store(tmp_path):
    url = (tmp_path / "limits").as_uri()
    limiter = Limiter("10/hour", name="api", store=url)
    assert limiter.try_acquire("k")
    (tmp_path / "backup").mkdir()
    with (
        closing(sqlite3.connect(tmp_path / "limits/paceline.sqlite")) as source,
        closing(sqlite3.connect(tmp_path / "backup/paceline.sqlite")) as backup,
    ):
        source.backup(backup)

    admitted = 1 + int(subprocess.check_output([sys.executable, "-c", WORKER, url]))
    admitted += sum(limiter.try_acquire("k").allowed for _ in range(10))
    assert admitted == 10
    restored = Limiter("10/hour", name="api", store=(tmp_path / "backup").as_uri())
    assert restored.peek("k").used == 1
