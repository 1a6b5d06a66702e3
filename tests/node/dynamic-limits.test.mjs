import assert from "node:assert/strict";
import { renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ConfigError, EventLog, Limiter, Policy } from "paceline";
import {
  captureLog,
  countValues,
  createTempDirectory,
  forEachStore,
  runConcurrently,
  START_TIME_MS,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";

forEachStore(await startRedisForFile(), ({ open, openWithManualClock }) => {
  for (const [style, toResult] of [
    ["sync", (value) => value],
    ["async", (value) => new Promise((done) => setImmediate(done, value))],
  ]) {
    test(`a ${style} limitFor runs once per key, and again after refresh or limitTtlMs`, async () => {
      const { clock, store } = openWithManualClock();
      const plans = { acme: "3/hour" };
      const requestedKeys = [];
      const limitFor = (key) => toResult(requestedKeys.push(key) && plans[key]);
      const api = new Limiter("1/hour", { name: "api", store, limitFor, limitTtlMs: 5000 });
      assert.deepEqual(countValues(await runConcurrently(50, () => api.tryAcquire("acme"))), {
        true: 3,
        false: 47,
      });
      assert.equal((await api.attempt("other")).limit, 1);
      assert.equal((await api.peek("third", { limit: "9/hour" })).limit, 9);
      assert.deepEqual(requestedKeys, ["acme", "other"]);

      plans.acme = "5/hour";
      api.refresh("acme");
      const upgraded = await api.attempt("acme");
      assert.deepEqual([upgraded.limit, upgraded.used], [5, 4]);
      await upgraded.refund();

      plans.acme = "7/hour";
      clock.advance(5001);
      await waitUntil(async () => (await api.peek("acme")).limit === 7);
      assert.equal((await api.peek("acme")).used, 3);
    });
  }

  test("a limitFor error, timeout or invalid result is logged and the default applies", async (t) => {
    const log = captureLog(t);
    const cases = [
      [() => assert.fail("database down"), /database down/],
      [() => Promise.reject(new Error("no connection")), /no connection/],
      [() => 100, /limit text or null/],
      [() => "lots", /lots/],
      [() => new Promise(() => {}), /./],
    ];
    for (const [limitFor, cause] of cases) {
      log.length = 0;
      const api = new Limiter("2/hour", {
        name: "api",
        store: open(),
        limitFor,
        limitTimeoutMs: 200,
      });
      assert.equal((await api.attempt("acme")).limit, 2);
      await waitUntil(() => log.some((line) => cause.test(line)), cause);
    }
  });

  test("Policy applies valid edits and ignores invalid ones", async (t) => {
    const log = captureLog(t);
    const path = join(createTempDirectory(), "limits.toml");
    const writePolicy = (acme) => {
      writeFileSync(
        `${path}.new`,
        `[limiters.api]\nlimit = "1/hour"\nkeys = { acme = "${acme}" }\n`,
      );
      renameSync(`${path}.new`, path);
    };
    writePolicy("3/hour");
    const api = Policy.load(path, { store: open() }).limiter("api");
    assert.deepEqual(
      [api.name, (await api.attempt("acme")).limit, (await api.attempt("b")).limit],
      ["api", 3, 1],
    );
    writePolicy("50/hour");
    await waitUntil(async () => (await api.peek("acme")).limit === 50);
    writePolicy("lots");
    await waitUntil(() => log.some((line) => /line 3|:3/.test(line)));
    const { limit, used } = await api.peek("acme");
    assert.deepEqual([limit, used], [50, 1]);
    assert.throws(() => Policy.load(path), ConfigError);
  });

  test("EventLog lists events, and refund removes only a counted event", async () => {
    const { store } = openWithManualClock();
    const posts = new EventLog("5/hour", { kinds: { video: "2/hour" }, name: "posts", store });
    const first = await posts.add("alice", 17, {
      kind: "video",
      at: new Date(START_TIME_MS - 1000),
    });
    await posts.add("alice", "b");
    const duplicate = await posts.add("alice", "17", { kind: "video" });
    await duplicate.refund();
    assert.deepEqual([first.counted, duplicate.allowed, duplicate.counted], [true, true, false]);
    assert.deepEqual(await posts.recent("alice"), [
      { id: "b", kind: undefined, at: START_TIME_MS },
      { id: "17", kind: "video", at: START_TIME_MS - 1000 },
    ]);
    await first.refund();
    assert.deepEqual(await posts.recent("alice", { kind: "video" }), []);
    await assert.rejects(posts.add("alice", "c", { kind: "audio" }), /audio/);
    await assert.rejects(posts.add("alice", "c", { at: START_TIME_MS + 60_000 }), /future/);
    await assert.rejects(posts.add("alice", "c", { at: 1e300 }), ConfigError);
    await assert.rejects(posts.add("alice", "c", { at: 8.64e15 }), /future/);
    await assert.rejects(posts.add("alice"), { code: "PACELINE_KEY" });
  });

  test("EventLog.add admits exactly the limit of 50 concurrent events", async () => {
    const posts = new EventLog("5/hour", { name: "posts", store: open() });
    assert.deepEqual(
      countValues(await runConcurrently(50, async (id) => (await posts.add("a", id)).allowed)),
      {
        true: 5,
        false: 45,
      },
    );
  });
});

test("attemptSync supports a synchronous limitFor that calls another limiter", () => {
  const inner = new Limiter("100/hour");
  const limitFor = () => `${inner.attemptSync("another key", { cost: 40 }).remaining}/hour`;
  const api = new Limiter("1/hour", { limitFor });
  assert.deepEqual([api.attemptSync("acme").limit, api.attemptSync("acme").used], [60, 2]);
});

test("attemptSync does not block on an async limitFor", async (t) => {
  const log = captureLog(t);
  assert.throws(
    () => new Limiter("1/hour", { limitFor: async () => null }).attemptSync(),
    ConfigError,
  );
  const api = new Limiter("1/hour", { limitFor: () => Promise.resolve("5/hour") });
  assert.equal(api.attemptSync().limit, 1);
  await waitUntil(() => log.some((line) => line.includes("cannot wait")));
  assert.throws(() => api.attemptSync(), ConfigError);
});

test("Policy.limiter returns one object per name, and accepts limiter options", () => {
  const path = join(createTempDirectory(), "limits.toml");
  writeFileSync(path, '[limiters.options]\nlimit = "1/minute"\n');
  const policy = Policy.load(path);
  assert.equal(policy.limiter("options"), policy.limiter("options"));
  const refusedKeys = [];
  const api = policy.limiter("options", {
    blockForMs: 3_600_000,
    onRefusal: (key) => refusedKeys.push(key),
  });
  policy.limiter("options").attemptSync("a");
  assert.deepEqual([api.attemptSync("a").retryAfterMs, refusedKeys], [3_600_000, ["a"]]);
});

test("Policy errors name the missing file or limiter", () => {
  const path = join(createTempDirectory(), "limits.toml");
  assert.throws(() => Policy.load(path), { name: "ConfigError", message: /limits\.toml/ });
  writeFileSync(path, '[limiters.api]\nlimit = "1/s"\n');
  assert.throws(() => Policy.load(path).limiter("login"), {
    name: "ConfigError",
    message: /login/,
  });
});
