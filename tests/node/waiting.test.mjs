import assert from "node:assert/strict";
import { getEventListeners } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { acquireAll, Limiter, RateLimited } from "paceline";
import {
  createIsolatedStore,
  forEachStore,
  runConcurrently,
  runModule,
  START_TIME_MS,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";

const redis = await startRedisForFile();

forEachStore(redis, ({ open, openWithManualClock }) => {
  function createManualLimiter(limit) {
    const { clock, store } = openWithManualClock();
    return {
      api: new Limiter(limit, { name: "test", store }),
      getElapsedMs: () => clock.now() - START_TIME_MS,
      store,
    };
  }

  /** A limiter on the real clock with one waiter, that is not admitted during the test. */
  async function createLimiterWithWaiter(limit, cost) {
    const api = new Limiter(limit, { name: "test", store: open() });
    const first = await api.attempt("a");
    const controller = new AbortController();
    const waiter = api.acquire("a", { cost, signal: controller.signal });
    await waitUntil(() => api.stats().waiting === 1);
    const cancel = async () => {
      controller.abort();
      await assert.rejects(waiter, { name: "AbortError" });
    };
    return { api, first, waiter, cancel };
  }

  test("acquire spaces calls evenly under burst 1", async () => {
    const { api, getElapsedMs } = createManualLimiter("10/s burst 1");
    const admissionTimes = [];
    for (let call = 0; call < 4; call++)
      admissionTimes.push(await api.acquire().then(getElapsedMs));
    assert.deepEqual(admissionTimes, [0, 100, 200, 300]);
  });

  test("acquire admits waiters in FIFO order regardless of cost", async () => {
    const { api } = createManualLimiter("10/s");
    await api.attempt("a", { cost: 10 });
    const order = [];
    const costs = [1, 1, 10, 1, 1, 1];
    await runConcurrently(costs.length, (n) =>
      api.acquire("a", { cost: costs[n] }).then(() => order.push(n)),
    );
    assert.equal(order.indexOf(2), 2);
  });

  test("acquire rejects immediately and charges nothing if timeoutMs cannot be met", async () => {
    const { api, getElapsedMs } = createManualLimiter("2/minute");
    await api.attempt("a");
    for (const [options, wait] of [
      [{ cost: 2, timeoutMs: 59_999 }, 60_000],
      [{ cost: 3 }, Infinity],
    ]) {
      await assert.rejects(api.acquire("a", options), (error) => {
        assert.ok(error instanceof RateLimited);
        assert.deepEqual(
          [error.code, error.decision.retryAfterMs],
          ["PACELINE_RATE_LIMITED", wait],
        );
        return true;
      });
    }
    assert.deepEqual([getElapsedMs(), (await api.peek("a")).used], [0, 1]);
  });

  test("acquire waits longer than the maximum setTimeout delay", async () => {
    const { api, getElapsedMs } = createManualLimiter("1/30d");
    await api.acquire();
    await api.acquire("", { timeoutMs: 2 ** 32 });
    assert.equal(getElapsedMs(), 30 * 86_400_000);
  });

  test("a 30-day acquire stays pending on the real clock, and abort charges nothing", async () => {
    const { api, waiter, cancel } = await createLimiterWithWaiter("1/30d", 1);
    assert.equal(await Promise.race([waiter, sleep(50, "waiting")]), "waiting");
    await cancel();
    assert.deepEqual([api.stats().waiting, (await api.peek("a")).used], [0, 1]);
  });

  test("a waiter makes tryAcquire refuse its key and leaves other keys unaffected", async () => {
    const { api, cancel } = await createLimiterWithWaiter("10/day", 10);
    assert.deepEqual([await api.tryAcquire("a"), (await api.acquire("b")).allowed], [false, true]);
    await cancel();
    assert.equal(await api.tryAcquire("a"), true);
  });

  test("refund wakes the first waiter", async () => {
    const { first, waiter } = await createLimiterWithWaiter("1/day", 1);
    await first.refund();
    assert.equal((await waiter).used, 1);
  });

  test("an abort that races admission leaks no permit", async () => {
    const api = new Limiter("1000/day", { name: "test", store: open() });
    let admittedCount = 0;
    for (let round = 0; round < 60; round++) {
      const controller = new AbortController();
      const call = api.acquire("a", { signal: controller.signal });
      if (round % 2) await new Promise(setImmediate);
      controller.abort();
      await call.then(
        () => admittedCount++,
        (error) => assert.equal(error.name, "AbortError"),
      );
    }
    await waitUntil(async () => (await api.peek("a")).used === admittedCount);
  });

  test("acquire with an aborted signal rejects with its reason and charges nothing", async () => {
    const { api } = createManualLimiter("5/hour");
    const signal = AbortSignal.abort(new Error("shutting down"));
    await assert.rejects(api.acquire("a", { signal }), /shutting down/);
    await assert.rejects(acquireAll([[api, "a"]], { signal }), /shutting down/);
    assert.equal((await api.peek("a")).used, 0);
  });

  test("one signal cancels many waiters with one listener", async () => {
    const api = new Limiter("1/day", { name: "test", store: open() });
    await api.attempt();
    const controller = new AbortController();
    const { signal } = controller;
    const calls = runConcurrently(100, (n) =>
      (n % 2 ? api.acquire("", { signal }) : acquireAll([[api, ""]], { signal })).catch(
        (error) => error.name,
      ),
    );
    assert.equal(getEventListeners(signal, "abort").length, 1);
    controller.abort();
    assert.deepEqual(new Set(await calls), new Set(["AbortError"]));
    assert.equal(api.stats().waiting, 0);
  });

  test("acquireAll in opposite orders does not deadlock", async () => {
    const { api, store, getElapsedMs } = createManualLimiter("2/s");
    const items = [
      [api, "a"],
      [new Limiter("1/s", { name: "other", store }), "b"],
    ];
    const decisions = await runConcurrently(6, (n) =>
      acquireAll(n % 2 ? items : items.toReversed()),
    );
    assert.ok(
      decisions.every(({ parts }) => parts.length === 2 && parts.every((part) => part.allowed)),
    );
    assert.equal(getElapsedMs(), 5000);
  });

  test("a higher priority is admitted first, and maxWaiting refuses a further waiter", async () => {
    const api = new Limiter("1/day", { name: "test", store: open(), maxWaiting: 4 });
    const first = await api.attempt();
    const order = [];
    const waiters = [];
    for (const [index, priority] of [0, 5, -1, 5].entries()) {
      const call =
        index === 3 ? acquireAll([[api, ""]], { priority }) : api.acquire("", { priority });
      waiters.push(call.then((decision) => order.push(index) && decision.refund()));
      await waitUntil(() => api.stats().waiting === index + 1);
    }
    await assert.rejects(api.acquire(), RateLimited);
    await assert.rejects(api.acquire("", { priority: 0.5 }), /priority must be a 32-bit integer/);
    await first.refund();
    await Promise.all(waiters);
    assert.deepEqual(order, [1, 3, 0, 2]);
  });

  test("pace yields each item of an iterable or async iterable when it is admitted", async () => {
    async function* generateAsync(items) {
      yield* items;
    }
    for (const wrap of [(items) => items, generateAsync]) {
      const { api, getElapsedMs } = createManualLimiter("10/s burst 3");
      const seen = [];
      const cost = (item) => item.length;
      for await (const item of api.pace(wrap(["abc", "d", "ef"]), "a", { cost })) {
        seen.push([item, getElapsedMs()]);
      }
      assert.deepEqual(seen, [
        ["abc", 0],
        ["d", 100],
        ["ef", 300],
      ]);
    }
  });

  test("acquire admits 10,000 waiters in FIFO order", async () => {
    const { api, getElapsedMs } = createManualLimiter("1000/s fixed");
    let admittedCount = 0;
    await runConcurrently(10_000, async (n) => {
      await api.acquire();
      assert.equal(admittedCount++, n);
    });
    assert.equal(getElapsedMs(), 9000);
  });
});

test("only the first waiter rechecks Redis", async () => {
  const api = new Limiter("1/day", { name: "test", store: createIsolatedStore(redis.url) });
  await api.attempt();
  const controller = new AbortController();
  const calls = runConcurrently(10_000, () =>
    api.acquire("", { signal: controller.signal }).catch(() => {}),
  );
  await waitUntil(() => api.stats().waiting === 10_000);
  const startedAt = performance.now();
  const before = await redis.countScriptCalls();
  await sleep(300);
  const scriptCallCount = (await redis.countScriptCalls()) - before;
  const maxRecheckCount = Math.ceil((performance.now() - startedAt) / 750) + 1;
  controller.abort();
  await calls;
  assert.ok(scriptCallCount <= maxRecheckCount, `${scriptCallCount} script calls`);
});

for (const url of ["memory://", redis.url]) {
  test(`only a pending wait keeps the process alive (${url.split(":")[0]})`, async () => {
    const { stdout } = await runModule(`
      import { Limiter, Store } from "paceline";
      const store = new Store("${url}", { timeoutMs: 20000 });
      const api = new Limiter("1/300ms", { name: "alive", store });
      api.acquire().then(() => api.acquire()).then(() => console.log("waited"));
      const slow = new Limiter("1/day", { name: "cancelled", store });
      const signal = AbortSignal.timeout(50);
      slow.attempt().then(() => slow.acquire("", { signal })).catch(() => {});`);
    assert.equal(stdout, "waited\n");
  });
}

test("blocking a key rejects its many waiters whose timeouts cannot be met", async () => {
  const count = Number(process.env.WAITER_COUNT ?? 10_000);
  const api = new Limiter(`${count * 2}/minute`);
  await api.attempt("", { cost: count * 2 });
  const results = runConcurrently(count, () =>
    api.acquire("", { timeoutMs: 120_000 }).catch((error) => error.name),
  );
  assert.equal(api.stats().waiting, count);
  await api.block("", 3_600_000);
  assert.deepEqual(new Set(await results), new Set(["RateLimited"]));
});
