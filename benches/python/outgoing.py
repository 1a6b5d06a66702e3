"""How much of an upstream's rate and of a `concurrent` rule's slots is used."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import paceline
from harness import report_case
from servers import run_redis_server
from upstream import CLIENTS, send_at_upstream_limit

PROCESS_COUNT, SLOT_COUNT, JOB_SECONDS, RUN_SECONDS = 4, 8, 0.1, 5


def measure_client_rates() -> None:
    """The upstream adds 0 to 50 ms of delay. The clients run at once, each with its own."""
    cases = [(name, *limit) for name in CLIENTS for limit in [(10, 1, 110), (20, 5, 60)]]
    with ThreadPoolExecutor(len(cases)) as threads:
        upstreams = list(threads.map(lambda case: send_at_upstream_limit(*case), cases))
    for (name, count, period, request_count), upstream in zip(cases, upstreams, strict=True):
        assert upstream.statuses == {200: request_count}, upstream.statuses
        # From the end of the first burst to the end of the last.
        seconds = upstream.arrival_times[-1] - upstream.arrival_times[count - 1]
        percentage = 100 * (request_count - count) / seconds / (count / period)
        case = f"{name} at an upstream's {count}/{period}s, no 429"
        report_case("clients", case, "%", percentage, {"the limit": 100}, 0.9)


def measure_busy_seconds(url: str, start: float) -> float:
    """Run jobs from `SLOT_COUNT` threads, and return their total time within the measured span."""
    limiter = paceline.Limiter(f"{SLOT_COUNT} concurrent", name="jobs", store=url)
    end = start + RUN_SECONDS

    def run_jobs(_: int) -> float:
        total = 0.0
        while time.time() < end:
            with limiter:
                job_start = time.time()
                time.sleep(JOB_SECONDS)
                total += max(0, min(time.time(), end) - max(job_start, start))
        return total

    with ThreadPoolExecutor(SLOT_COUNT) as threads:
        return sum(threads.map(run_jobs, range(SLOT_COUNT)))


def measure_slot_utilization() -> None:
    with tempfile.TemporaryDirectory() as directory, run_redis_server() as server:
        for store, url in [("shm", f"shm://bench?directory={directory}"), ("Redis", server.url)]:
            with ProcessPoolExecutor(PROCESS_COUNT, multiprocessing.get_context("fork")) as pool:
                start = time.time() + 1
                futures = [
                    pool.submit(measure_busy_seconds, url, start) for _ in range(PROCESS_COUNT)
                ]
                busy_seconds = sum(future.result() for future in futures)
            percentage = 100 * busy_seconds / (SLOT_COUNT * RUN_SECONDS)
            assert percentage <= 100, f"more than {SLOT_COUNT} jobs ran at once"
            case = f"{PROCESS_COUNT} processes, {SLOT_COUNT} concurrent, 100 ms jobs, {store}"
            report_case("C2", case, "%", percentage, {"all slots always busy": 100}, 0.9)
