import assert from "node:assert/strict";
import { test } from "node:test";
import { attemptAll, ConfigError, EventLog, Limiter } from "paceline";
import { forEachStore, loadVectors, startRedisForFile } from "./support/index.mjs";

const FIELDS = { retry_ms: "retryAfterMs", reset_ms: "resetAfterMs" };

function assertDecision(decision, step) {
  for (const [field, value] of Object.entries(step.expected ?? {})) {
    const message = `${JSON.stringify(step)} gave ${JSON.stringify(decision)}`;
    assert.equal(decision[FIELDS[field] ?? field], value ?? Infinity, message);
  }
}

async function runStep(step, world) {
  const { clock, targets, kept, start } = world;
  const { key = "k", cost, limit, id, kind } = step;
  const target = targets[step.limiter] ?? Object.values(targets)[0];
  const keep = (decision) => {
    assertDecision(decision, step);
    kept[step.save_as] = decision;
  };
  const charge = () =>
    step.part === undefined ? kept[step.decision] : kept[step.decision].parts[step.part];
  const at = step.at_ms === undefined ? undefined : start + step.at_ms;
  const operations = {
    try_acquire: async () => keep(await target[world.method](key, { cost, limit })),
    peek: async () => keep(await target.peek(key, { cost, limit })),
    try_acquire_all: async () =>
      keep(await attemptAll(step.items.map(([on, ...rest]) => [targets[on], ...rest]))),
    refund: () => charge().refund(),
    settle: () => charge().settle(step.actual),
    block: () => target.block(key, step.ms),
    reset: () => target.reset(key),
    advance: () => clock.advance(step.ms),
    step_back: () => clock.advance(-step.ms),
    repeat: () => runSteps(step.steps, world),
    add: async () => keep(await target.add(key, id, { kind, at })),
    recent: async () =>
      assert.deepEqual(
        (await target.recent(key, { kind })).map((event) => event.id),
        step.expected,
      ),
    remove: async () => assert.equal(await target.remove(key, id), step.expected),
  };
  await operations[step.operation]();
}

async function runSteps(steps, world) {
  for (const step of steps) {
    for (let round = 0; round < (step.times ?? 1); round++) await runStep(step, world);
  }
}

test("limit text reads as written", () => {
  for (const { texts, canonical } of loadVectors("limits").good) {
    for (const text of texts) assert.equal(new Limiter(text).limit, canonical);
  }
});

test("invalid limit text is a ConfigError that names the cause", () => {
  for (const { text, error_contains } of loadVectors("limits").bad) {
    const expected = error_contains.replace("acquire_all", "acquireAll");
    assert.throws(
      () => new Limiter(text),
      (error) => error instanceof ConfigError && error.message.includes(expected),
      text,
    );
  }
});

forEachStore(await startRedisForFile(), ({ kind, openWithManualClock }) => {
  for (const file of ["counting", "corrections", "events"]) {
    const methods =
      kind === "redis" || file === "events" ? ["attempt"] : ["attempt", "attemptSync"];
    for (const scenario of loadVectors(file)) {
      const start = (scenario.start ?? 1_800_000_000) * 1000;
      const runs = scenario.limits?.map((limit) => ({ only: { name: "only", limit } }));
      const build = ({ name, limit, block_for_ms: blockForMs }, store) =>
        file === "events"
          ? new EventLog(limit, { name, store, kinds: scenario.kinds })
          : new Limiter(limit, { name, store, blockForMs });

      test(scenario.name, async () => {
        for (const specs of runs ?? [scenario.limiters]) {
          for (const method of methods) {
            const { clock, store } = openWithManualClock(start);
            const built = Object.entries(specs).map(([id, spec]) => [id, build(spec, store)]);
            await runSteps(scenario.steps, {
              clock,
              targets: Object.fromEntries(built),
              kept: {},
              start,
              method,
            });
          }
        }
      });
    }
  }
});
