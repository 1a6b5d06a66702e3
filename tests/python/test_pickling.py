"""A copy of a limiter, in this process or another, never has a separate limit."""

import copy
import pickle

import pytest

from paceline import EventLog, Limiter, Policy, Store


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_unpickled_objects_share_usage_and_options(shared_url, name, tmp_path_factory, protocol):
    path = tmp_path_factory.mktemp("policy") / "limits.toml"
    path.write_text('[limiters.api]\nlimit = "1/hour"\n')
    store = Store(shared_url, prefix=name, timeout=30)
    limiter = Limiter("1/hour", name="a", store=store, block_for=7200)
    api = Policy.load(path, store=store).limiter("api")
    events = EventLog("9/hour", kinds={"video": "1/hour"}, name="a", store=store)
    assert limiter.try_acquire() and api.try_acquire() and events.add("", 1, kind="video")

    store, limiter, api, events = pickle.loads(
        pickle.dumps((store, limiter, api, events), protocol)
    )
    assert Limiter("1/hour", name="a", store=store).peek().used == 1
    assert limiter.try_acquire().retry_after == pytest.approx(7200, abs=60)
    assert not api.try_acquire()
    assert not events.add("", 2, kind="video")


def test_deep_copy_shares_usage(store):
    original = {"store": store, "limiter": Limiter("1/hour", name="a", store=store)}
    duplicate = copy.deepcopy(original)
    assert duplicate["limiter"].try_acquire()
    assert not copy.copy(original["limiter"]).try_acquire()
    assert not Limiter("1/hour", name="a", store=duplicate["store"]).try_acquire()


@pytest.mark.parametrize(
    "expression",
    ["Store()", 'Limiter("1/s", store="memory://")', 'Limiter("1/s")', 'EventLog("1/s")'],
)
def test_pickling_process_memory_raises(run_script, expression):
    code = f"""
        import pickle
        from paceline import *
        try:
            pickle.dumps({expression})
        except TypeError as error:
            print(error)
    """
    assert "process memory" in run_script(code)


def test_limiter_without_store_unpickles_only_in_its_pool(run_script):
    code = """
        import multiprocessing, pickle, subprocess, sys
        from paceline import Limiter

        def charge(limiter):
            return limiter.try_acquire().allowed

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                limiter = Limiter("3/hour")
                limiter.acquire()
                print(sum(pool.map(charge, [limiter] * 6, 1)))
            command = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"]
            result = subprocess.run(command, input=pickle.dumps(limiter), capture_output=True)
            print(b"ConfigError: cannot unpickle" in result.stderr)
    """
    assert run_script(code).splitlines() == ["2", "True"]
