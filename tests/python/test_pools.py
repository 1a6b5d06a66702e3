"""With no `store`, the workers of a real server or process pool share each limit."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from celery import Celery

from servers import fetch, find_free_port, is_listening, run_server, wait_until

COUNT = 5
START_METHODS = ["fork", "spawn", "forkserver"]
GUNICORN = "gunicorn --bind 127.0.0.1:{port} --no-control-socket"
UVICORN = "uvicorn --port {port} --lifespan off"
HYPERCORN = "hypercorn --bind 127.0.0.1:{port}"
GRANIAN = "granian --port {port} --interface asginl"
UWSGI = "uwsgi --http-socket 127.0.0.1:{port} --virtualenv {prefix} --need-app --processes 2"
SERVERS = {
    "gunicorn": f"{GUNICORN} -w 2 pool_app:wsgi_app",
    "gunicorn factory": f"{GUNICORN} -w 2 pool_app:create_wsgi_app_with_limiter()",
    "gunicorn preload": f"{GUNICORN} -w 2 --preload pool_app:create_wsgi_app_with_limiter()",
    "gunicorn recycling": f"{GUNICORN} -w 1 --max-requests 8 pool_app:wsgi_app",
    "gunicorn gevent": f"{GUNICORN} -w 2 -k gevent pool_app:wsgi_app",
    "uvicorn": f"{UVICORN} --workers 2 --factory pool_app:create_asgi_app_with_limiter",
    "hypercorn": f"{HYPERCORN} --workers 2 pool_app:create_asgi_app_with_limiter()",
    "granian": f"{GRANIAN} --workers 2 --factory pool_app:create_asgi_app_with_limiter",
    "uwsgi": f"{UWSGI} --master --module pool_app:create_wsgi_app_with_limiter()",
    "uwsgi lazy": f"{UWSGI} --master --lazy-apps --module pool_app:wsgi_app",
    "uwsgi no master": f"{UWSGI} --module pool_app:wsgi_app",
    "uwsgi lazy, no master": f"{UWSGI} --lazy-apps --module pool_app:wsgi_app",
}


@pytest.fixture(autouse=True)
def app_directory(tmp_path):
    shutil.copy(Path(__file__).with_name("pool_app.py"), tmp_path)
    return tmp_path


@pytest.fixture
def start_server(app_directory):
    """Starts a command from this environment's `bin`. The process has a `port`."""

    def start_process(template, **environment):
        port = find_free_port()
        program, *arguments = template.format(port=port, prefix=sys.prefix).split()
        command = [Path(sys.executable).with_name(program), *arguments]
        options = {"cwd": app_directory, "env": os.environ | environment}
        process = servers.enter_context(run_server(command, port, **options))
        process.port = port
        return process

    with contextlib.ExitStack() as servers:
        yield start_process


def fetch_result(port):
    return json.loads(fetch(port).body)


def collect_from_two_workers(get_result):
    """Calls `get_result` until each of two workers alone could have reached the limit."""
    results = []

    def collect_more():
        results.extend(threads.map(lambda _: get_result(), range(4)))
        return sum(count > COUNT for count in Counter(it["pid"] for it in results).values()) >= 2

    with ThreadPoolExecutor(4) as threads:
        wait_until(collect_more, 60)
    return results


def count_admitted(results):
    return {name: sum(it["shared"][name] for it in results) for name in results[0]["shared"]}


def assert_limits_are_shared(results):
    admitted = count_admitted(results)
    assert admitted == dict.fromkeys(admitted, COUNT)
    call_counts = Counter(result["pid"] for result in results)
    expected_per_process = sum(min(count, COUNT) for count in call_counts.values())
    assert sum(result["per_process"] for result in results) == expected_per_process > COUNT


def assert_limits_are_per_process(results):
    admitted = count_admitted(results)
    assert admitted == dict.fromkeys(admitted, sum(result["per_process"] for result in results))


def list_mapped_storage(pid):
    paths = re.findall(r" rw-s .* (/\S*paceline\S*)", Path(f"/proc/{pid}/maps").read_text())
    return {Path(path) for path in paths}


def fetch_from_new_worker(port, old_pid):
    def try_fetch():
        with contextlib.suppress(OSError, ValueError):
            result = fetch_result(port)
            return result if result["pid"] != old_pid else None

    return wait_until(try_fetch, 60)


@pytest.mark.parametrize("server", SERVERS)
def test_server_workers_admit_exactly_limit(start_server, server):
    port = start_server(SERVERS[server]).port
    assert_limits_are_shared(collect_from_two_workers(lambda: fetch_result(port)))


def test_celery_prefork_workers_admit_exactly_limit(app_directory, redis_url, name):
    (app_directory / "tasks.py").write_text(
        "import celery, pool_app\n"
        f"app = celery.Celery(broker={redis_url!r}, backend={redis_url!r})\n"
        "app.task(name='charge')(pool_app.charge_limiters)\n"
    )
    command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "-c", "2", "-Q", name]
    command += ["--without-mingle", "--without-gossip", "--max-tasks-per-child", "8"]
    worker = subprocess.Popen(command, cwd=app_directory, start_new_session=True)
    try:
        with Celery(broker=redis_url, backend=redis_url) as client:
            tasks = [client.send_task("charge", queue=name) for _ in range(24)]
            assert_limits_are_shared([task.get(60) for task in tasks])
            del tasks
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def test_servers_started_by_one_pool_do_not_share(app_directory):
    """The servers' parent is in a pool, whose state and environment they inherit."""
    ports = [find_free_port() for _ in range(3)]
    forked_command, child_command = (
        SERVERS["gunicorn"].format(port=it).split() for it in ports[1:]
    )
    (app_directory / "launch.py").write_text(
        textwrap.dedent(f"""
            import gunicorn.app.wsgiapp, multiprocessing, subprocess, sys, uvicorn, pool_app
            if __name__ == "__main__":
                context = multiprocessing.get_context("fork")
                options = dict(app="pool_app:asgi_app", port={ports[0]}, workers=2, lifespan="off")
                context.Process(target=uvicorn.run, kwargs=options).start()
                sys.argv = {forked_command}
                context.Process(target=gunicorn.app.wsgiapp.run).start()
                pool_app.charge_limiters()
                subprocess.run([sys.executable, "-m", *{child_command}])
        """)
    )
    with run_server([sys.executable, "launch.py"], ports[0], cwd=app_directory):
        wait_until(lambda: all(map(is_listening, ports)))
        for port in ports:
            assert_limits_are_shared(collect_from_two_workers(lambda p=port: fetch_result(p)))


def test_command_finds_and_resets_key_in_live_pool(start_server):
    def run_command(*arguments):
        return json.loads(subprocess.check_output([sys.executable, "-m", "paceline", *arguments]))

    server = start_server(SERVERS["gunicorn"])
    results = [fetch_result(server.port) for _ in range(COUNT + 1)]
    assert not results[-1]["shared"]["named"]
    stores = run_command("stores", "--json")
    (url,) = [it["url"] for it in stores if it.get("supervisor_pid") == server.pid]
    run_command("reset", "named", "", "--store", url, "--json")
    shared = fetch_result(server.port)["shared"]
    assert [name for name, is_allowed in shared.items() if is_allowed] == ["named"]


def test_share_workers_0_keeps_process_memory(start_server):
    port = start_server(SERVERS["gunicorn preload"], PACELINE_SHARE_WORKERS="0").port
    results = collect_from_two_workers(lambda: fetch_result(port))
    assert_limits_are_per_process(results)
    assert not list_mapped_storage(results[0]["pid"])


def test_invalid_share_workers_value_raises(run_script, monkeypatch):
    monkeypatch.setenv("PACELINE_SHARE_WORKERS", "off")
    code = """
        import paceline
        try:
            paceline.Limiter("1/s")
        except paceline.ConfigError as error:
            print(error)
    """
    assert run_script(code) == "PACELINE_SHARE_WORKERS must be 0 or 1, got 'off'"


def test_reloaded_worker_keeps_usage_after_source_edit(start_server, app_directory):
    server = start_server(f"{GUNICORN} pool_app:wsgi_app")
    results = [fetch_result(server.port) for _ in range(COUNT)]
    source = app_directory / "pool_app.py"
    source.write_text(
        source.read_text().replace("\nnamed = ", '\n\nadded = Limiter("9/hour")\nnamed = ')
    )
    server.send_signal(signal.SIGHUP)
    assert not any(fetch_from_new_worker(server.port, results[0]["pid"])["shared"].values())


@pytest.mark.parametrize("server", [UVICORN, HYPERCORN], ids=["uvicorn", "hypercorn"])
def test_development_reloader_child_is_not_in_pool(start_server, server):
    result = fetch_result(start_server(f"{server} --reload pool_app:asgi_app").port)
    assert all(result["shared"].values())
    assert not list_mapped_storage(result["pid"])


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_storage_is_removed_after_pool_ends(start_server, run_script, stop_signal):
    server = start_server(f"{GUNICORN} --preload pool_app:wsgi_app")
    worker_pid = fetch_result(server.port)["pid"]
    paths = list_mapped_storage(worker_pid)
    assert paths and all(path.exists() for path in paths)
    os.killpg(server.pid, stop_signal)
    server.wait()
    if stop_signal == signal.SIGKILL:
        wait_until(lambda: not is_listening(server.port))
        run_script("import pool_app; pool_app.charge_limiters()")
    wait_until(lambda: not any(path.exists() for path in paths))


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize(
    "imports_early", [True, False], ids=["supervisor imports", "worker imports"]
)
def test_process_pools_admit_exactly_limit(run_script, method, imports_early):
    code = f"""
        import json, multiprocessing, sys
        from concurrent.futures import ProcessPoolExecutor
        {"import pool_app" if imports_early else ""}

        def charge_eight_times(_):
            import pool_app
            return [pool_app.charge_limiters() for _ in range(8)]

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            with context.Pool(2, maxtasksperchild=1) as pool:
                batches = pool.map(charge_eight_times, range(2), 1)
            with ProcessPoolExecutor(1, context) as executor:
                batches.append(executor.submit(charge_eight_times, 0).result())
            print(json.dumps(sum(batches, [])))
    """
    assert_limits_are_shared(json.loads(run_script(code, method)))


def test_forkserver_that_preloads_app_shares_it(run_script):
    code = """
        import multiprocessing, os, pool_app
        if __name__ == "__main__":
            os.chdir(os.path.dirname(__file__))
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["pool_app"])
            with context.Pool(2, maxtasksperchild=1) as pool:
                results = pool.map(pool_app.charge_limiters, range(12), 6)
            print(sum(it["shared"]["unnamed"] for it in results), pool_app.unnamed.peek().used)
    """
    assert run_script(code) == "5 5"


def test_unnamed_limiter_made_before_fork_is_shared(run_script):
    code = """
        import multiprocessing, threading
        from paceline import EventLog, Limiter

        def run_job():
            limiter, events = Limiter("5/hour"), EventLog("5/hour")
            for index in range(2):
                charge = lambda: (limiter.acquire(), events.add("", index))
                child = multiprocessing.get_context("fork").Process(target=charge)
                child.start()
                child.join()
            print(limiter.peek().used, len(events.recent("")))

        for _ in range(2):
            job = threading.Thread(target=run_job)
            job.start()
            job.join()
    """
    assert run_script(code).splitlines() == ["2 2", "2 2"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_limiter_made_in_job_is_private_and_logged_once_per_call_site(run_script, method):
    code = """
        import logging, multiprocessing, sys
        from paceline import Limiter
        logging.basicConfig(stream=sys.stdout, format="%(message)s")

        def run_job(_):
            limiters = [Limiter("1/hour"), Limiter("1/hour", store="memory://")]
            return [it.try_acquire().allowed for it in [*limiters, Limiter("1/hour", name="a")]]

        if __name__ == "__main__":
            with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
                print(*map(sum, zip(*pool.map(run_job, range(3)))))
    """
    warning, admitted = run_script(code, method).splitlines()
    assert admitted == "3 3 1"
    assert re.search(r'script\.py:7 .* name= .*"memory://"', warning)


def test_plain_fork_and_subprocess_are_not_pools(run_script):
    code = """
        import os, subprocess, sys, pool_app
        if not os.fork():
            os._exit(not pool_app.named.try_acquire(cost=5))
        child = "import pool_app; pool_app.named.acquire(cost=5, timeout=0)"
        subprocess.run([sys.executable, "-c", child], cwd=os.path.dirname(__file__), check=True)
        print(os.wait()[1], pool_app.named.peek().used)
    """
    assert run_script(code) == "0 0"


TEST_MODULE = """
import os, pathlib, time, unittest

class Base:
    def test_limit_is_unused(self):
        import pool_app
        pool_app.named.acquire(cost=5, timeout=0)
        # Occupies this worker until the other test has run in another.
        pathlib.Path(f"{os.getpid()}.ran").touch()
        while len(list(pathlib.Path().glob("*.ran"))) < 2:
            time.sleep(0.01)

class TestFirst(Base, unittest.TestCase): ...
class TestSecond(Base, unittest.TestCase): ...
"""
DJANGO_RUNNER = """
import multiprocessing, sys, django
from django.core.management import call_command
if "preload" in sys.argv:
    import pool_app
if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    django.setup()
    call_command("test", "test_app", parallel=2)
"""


@pytest.mark.parametrize(
    "command",
    [
        "-m pytest -n 2 -p xdist.plugin test_app.py",
        "manage.py fork",
        "manage.py fork preload",
        "manage.py spawn preload",
    ],
)
def test_test_runner_workers_do_not_share(app_directory, command):
    (app_directory / "test_app.py").write_text(TEST_MODULE)
    (app_directory / "manage.py").write_text(DJANGO_RUNNER)
    (app_directory / "settings.py").write_text("SECRET_KEY = 'test'")
    variables = {"DJANGO_SETTINGS_MODULE": "settings", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = {"cwd": app_directory, "env": os.environ | variables, "timeout": 60}
    subprocess.run([sys.executable, *command.split()], check=True, **options)
    assert len(list(app_directory.glob("*.ran"))) == 2


def test_policy_is_shared_and_isolated_is_not(run_script, app_directory):
    (app_directory / "limits.toml").write_text('[limiters.api]\nlimit = "1/hour"\n')
    code = """
        import multiprocessing, pathlib
        from paceline import Policy, testing

        def charge(_):
            api = Policy.load(pathlib.Path(__file__).with_name("limits.toml")).limiter("api")
            with testing.isolated():
                is_allowed_in_isolation = api.try_acquire().allowed
            return api.try_acquire().allowed, is_allowed_in_isolation

        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(*map(sum, zip(*pool.map(charge, range(3), 1))))
    """
    assert run_script(code) == "1 3"


@pytest.mark.parametrize("method", START_METHODS)
def test_supervisor_joins_with_its_usage_and_blocks(run_script, method):
    code = """
        import multiprocessing, sys
        from paceline import EventLog, Limiter
        limiter, events = Limiter("5/hour"), EventLog("2/hour")

        def charge(index):
            decisions = limiter.try_acquire(), limiter.peek("blocked"), events.add("", index)
            return [decision.allowed for decision in decisions]

        if __name__ == "__main__":
            limiter.acquire(cost=2)
            limiter.block("blocked", 3600)
            events.add("", "first")
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                print(*map(sum, zip(*pool.map(charge, range(8), 1))), limiter.peek().used)
    """
    assert run_script(code, method) == "3 0 1 5"


@pytest.mark.parametrize(
    ("outer", "inner"), [("spawn", "spawn"), ("fork", "forkserver"), ("forkserver", "fork")]
)
def test_nested_pools_share_outermost_storage_from_import_on(run_script, outer, inner):
    code = """
        import multiprocessing, sys
        from paceline import Limiter
        imports, calls = Limiter("100/hour"), Limiter("100/hour")
        imports.acquire()

        def start_children(methods):
            calls.acquire()
            for _ in range(2 if methods else 0):
                context = multiprocessing.get_context(methods[0])
                child = context.Process(target=start_children, args=(methods[1:],))
                child.start()
                child.join()

        if __name__ == "__main__":
            start_children(sys.argv[1:])
            print(calls.peek().used, imports.peek().used)
    """
    call_count, import_count = map(int, run_script(code, outer, inner).split())
    assert call_count == 7
    if outer == "spawn":
        assert import_count == 7
