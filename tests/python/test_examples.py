"""The examples, and every Python block in the manual."""

import json
import os
import re
import subprocess
import sys

import pytest

from servers import ROOT, build_uvicorn_command, fetch, find_free_port, run_redis_server, run_server

EXAMPLES = ROOT / "examples/python"
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


def run_example(example, *arguments):
    command = [sys.executable, EXAMPLES / f"{example}.py", *arguments]
    return subprocess.check_output(command, text=True).splitlines()


def test_demo_refuses_fourth_call():
    assert [line.split()[0] for line in run_example("demo")] == ["sent"] * 3 + ["refused", "sent"]


def test_paced_consumer_does_not_exceed_rate():
    _, rows, _, _, seconds, _ = run_example("paced_consumer")[0].split()
    assert (rows, float(seconds) >= 1) == ("105", True)


def test_batch_job_stays_within_upstream_limits(shared_url):
    report = json.loads(run_example("batch_job", shared_url)[0])
    assert report == {"tokens": 1980, "served": 36, "throttled": 2}


def test_plans_from_sqlite_applies_each_plan():
    assert run_example("plans_from_sqlite") == ["visitor 2", "acme 5", "acme 3"]


def test_daily_quota_resets_at_midnight():
    assert run_example("daily_quota") == [
        "750 of 1000 used, resets in 1:00:00",
        "1 of 1000 used, resets in 1 day, 0:00:00",
    ]


def test_posts_limits_each_kind():
    *lines, ids = run_example("posts")
    assert [line.endswith("refused") for line in lines] == [False] * 3 + [True, False, False]
    assert ids == "['dog', 'note', 'owl']"


def test_metrics_exports_counts():
    assert {
        'paceline_calls_total{limiter="api",outcome="allowed"} 3.0',
        'paceline_calls_total{limiter="api",outcome="refused"} 2.0',
        'paceline_waiting{limiter="api"} 0.0',
    } <= set(run_example("metrics"))


def test_fastapi_plans_limits_each_account_and_reports_usage_and_metrics():
    port = find_free_port()
    command = build_uvicorn_command("fastapi_plans:app", port)

    def fetch_statuses(key, count):
        return [fetch(port, "/forecast", {"x-api-key": key}).status for _ in range(count)]

    with (
        run_redis_server() as redis,
        run_server(command, port, cwd=EXAMPLES, env=os.environ | {"STORE": redis.url}),
    ):
        assert fetch_statuses("wrong", 1) == [401]
        assert fetch_statuses("key-1", 3) == [200, 200, 429]
        assert fetch_statuses("key-2", 6) == [200] * 5 + [429]
        usage = json.loads(fetch(port, "/usage", {"x-api-key": "key-2"}).body)
        assert [(it["used"], it["limit"]) for it in usage["rules"]] == [(5, 100), (5, 5)]
        redis.kill()
        redis.wait()
        assert fetch_statuses("key-1", 1) == [503]
        assert {
            'paceline_calls_total{limiter="plans",outcome="allowed"} 7.0',
            'paceline_calls_total{limiter="plans",outcome="refused"} 2.0',
            'paceline_degraded_total{limiter="plans"} 0.0',
            'paceline_errors_total{limiter="plans"} 1.0',
        } <= set(fetch(port, "/metrics").body.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_page_python_blocks_run(page, tmp_path):
    """The blocks run as one script, with the page's last TOML block saved as limits.toml."""
    with run_redis_server() as server:
        text = re.sub(r"redis://localhost(:6379)?", server.url, page.read_text())
        text = text.replace("file:///", f"{tmp_path.as_uri()}/")
        for block in re.findall(r"```toml\n(.*?)```", text, re.DOTALL):
            (tmp_path / "limits.toml").write_text(block)
        (tmp_path / "page.py").write_text(
            "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
        )
        subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)
