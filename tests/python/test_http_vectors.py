"""The shared HTTP vectors, against every adapter on a real server."""

import contextlib
import http.client
import os
import select
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from django_project import configure_django
from http_apps import CAPABILITIES, CASES, PERMIT_CASE, create_app, is_supported
from paceline import ConfigError
from servers import (
    build_gunicorn_command,
    build_uvicorn_command,
    fetch,
    find_free_port,
    run_server,
    wait_until,
)

ASGI_ADAPTERS = [name for name in CAPABILITIES if name in ("asgi", "fastapi") or "async" in name]
WSGI_ADAPTERS = [name for name in CAPABILITIES if name not in ASGI_ADAPTERS]
DEPLOYMENTS = {
    "uvicorn-memory": ASGI_ADAPTERS,
    "uvicorn-redis": ASGI_ADAPTERS,
    "nginx-redis": ["asgi"],
    "gunicorn-memory": WSGI_ADAPTERS,
    "gunicorn-redis": WSGI_ADAPTERS,
    "gunicorn-file": ["flask_view"],
}
# These raise a rejection as their framework's error, whose handler formats the body.
ERROR_PAGE_ADAPTERS = ("fastapi", "flask", "drf")
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  large_client_header_buffers 4 16k;
  server {
    listen 127.0.0.1:PROXY_PORT;
    location / {
      proxy_pass http://127.0.0.1:APP_PORT;
      proxy_http_version 1.1;
      proxy_buffering off;
      proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    }
  }
}
"""


@pytest.fixture(scope="module", params=DEPLOYMENTS)
def deployment(request, redis_url, tmp_path_factory):
    """Yields the adapters, the port and the server's log file."""
    adapters, (server, store) = DEPLOYMENTS[request.param], request.param.split("-")
    directory, port = tmp_path_factory.mktemp(request.param), find_free_port()
    environment = os.environ | {
        "ADAPTERS": " ".join(adapters),
        "STORE": {"memory": "memory://", "redis": redis_url, "file": directory.as_uri()}[store],
        "UNREACHABLE_STORE": f"redis://127.0.0.1:{find_free_port()}",
        "PREFIX": directory.name,
        "SIGNAL_DIRECTORY": str(directory),
        "PROXY_COUNT": str(int(server == "nginx")),
    }
    if server == "gunicorn":
        options = ["--workers", 1 if store == "memory" else 4, "--threads", 24, "--preload"]
        options += ["--limit-request-field_size", 16384]
        command = build_gunicorn_command("http_apps:create_wsgi_dispatcher()", port, *options)
    else:
        options = ["--factory", "--lifespan", "off"]
        command = build_uvicorn_command("http_apps:create_asgi_dispatcher", port, *options)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((directory / "server.log").open("a"))
        cwd = Path(__file__).parent
        stack.enter_context(run_server(command, port, env=environment, cwd=cwd, stderr=log))
        if server == "nginx":
            config = NGINX_CONFIG.replace("APP_PORT", str(port))
            port, config_path = find_free_port(), directory / "nginx.conf"
            config_path.write_text(config.replace("PROXY_PORT", str(port)))
            nginx = shutil.which("nginx") or "/usr/sbin/nginx"
            command = [nginx, "-p", directory, "-c", config_path, "-e", "stderr"]
            stack.enter_context(run_server(command, port, stderr=log))
        yield adapters, port, directory / "server.log"


def assert_header(value, expected, context):
    if isinstance(expected, dict):
        low, high = expected.get("between") or expected["from_now"]
        assert low <= int(value) - (time.time() if "from_now" in expected else 0) <= high, context
    else:
        assert value == expected, context


def run_step(port, adapter, case, step):
    context = adapter, step
    headers = {
        name: value["repeat"] * value["count"] if isinstance(value, dict) else value
        for name, value in step.get("headers", {}).items()
    }
    headers["x-app"] = f"{adapter}/{case['id']}"

    def send_request(_=None):
        path, method = step.get("path", "/"), step.get("method", "GET")
        return fetch(port, path, headers, method, first_line="expected_first_chunk" in step)

    if count := step.get("concurrency"):
        with ThreadPoolExecutor(count) as pool:
            statuses = Counter(str(it.status) for it in pool.map(send_request, range(count)))
        assert statuses == step["expected_status_counts"], context
        return
    if step.get("expected_incomplete_body"):
        with pytest.raises(http.client.IncompleteRead):
            send_request()
        return
    response = send_request()
    if step.get("retry_if_refused") and response.status == 429:
        time.sleep(int(response.getheader("retry-after")))
        response = send_request()
    assert response.status == step["expected_status"], context
    expected_body = step.get("expected_first_chunk", step.get("expected_body"))
    if case["id"].startswith("body-") and adapter.startswith(ERROR_PAGE_ADAPTERS):
        is_throttled = (adapter, response.status) == ("drf", 429)
        assert ("Request was throttled." if is_throttled else expected_body) in response.body
        return
    assert expected_body in (None, response.body), context
    for name, expected in step.get("expected_headers", {}).items():
        assert_header(response.getheader(name), expected, context)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case["requests"] and is_supported("fastapi", case)],
    ids=lambda case: case["id"],
)
def test_adapters_match_vector(deployment, case):
    adapters, port, log_path = deployment
    adapters = [adapter for adapter in adapters if is_supported(adapter, case)]
    log_offset = log_path.stat().st_size

    def run_case(adapter):
        for step in case["requests"]:
            run_step(port, adapter, case, step)

    # Adapters overlap their sleeps, except where requests must be in flight together.
    is_concurrent = any("concurrency" in step for step in case["requests"])
    with ThreadPoolExecutor(1 if is_concurrent else len(CAPABILITIES)) as pool:
        list(pool.map(run_case, adapters))
    log = log_path.read_bytes()[log_offset:].decode()
    for step in case["requests"]:
        if "expected_log" in step:
            assert log.count(step["expected_log"]) >= len(adapters), log


def test_permit_is_held_until_the_handler_and_the_body_have_ended(deployment):
    adapters, port, log_path = deployment

    def check_adapter(adapter):
        headers = {"x-app": f"{adapter}/{PERMIT_CASE['id']}"}

        def send_admitted_request(path):
            """A permit is released just after its response, so this retries a refusal."""
            # A leaked permit is renewed, so it never expires within this timeout.
            wait_until(lambda: fetch(port, path, headers).status != 429, 10)

        def open_request(path, is_in_progress):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            connection.request("GET", path, headers=headers)
            if is_in_progress(connection):
                return connection
            connection.close()

        def has_started_handler(connection):
            wait_until(
                lambda: signal_file.exists() or select.select([connection.sock], [], [], 0)[0]
            )
            return signal_file.exists()

        def has_started_body(connection):
            # The socket stays open for as long as the response is referenced.
            connection.response = connection.getresponse()
            return connection.response.readline() == b"first\n"

        signal_file = log_path.with_name(adapter)
        wait_until(lambda: open_request(f"/wait/{adapter}", has_started_handler)).close()
        time.sleep(0.2)
        assert fetch(port, "/", headers).status == 429, f"{adapter}: a disconnect freed the slot"
        signal_file.unlink()
        with contextlib.closing(wait_until(lambda: open_request("/stream", has_started_body), 10)):
            assert fetch(port, "/", headers).status == 429, f"{adapter}: the body holds no slot"
        send_admitted_request("/error")
        with pytest.raises(http.client.IncompleteRead):
            send_admitted_request("/broken-stream")
        send_admitted_request("/")
        send_admitted_request("/")

    with ThreadPoolExecutor(len(adapters)) as pool:
        list(pool.map(check_adapter, adapters))


@pytest.mark.parametrize("adapter", CAPABILITIES)
@pytest.mark.parametrize(
    "case", [case for case in CASES if "expected_error" in case], ids=lambda case: case["id"]
)
def test_invalid_vector_fails_at_construction(adapter, case):
    configure_django()
    with pytest.raises(ConfigError, match=case["expected_error"]):
        create_app(adapter, case | {"requests": [{}]})
