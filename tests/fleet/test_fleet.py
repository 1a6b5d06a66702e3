"""One limit shared by Rust, Python and Node processes."""

import json
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import topologies
from installed import find_rust_example, install_wheel
from servers import ROOT, fetch, find_free_port, run_redis_server, run_server, wait_until

FLOOD_RUST = find_rust_example("flood")
# Each waits for a line on standard input, so that all start together.
FLOOD_PYTHON = """
import sys
from paceline import Limiter, Store
url, name, limit, key, calls = sys.argv[1:]
limiter = Limiter(limit, name=name, store=Store(url, timeout=30))
print("ready", flush=True)
input()
print(sum(limiter.try_acquire(key).allowed for _ in range(int(calls))))
"""
FLOOD_NODE = """
import { once } from "node:events";
import { Limiter, Store } from "paceline";
const [url, name, limit, key, calls] = process.argv.slice(1);
const limiter = new Limiter(limit, { name, store: new Store(url, { timeoutMs: 30000 }) });
console.log("ready");
await once(process.stdin, "data");
let admitted = 0;
for (let call = 0; call < Number(calls); call++) admitted += await limiter.tryAcquire(key);
console.log(String(admitted));
"""
EXPRESS_APP = """
import express from "express";
import { rateLimit } from "paceline/express";
const [store, limit, port] = process.argv.slice(1);
express()
  .use(rateLimit({ limit, name: "site", store, key: () => "everyone" }))
  .get("/", (_request, response) => response.send("ok"))
  .listen(Number(port), "127.0.0.1");
"""
PYTHON_WORKER = """
import sys
from paceline import rate_limit
store, limit, calls = sys.argv[1:]

@rate_limit(limit, name="site", store=store, key=lambda: "everyone", on_limit="drop")
def work():
    return True

print("ready", flush=True)
input()
print(sum(bool(work()) for _ in range(int(calls))))
"""
NODE = ["node", "--input-type=module", "-e"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """An empty directory outside the checkout, with the wheel and the npm package installed."""
    directory = tmp_path_factory.mktemp("project")
    install_wheel(directory)
    (tarball,) = ROOT.glob("dist/dev/paceline-*.tgz")
    express = json.loads((ROOT / "node_modules/express/package.json").read_text())["version"]
    (directory / "package.json").write_text("{}")
    npm = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run([*npm, tarball, f"express@{express}"], cwd=directory, check=True)
    return directory


@pytest.fixture
def redis_url():
    with run_redis_server() as server:
        yield server.url


def start_process(command, directory):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=directory, text=True, **pipes)


def start_and_await_ready(command, directory):
    process = start_process(command, directory)
    assert process.stdout.readline() == "ready\n"
    return process


def send_start_signal(process):
    process.stdin.write("go\n")
    process.stdin.flush()


def read_admitted_count(process):
    stdout, _ = process.communicate(timeout=90)
    assert process.returncode == 0
    return int(stdout)


def count_fleet_admissions(project, url, limit):
    """Returns how many of 3,000 calls were admitted, 1,000 from each language.

    A limit of 2,500 exceeds any two languages' calls, so all three must have been admitted.
    """
    arguments = [url, "api", limit, "ключ", "500"]
    commands = [[project / "env/bin/python", "-c", FLOOD_PYTHON], [*NODE, FLOOD_NODE]] * 2
    waiting = [start_and_await_ready([*command, *arguments], project) for command in commands]
    rust = [start_process([FLOOD_RUST, *arguments], project) for _ in range(2)]
    for process in waiting:
        send_start_signal(process)
    return sum(map(read_admitted_count, waiting + rust))


@pytest.mark.parametrize("store", ["redis", "shm", "file"])
@pytest.mark.parametrize("limit", ["2500/hour", "1/day burst 2500", "2500/hour fixed; 9000/day"])
def test_three_languages_on_one_key_admit_exactly_limit(project, redis_url, tmp_path, store, limit):
    urls = {
        "redis": redis_url,
        "shm": f"shm://fleet?directory={tmp_path}",
        "file": tmp_path.as_uri(),
    }
    assert count_fleet_admissions(project, urls[store], limit) == 2500


@pytest.mark.parametrize("topology", topologies.ALL)
def test_three_languages_admit_exactly_limit_on_each_topology(project, tmp_path, topology):
    with topology(tmp_path) as url:
        assert count_fleet_admissions(project, url, "2500/hour") == 2500


@pytest.mark.parametrize("shared", [True, False], ids=["redis", "memory"])
def test_python_function_and_express_app_share_limit_only_on_shared_store(
    project, redis_url, shared
):
    store, port = redis_url if shared else "memory://", find_free_port()
    worker = [project / "env/bin/python", "-c", PYTHON_WORKER, store, "500/hour", "600"]
    with run_server([*NODE, EXPRESS_APP, store, "500/hour", port], port, cwd=project):
        python = start_and_await_ready(worker, project)
        with ThreadPoolExecutor(16) as pool:
            responses = [pool.submit(fetch, port) for _ in range(800)]
            wait_until(responses[100].done)
            send_start_signal(python)
        statuses = Counter(response.result().status for response in responses)
    assert statuses.keys() == {200, 429}
    if shared:
        assert statuses[200] + read_admitted_count(python) == 500
    else:
        assert (statuses[200], read_admitted_count(python)) == (500, 500)
