"""One `concurrent` rule shared by Rust, Python and Node processes, as a local server counts it."""

import os
import signal
import socketserver
import subprocess
import sys
import threading

import pytest

from installed import find_rust_example
from paceline import Limiter, Store
from servers import ROOT, run_redis_server, wait_until

LIMIT = "8 concurrent"
PERMIT_TTL_MS = 1000
# A job is in progress from its connection until the server has acknowledged its end.
PYTHON_JOBS = """
import socket, sys, time
from concurrent.futures import ThreadPoolExecutor
from paceline import Limiter, Store
url, limit, ttl_ms, port, *durations_ms = sys.argv[1:]
limiter = Limiter(limit, name="jobs", store=Store(url, timeout=30), permit_ttl=int(ttl_ms) / 1000)

def run_job(duration_ms):
    with limiter.acquire_permit() as permit:
        with socket.create_connection(("127.0.0.1", int(port))) as connection:
            time.sleep(int(duration_ms) / 1000)
            connection.sendall(b".")
            connection.recv(1)
        return permit.lost

with ThreadPoolExecutor(len(durations_ms)) as pool:
    print(sum(pool.map(run_job, durations_ms)))
"""
NODE_JOBS = """
import { once } from "node:events";
import { connect } from "node:net";
import { setTimeout } from "node:timers/promises";
import { Limiter, Store } from "paceline";
const [url, limit, ttlMs, port, ...durationsMs] = process.argv.slice(1);
const store = new Store(url, { timeoutMs: 30000 });
const limiter = new Limiter(limit, { name: "jobs", store, permitTtlMs: Number(ttlMs) });

async function runJob(durationMs) {
  const permit = await limiter.acquirePermit("");
  const connection = connect(Number(port), "127.0.0.1");
  await once(connection, "connect");
  // A long job blocks the event loop.
  if (durationMs > ttlMs) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, durationMs);
  else await setTimeout(durationMs);
  await once(connection.end("."), "data");
  const { lost } = permit;
  await permit.release();
  return lost;
}

const results = await Promise.all(durationsMs.map(Number).map(runJob));
console.log(String(results.filter(Boolean).length));
"""


class JobHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with self.server.lock:
            self.server.in_progress += 1
            self.server.peak = max(self.server.peak, self.server.in_progress)
        has_finished = self.request.recv(1)
        with self.server.lock:
            self.server.in_progress -= 1
        self.request.sendall(has_finished)


class CountingServer(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 64
    lock, in_progress, peak = threading.Lock(), 0, 0


@pytest.fixture
def server():
    with CountingServer(("127.0.0.1", 0), JobHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["shm", "file", "redis"])
def url(request, tmp_path):
    with run_redis_server() as redis:
        urls = {"shm": f"shm://jobs?directory={tmp_path}", "file": tmp_path.as_uri()}
        yield urls.get(request.param, redis.url)


def start_jobs(language, url, server, durations_ms):
    command = {
        "python": [sys.executable, "-c", PYTHON_JOBS],
        "node": ["node", "--input-type=module", "-e", NODE_JOBS],
        "rust": [find_rust_example("concurrent_jobs")],
    }[language]
    arguments = map(str, [url, LIMIT, PERMIT_TTL_MS, server.server_address[1], *durations_ms])
    return subprocess.Popen([*command, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True)


def read_lost_count(process):
    stdout, _ = process.communicate(timeout=90)
    assert process.returncode == 0
    return int(stdout)


def test_three_languages_never_exceed_the_count_with_jobs_longer_than_ttl(url, server):
    durations_ms = [3 * PERMIT_TTL_MS] + [150] * 15
    processes = [start_jobs(name, url, server, durations_ms) for name in ("python", "node", "rust")]
    assert [read_lost_count(process) for process in processes] == [0, 0, 0]
    assert server.peak == 8


@pytest.mark.parametrize("language", ["python", "rust"])
def test_slots_of_killed_process_expire_within_ttl(url, server, language):
    limiter = Limiter(LIMIT, name="jobs", store=Store(url, timeout=30))
    with start_jobs(language, url, server, [60_000] * 8) as process:
        wait_until(lambda: server.in_progress == 8)
        process.kill()
    # A wait is a lower bound on the elapsed time, so this does not depend on the machine's load.
    threading.Event().wait(PERMIT_TTL_MS / 1000 + 0.05)
    assert limiter.get_usage("").rules[0].used == 0


@pytest.mark.parametrize("language", ["python", "node", "rust"])
def test_holder_stopped_past_its_ttl_learns_that_permit_is_lost(tmp_path, server, language):
    url = f"shm://jobs?directory={tmp_path}"
    process = start_jobs(language, url, server, [PERMIT_TTL_MS])
    wait_until(lambda: server.in_progress == 1)
    os.kill(process.pid, signal.SIGSTOP)
    threading.Event().wait(PERMIT_TTL_MS / 1000 + 0.05)
    os.kill(process.pid, signal.SIGCONT)
    assert read_lost_count(process) == 1
