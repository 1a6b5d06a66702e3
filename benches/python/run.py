"""Measures Paceline beside its Python peers. Usage: run.py [ROW ...]"""

import subprocess
import sys
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).parent
# A row, and the module and call that measure it or a part of it.
ROWS = [
    ("P1", "in_memory", "measure_decisions()"),
    ("others", "in_memory", "measure_untargeted_peers()"),
    ("P2", "in_memory", "measure_decorators()"),
    ("accounts", "in_memory", "measure_dynamic_limits()"),
    ("package", "in_memory", "measure_package()"),
    *(("D2", "on_redis", f"measure_concurrent_calls({count})") for count in (1, 16, 256)),
    ("D2", "on_redis", "measure_serial_calls()"),
    ("events", "on_redis", "measure_events()"),
    ("F1", "on_file", "measure_processes()"),
    ("rate", "pacing", "measure_achieved_rate()"),
    ("waiters", "pacing", "measure_waiters()"),
    ("W1", "web", "measure_fastapi()"),
    ("W3", "web", "measure_key_functions()"),
    ("W3", "web", "measure_flask()"),
    ("W3", "web", "measure_django()"),
    ("W3", "web", "measure_pool_worker()"),
    ("wrk", "web", "measure_throughput()"),
    ("clients", "outgoing", "measure_client_rates()"),
    ("C2", "outgoing", "measure_slot_utilization()"),
    ("sweep", "sweep", "measure_all_cases()"),
]

# Each call gets a new interpreter, so that no peer's threads or garbage outlive it.
for row, module, call in ROWS:
    if row in sys.argv[1:] or len(sys.argv) == 1:
        helpers = str(BENCH_DIRECTORY.parents[1] / "tests/python")
        code = f"import sys; sys.path.append({helpers!r}); import {module}; {module}.{call}"
        subprocess.run([sys.executable, "-c", code], cwd=BENCH_DIRECTORY, check=True)
