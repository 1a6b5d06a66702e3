import assert from "node:assert/strict";
import { test } from "node:test";
import { inspect } from "node:util";
import {
  attemptAll,
  ConfigError,
  Limiter,
  ManualClock,
  PacelineError,
  Store,
  StoreError,
  tryAcquireAll,
} from "paceline";
import { disabled, isolated } from "paceline/testing";
import {
  countValues,
  createIsolatedStore,
  forEachStore,
  runConcurrently,
  runModule,
  START_TIME_MS,
  startRedisForFile,
} from "./support/index.mjs";

const redis = await startRedisForFile();

forEachStore(redis, ({ open, openWithManualClock }) => {
  const createLimiter = (limit) => new Limiter(limit, { name: "test", store: open() });

  test("attempt returns a decision whose fields are enumerable", async () => {
    const { store } = openWithManualClock();
    const decision = await new Limiter("10/minute", { name: "test", store }).attempt("a", {
      cost: 3,
    });
    assert.deepEqual(
      { ...decision },
      {
        allowed: true,
        limit: 10,
        used: 3,
        remaining: 7,
        retryAfterMs: 0,
        resetAfterMs: 60_000,
        degraded: false,
        periodMs: 60_000,
      },
    );
  });

  test("tryAcquire admits exactly the limit of 1,000 concurrent calls", async () => {
    const api = createLimiter("5/hour");
    assert.deepEqual(countValues(await runConcurrently(1000, () => api.tryAcquire("a"))), {
      true: 5,
      false: 995,
    });
    assert.deepEqual(api.stats(), { allowed: 5, refused: 995, degraded: 0, errors: 0, waiting: 0 });
  });

  test("concurrent attempts each resolve to their own decision", async () => {
    const api = createLimiter("1000/hour");
    const used = await runConcurrently(
      500,
      async (n) => (await api.attempt(n, { cost: n + 1 })).used,
    );
    assert.deepEqual(used, await runConcurrently(500, (n) => n + 1));
  });

  test("attempt treats a number, a bigint and their string as one key", async () => {
    const api = createLimiter("10/hour");
    for (const key of [7, 7n, "7"]) await api.attempt(key);
    assert.equal((await api.peek("7")).used, 3);
  });

  test("tryAcquire separates keys with equal low bytes or prefixes", async () => {
    const api = createLimiter("1/hour");
    const long = "k".repeat(8191);
    const keys = ["A", "\u0141", "\u00c1", "\ufffd", "😀", "😁", "", "\0", `${long}a`, `${long}b`];
    for (let length = 20; length < 30; length++) keys.push("a".repeat(length), "é".repeat(length));
    for (const key of keys) assert.equal(await api.tryAcquire(key), true, key);
    for (const key of keys) assert.equal(await api.tryAcquire(key), false, key);
  });

  test("every method rejects an invalid key or cost without charging", async () => {
    const api = createLimiter("1/hour");
    const oversized = ["k".repeat(8193), "é".repeat(4097), "k".repeat(50_000_000)];
    for (const key of [
      null,
      1.5,
      Number.NaN,
      2 ** 53,
      true,
      {},
      ["a"],
      Symbol(),
      "\ud800",
      "a\udc00",
      ...oversized,
    ]) {
      const error = { name: "PacelineError", code: "PACELINE_KEY" };
      for (const method of ["attempt", "tryAcquire", "acquire", "peek", "reset"])
        await assert.rejects(api[method](key), error);
      await assert.rejects(api.block(key, 1), error);
      await assert.rejects(
        attemptAll([
          [api, ""],
          [api, key],
        ]),
        error,
      );
    }
    for (const cost of [-1, 0.5, Number.NaN, Infinity, "1", null, 1e12 + 1, 1e300]) {
      await assert.rejects(api.attempt("", { cost }), { code: "PACELINE_COST" });
      await assert.rejects(attemptAll([[api, "", cost]]), { code: "PACELINE_COST" });
    }
    assert.equal((await api.peek()).used, 0);
  });

  test("settle succeeds after it rejected an invalid cost", async () => {
    const api = createLimiter("10/hour; 20/day; 30/week");
    const decision = await api.attempt("a", { cost: 5 });
    for (const actual of [-1, 0.5, undefined, 1e13])
      await assert.rejects(decision.settle(actual), { code: "PACELINE_COST" });
    await decision.settle(2);
    assert.equal((await api.peek("a", { limit: "30/week" })).used, 2);
  });

  test("refund applies to the per-call limit that was charged", async () => {
    const api = createLimiter("10/hour");
    const decisions = await runConcurrently(20, (n) => api.attempt("a", { limit: `5/${n + 1}d` }));
    await decisions[3].refund();
    const used = await runConcurrently(
      5,
      async (n) => (await api.peek("a", { limit: `5/${n + 1}d` })).used,
    );
    assert.deepEqual(used, [1, 1, 1, 0, 1]);
  });

  test("block with an undefined key blocks the empty key", async () => {
    const api = createLimiter("10/hour");
    await api.block(undefined, 60_000);
    assert.deepEqual([await api.tryAcquire(""), await api.tryAcquire("undefined")], [false, true]);
  });

  test("tryAcquireAll charges all or none", async () => {
    const store = open();
    const [user, org] = [1, 5].map(
      (count) => new Limiter(`${count}/hour`, { name: `n${count}`, store }),
    );
    const items = [
      [org, "acme", 2],
      [user, "alice"],
    ];
    assert.deepEqual([await tryAcquireAll(items), await tryAcquireAll(items)], [true, false]);
    assert.equal((await org.peek("acme")).used, 2);
  });

  test("isolated gives an existing limiter empty memory, and disabled admits every call", async () => {
    const api = createLimiter("1/hour");
    await api.attempt();
    const clock = new ManualClock(START_TIME_MS);
    const restore = isolated(clock);
    assert.deepEqual([await api.tryAcquire(), await api.tryAcquire()], [true, false]);
    clock.advance(3_600_000);
    assert.equal(await api.tryAcquire(), true);
    restore();
    const enable = disabled();
    assert.deepEqual(await runConcurrently(3, () => api.tryAcquire()), [true, true, true]);
    enable[Symbol.dispose]();
    assert.equal(await api.tryAcquire(), false);
  });
});

test("invalid configuration throws a ConfigError that names the cause", async () => {
  const cases = [
    [() => new Limiter(100), /text such as/],
    [() => new Limiter("1/s", { nmae: "a" }), /unknown option "nmae"/],
    [() => new Limiter("1/s", { store: {} }), /redis:\/\//],
    [() => new Limiter("1/s", { store: redis.url }), /name/],
    [() => new Limiter("1/s", { blockForMs: -1 }), /blockForMs/],
    [() => new Limiter("1/s", { onStoreError: "ignore" }), /ignore/],
    [() => new Limiter("1/s").attemptSync("a", 5), /options must be an object/],
    [() => new Limiter("1/s").attemptSync("a", { timeoutMs: 5 }), /unknown option/],
    [() => new Limiter("1/s").attemptSync("a", { limit: "lots" }), /lots/],
    [() => new Limiter("1/s").attemptSync("a", { limit: "" }), /limit/],
    [() => new Limiter("1/s", { name: "a", store: redis.url }).attemptSync(), /await attempt/],
    [() => new Store("memcached://localhost"), /memcached/],
    [() => new Store("memory://", { timeout: 1 }), /timeoutMs/],
    [() => new ManualClock(new Date(Number.NaN)), /start/],
    [() => new ManualClock(0).advance(Number.NaN), /step/],
    [() => isolated(() => {}), /ManualClock/],
  ];
  for (const [invalidCall, message] of cases)
    assert.throws(invalidCall, { name: "ConfigError", code: "PACELINE_CONFIG", message });
  const itemsOnTwoStores = [
    [new Limiter("1/s"), ""],
    [new Limiter("1/s", { name: "a", store: redis.url }), ""],
  ];
  await assert.rejects(attemptAll(itemsOnTwoStores), ConfigError);
  assert.ok(new ConfigError("") instanceof PacelineError);
});

test("inspection and error messages redact a URL's password", () => {
  const url = `redis://user:hunter2@127.0.0.1:${redis.port}`;
  const values = [new Store(url), new Limiter("1/s", { name: "a", store: url })];
  for (const invalidCall of [() => new Store(`${url}/x`), () => new Limiter("1/s", url)]) {
    assert.throws(invalidCall, (error) => values.push(error) > 0);
  }
  for (const value of values)
    assert.doesNotMatch(inspect(value) + JSON.stringify(value) + value, /hunter2/);
});

test("ManualClock accepts a Date, fractional steps and negative steps", () => {
  const clock = new ManualClock(new Date(START_TIME_MS));
  clock.advance(1000.5);
  clock.advance(-250);
  assert.equal(clock.now(), START_TIME_MS + 750.5);
});

test("a full memory store rejects new keys and retains existing ones", () => {
  const api = new Limiter("1/hour", {
    store: createIsolatedStore("memory://", { maxBytes: 1 << 20 }),
  });
  assert.throws(() => {
    for (let key = 0; key < 1e6; key++) api.attemptSync(key);
  }, StoreError);
  assert.equal(api.tryAcquireSync(0), false);
});

test("garbage collection frees a limiter whose limitFor refers to it", async () => {
  const { stdout } = await runModule(
    `import { setImmediate } from "node:timers/promises";
    import { Limiter } from "paceline";
    const retained = new Limiter("1/hour");
    retained.attemptSync();
    const handles = new Set();
    const createLimiter = () => {
      const api = new Limiter("1/hour", { limitFor: () => api.limit });
      if (!api.tryAcquireSync()) throw new Error("inherited usage");
      handles.add(api.handle);
    };
    for (let round = 0; round < 20; round++) {
      for (let n = 0; n < 50; n++) createLimiter();
      await setImmediate();
      gc();
      await setImmediate();
    }
    console.log(JSON.stringify([handles.size, retained.tryAcquireSync()]));`,
    { flags: ["--expose-gc"] },
  );
  const [handleCount, retainedAdmits] = JSON.parse(stdout);
  assert.ok(handleCount < 500, `${handleCount} of 1000 were live at once`);
  assert.equal(retainedAdmits, false);
});

test("keys of every length and encoding reach the store unchanged", async () => {
  const receivedKeys = [];
  const api = new Limiter("1/hour", { limitFor: (key) => void receivedKeys.push(key) });
  const keys = [];
  for (let length = 70; length > 0; length--) {
    for (const last of ["z", "\u007f", "\u0080", "\u07ff", "\u0800", "😀"]) {
      keys.push("k".repeat(length) + last, last + "j".repeat(length));
    }
  }
  for (const key of keys) api.attemptSync(key);
  assert.deepEqual(receivedKeys, keys);
});

test("memory stays flat while a loop that never yields creates and drops limiters", async () => {
  const count = Number(process.env.LIMITER_CHURN_COUNT ?? 60_000);
  const { stdout } = await runModule(`
    import { Limiter } from "paceline";
    let maxHandle = 0;
    const before = process.memoryUsage.rss();
    for (let index = 0; index < ${count}; index++) {
      const limiter = new Limiter("1/hour");
      if (!limiter.tryAcquireSync("key")) throw new Error("inherited usage");
      maxHandle = Math.max(maxHandle, limiter.handle);
    }
    console.log(JSON.stringify([maxHandle, process.memoryUsage.rss() - before]));`);
  const [maxHandle, growthBytes] = JSON.parse(stdout);
  assert.ok(maxHandle < 45_000, `${maxHandle} limiters were live at once`);
  assert.ok(growthBytes < 150e6, `memory grew by ${growthBytes} bytes`);
});
