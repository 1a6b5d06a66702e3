"""The vectors that every language runs, through the blocking methods and the async ones."""

import asyncio
import json
import math
import re
import uuid

import pytest

import paceline
from paceline import ConfigError, EventLog, Limiter, ManualClock, Store
from servers import ROOT


def load_vectors(name):
    return json.loads((ROOT / f"tests/vectors/{name}.json").read_text())


LIMITS = load_vectors("limits")
SCENARIOS = [
    pytest.param(file, scenario, id=f"{file}-{index}")
    for file in ("counting", "corrections", "events")
    for index, scenario in enumerate(load_vectors(file))
]


def test_valid_limit_text_parses_to_canonical_form():
    for entry in LIMITS["good"]:
        assert {Limiter(text).limit for text in entry["texts"]} == {entry["canonical"]}


def test_invalid_limit_text_error_names_cause():
    for entry in LIMITS["bad"]:
        with pytest.raises(ConfigError, match=re.escape(entry["error_contains"])):
            Limiter(entry["text"])


def get_fields(decision):
    def to_milliseconds(seconds):
        return seconds if math.isinf(seconds) else -(-round(seconds * 1e6) // 1000)

    values = {name: getattr(decision, name) for name in ("allowed", "limit", "used", "remaining")}
    values["retry_ms"] = to_milliseconds(decision.retry_after)
    values["reset_ms"] = to_milliseconds(decision.reset_after)
    return {name: None if value == math.inf else value for name, value in values.items()}


class ScenarioRunner:
    def __init__(self, url, start, is_async):
        self.start, self.is_async = start, is_async
        self.clock = ManualClock(start)
        self.store = Store(url, prefix=uuid.uuid4().hex, clock=self.clock, timeout=30)
        self.targets, self.saved_results = {}, {}

    async def call_method(self, target, operation, *args, **kwargs):
        if self.is_async:
            return await getattr(target, f"{operation}_async")(*args, **kwargs)
        return getattr(target, operation)(*args, **kwargs)

    async def run_steps(self, steps):
        for step in steps:
            for _ in range(step.get("times", 1)):
                result = self.saved_results[step.get("save_as")] = await self.run_step(step)
                if isinstance(expected := step.get("expected"), dict):
                    assert get_fields(result).items() >= expected.items(), (step, result)
                elif "expected" in step:
                    assert result == expected, step

    async def run_step(self, step):
        target = self.targets[step.get("limiter", next(iter(self.targets)))]
        key, operation = step.get("key", "k"), step["operation"]
        match operation:
            case "try_acquire" | "peek":
                return await self.call_method(
                    target, operation, key, step.get("cost", 1), limit=step.get("limit")
                )
            case "try_acquire_all":
                items = [(self.targets[label], key, cost) for label, key, cost in step["items"]]
                return await self.call_method(paceline, operation, items)
            case "refund" | "settle":
                decision = self.saved_results[step["decision"]]
                decision = decision.parts[step["part"]] if "part" in step else decision
                return await self.call_method(
                    decision, operation, *[step["actual"]] if "actual" in step else []
                )
            case "block":
                return await self.call_method(target, operation, key, step["ms"] / 1000)
            case "reset":
                return await self.call_method(target, operation, key)
            case "advance" | "step_back":
                return self.clock.advance(step["ms"] / (1000 if operation == "advance" else -1000))
            case "repeat":
                return await self.run_steps(step["steps"])
            case "add":
                at = self.start + step["at_ms"] / 1000 if "at_ms" in step else None
                return await self.call_method(
                    target, operation, key, step["id"], kind=step.get("kind"), at=at
                )
            case "recent":
                return [
                    it.id
                    for it in await self.call_method(target, operation, key, kind=step.get("kind"))
                ]
            case "remove":
                return await self.call_method(target, operation, key, step["id"])
        raise AssertionError(f"unknown step {step}")


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("file", "scenario"), SCENARIOS)
def test_scenario_gives_expected_results(file, scenario, url, is_async):
    for limit in scenario.get("limits", [None]):
        run = ScenarioRunner(url, scenario.get("start", 1_800_000_000), is_async)
        specs = scenario.get("limiters", {"only": {"name": "only", "limit": limit}})
        for label, spec in specs.items():
            options = {"name": spec["name"], "store": run.store}
            if "block_for_ms" in spec:
                options["block_for"] = spec["block_for_ms"] / 1000
            if file == "events":
                run.targets[label] = EventLog(limit, kinds=scenario.get("kinds"), **options)
            else:
                run.targets[label] = Limiter(spec["limit"], **options)
        asyncio.run(run.run_steps(scenario["steps"]))
