"""Each account's limit comes from its plan in a database."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from paceline import Limiter

directory = tempfile.TemporaryDirectory()
DATABASE = Path(directory.name) / "accounts.db"


def execute_query(statement: str, *values: str) -> list[tuple[str]]:
    # Lookups run on other threads, so each opens its own connection.
    with closing(sqlite3.connect(DATABASE, isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def get_plan(account: str) -> str | None:
    rows = execute_query("SELECT rate FROM plans WHERE account = ?", account)
    return rows[0][0] if rows else None


execute_query("CREATE TABLE plans (account PRIMARY KEY, rate)")
execute_query("INSERT INTO plans VALUES ('acme', '5/minute')")
api = Limiter("2/minute", limit_for=get_plan)


def print_admitted_count(account: str) -> None:
    print(account, sum(api.try_acquire(account).allowed for _ in range(10)))


print_admitted_count("visitor")
print_admitted_count("acme")
execute_query("UPDATE plans SET rate = '8/minute' WHERE account = 'acme'")
api.refresh("acme")
print_admitted_count("acme")  # The upgrade keeps the five already used.
directory.cleanup()
