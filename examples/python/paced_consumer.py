"""Drains a queue into a database at no more than 100 inserts a second, with no sleep of its own."""

import queue
import sqlite3
import time

from paceline import rate_limit

database = sqlite3.connect(":memory:")
database.execute("CREATE TABLE readings (value)")


@rate_limit("100/s burst 5", on_limit="wait")
def insert(value: int) -> None:
    database.execute("INSERT INTO readings VALUES (?)", (value,))


backlog: queue.Queue[int] = queue.Queue()
for reading in range(105):
    backlog.put(reading)

started = time.monotonic()
while not backlog.empty():
    insert(backlog.get())
(rows,) = database.execute("SELECT count(*) FROM readings").fetchone()
print(f"inserted {rows} rows in {time.monotonic() - started:.2f} s")
