import assert from "node:assert/strict";
import { test } from "node:test";
import { inspect } from "node:util";
import { attemptAll, Limiter, listLimiters, rateLimit } from "paceline";
import { captureLog, forEachStore, runConcurrently, startRedisForFile } from "./support/index.mjs";

forEachStore(await startRedisForFile(), ({ openWithManualClock }) => {
  const createLimiter = (limit, options) =>
    new Limiter(limit, { name: "test", store: openWithManualClock().store, ...options });

  test("getUsage returns every rule as plain data, and unblock keeps the usage", async () => {
    const api = createLimiter("5/minute; 100/hour");
    await api.attempt("acme", { cost: 2 });
    await api.block("acme", 1500);
    const rules = [
      { rule: "5/minute", limit: 5, used: 2, remaining: 3, resetAfterMs: 60_000 },
      { rule: "100/hour", limit: 100, used: 2, remaining: 98, resetAfterMs: 3_600_000 },
    ];
    assert.deepEqual(await api.getUsage("acme"), { rules, blockedForMs: 1500 });
    assert.deepEqual([await api.unblock("acme"), await api.unblock("acme")], [true, false]);
    assert.deepEqual(await api.getUsage("acme"), { rules, blockedForMs: 0 });
    assert.deepEqual([await api.reset("acme"), await api.reset("acme")], [true, false]);
    assert.equal(
      JSON.stringify(await createLimiter("unlimited").getUsage()),
      '{"rules":[],"blockedForMs":0}',
    );
  });

  test("listKeys returns the most used keys first", async () => {
    const api = createLimiter("10/hour");
    await runConcurrently(600, (index) => api.attempt(index));
    await api.attempt("busy", { cost: 9 });
    await api.attempt("пользователь", { cost: 10 });
    const listUsed = async (options) =>
      (await api.listKeys(options)).map(([key, { rules }]) => [key, rules[0].used]);
    assert.deepEqual(await listUsed({ maxCount: 2 }), [
      ["пользователь", 10],
      ["busy", 9],
    ]);
    assert.deepEqual(await listUsed({ limitedOnly: true }), [["пользователь", 10]]);
    assert.equal((await api.listKeys()).length, 100);
  });

  test("onRefusal has run by the time each kind of call returns its refusal", async () => {
    const refusals = [];
    const api = createLimiter("1/hour", {
      onRefusal: (key, { retryAfterMs }) => refusals.push([key, retryAfterMs]),
    });
    const calls = [
      (key) => api.tryAcquire(key),
      (key) => api.attempt(key),
      (key) => api.acquire(key, { timeoutMs: 0 }),
      (key) => api.acquirePermit(key, { timeoutMs: 0 }),
      (key) => attemptAll([[api, key]]),
    ];
    for (const [index, call] of calls.entries()) {
      await call(index);
      await api.peek(index);
      await call(index).catch((error) => assert.equal(error.name, "RateLimited"));
      assert.deepEqual(refusals.splice(0), [[String(index), 3_600_000]]);
    }
  });
});

test("onRefusal can use limiters and throw without changing the decision", async (t) => {
  const log = captureLog(t);
  const audit = new Limiter("100/hour");
  const onRefusal = () => {
    audit.attemptSync();
    throw new Error("audit failed");
  };
  const api = new Limiter("1/hour", { onRefusal });
  assert.deepEqual(
    [api.tryAcquireSync(), api.tryAcquireSync(), api.attemptSync().limit],
    [true, false, 1],
  );
  assert.equal((await audit.peek()).used, 2);
  assert.deepEqual(log, Array(2).fill('warn: onRefusal failed: "Error: audit failed"'));
});

test("listKeys lets the event loop run during a scan", async () => {
  const api = new Limiter("10/hour");
  for (let key = 0; key < 20_000; key++) api.tryAcquireSync(key);
  let [turnCount, isDone] = [0, false];
  const countTurn = () => isDone || setImmediate(countTurn, turnCount++);
  countTurn();
  await api.listKeys().finally(() => {
    isDone = true;
  });
  assert.ok(turnCount > 20, `the loop ran ${turnCount} times`);
});

test("listLimiters returns the live limiter objects, wrappers' too", () => {
  const [api, wrapped] = [new Limiter("1/hour"), rateLimit("1/hour", inspect)];
  assert.deepEqual(
    [api, wrapped.limiter].map((limiter) => listLimiters().includes(limiter)),
    [true, true],
  );
});
