import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { Worker } from "node:worker_threads";
import express from "express";
import Fastify from "fastify";
import { Limiter, StoreError } from "paceline";
import { rateLimit } from "paceline/express";
import plugin from "paceline/fastify";
import {
  captureLog,
  collectStatuses,
  countValues,
  createIsolatedStore,
  ROOT,
  runConcurrently,
  runModule,
  serveApp,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";
import { findFreePort, startRedis } from "./support/redis.mjs";

const redis = await startRedisForFile();

async function startRedisForTest(t, options) {
  const server = await startRedis(options);
  t.after(() => server.stop());
  return server;
}

const isReachable = (api) =>
  api.peek().then(
    () => true,
    () => false,
  );

test("a limiter created while Redis is down reconnects, and logs outage and recovery", async (t) => {
  const log = captureLog(t);
  const port = await findFreePort();
  const api = new Limiter("5/hour", { name: "api", store: `redis://127.0.0.1:${port}` });
  await assert.rejects(api.attempt(), { name: "StoreError", code: "PACELINE_STORE" });
  await startRedisForTest(t, { port });
  await waitUntil(() => isReachable(api));
  await waitUntil(() => log.length >= 2);
  assert.deepEqual([log[0].slice(0, 5), log.at(-1).slice(0, 5)], ["warn:", "info:"]);
});

test("each onStoreError value applies to limiters and middleware on a stopped Redis", async (t) => {
  captureLog(t);
  const server = await startRedisForTest(t);
  const options = { name: "api", store: createIsolatedStore(server.url, { timeoutMs: 200 }) };
  const raising = new Limiter("2/hour", options);
  await waitUntil(() => isReachable(raising));
  server.freeze();

  await assert.rejects(raising.attempt(), StoreError);
  await assert.rejects(raising.acquire(), StoreError);
  const expected = {
    allow: [true, true, true],
    deny: [false, false, false],
    local: [true, true, false],
  };
  for (const [onStoreError, allowed] of Object.entries(expected)) {
    const api = new Limiter("2/hour", { ...options, onStoreError });
    const decisions = [await api.attempt(), await api.attempt(), await api.attempt()];
    assert.deepEqual(
      decisions.map((decision) => [decision.allowed, decision.degraded]),
      allowed.map((a) => [a, true]),
    );
    assert.equal(api.stats().degraded, 3);
  }

  const apps = [
    [express().use(rateLimit({ limit: raising })), 503],
    [express().use(rateLimit({ ...options, passOnStoreError: true })), 404],
    [Fastify().register(plugin, { limit: raising }), 503],
  ];
  for (const [app, status] of apps)
    assert.deepEqual(await collectStatuses(await serveApp(t, app), "/"), [status]);
  server.thaw();
  await waitUntil(() => isReachable(raising));
});

test("a call after SCRIPT FLUSH is charged once, and every key has a TTL", async (t) => {
  const server = await startRedisForTest(t);
  const api = new Limiter("5/hour", { name: "api", store: createIsolatedStore(server.url) });
  await (await api.attempt("a")).settle(2);
  await server.command("SCRIPT", "FLUSH");
  assert.equal((await api.attempt("a")).used, 3);
  await api.block("b", 60_000);
  const keys = await server.command("KEYS", "*");
  assert.ok(keys.length >= 2);
  for (const key of keys) assert.ok((await server.command("PTTL", key)) > 0, key);
});

test("an outage is logged to stderr by default, and to a logger even at exit", async () => {
  const url = `redis://:hunter2@127.0.0.1:${await findFreePort()}`;
  const call = `await new Limiter("1/s", { name: "a", store: "${url}", onStoreError: "allow" }).attempt();`;
  const imports = 'import { Limiter, setLogger } from "paceline";';
  const withoutLogger = await runModule(`${imports} ${call}`);
  assert.match(withoutLogger.stderr, /^paceline: .*127\.0\.0\.1/);
  assert.doesNotMatch(withoutLogger.stderr, /hunter2/);
  const withLogger = await runModule(`${imports} setLogger(console.log); ${call} process.exit();`);
  assert.match(withLogger.stdout, /^warn .*127\.0\.0\.1/);
  assert.equal(withLogger.stderr, "");
});

test("two leasing limiters together admit at most the limit", async () => {
  const store = createIsolatedStore(redis.url);
  const limiters = await runConcurrently(
    2,
    () => new Limiter("5000/day", { name: "api", store, lease: true }),
  );
  let admitted = 0;
  await waitUntil(async () => {
    admitted +=
      countValues(await runConcurrently(1000, (n) => limiters[n % 2].tryAcquire())).true ?? 0;
    return admitted >= 4750;
  });
  admitted +=
    countValues(await runConcurrently(6000, (n) => limiters[n % 2].tryAcquire())).true ?? 0;
  assert.ok(admitted <= 5000, `admitted ${admitted}`);
});

test("a credentials function supplies the rotated password for a new connection", async (t) => {
  captureLog(t);
  const server = await startRedisForTest(t);
  const setPassword = (password) =>
    server.command("ACL", "SETUSER", "app", "reset", "on", `>${password}`, "~*", "+@all");
  let password = "first";
  await setPassword(password);
  const credentials = async () => ({ username: "app", password });
  const api = new Limiter("5/hour", {
    name: "api",
    store: createIsolatedStore(server.url, { credentials }),
  });
  await api.attempt();
  password = "second";
  await setPassword(password);
  assert.ok((await server.command("CLIENT", "KILL", "USER", "app")) > 0);
  await waitUntil(() => isReachable(api));
  assert.equal((await api.attempt()).used, 2);
  assert.match(await server.command("CLIENT", "LIST"), /user=app/);
});

test("an error or invalid result from credentials is a StoreError", async (t) => {
  captureLog(t);
  const cases = [
    [() => assert.fail("token service down"), /token service down/],
    [async () => ({ token: "hunter2" }), /credentials must return a password/],
  ];
  for (const [credentials, message] of cases) {
    const store = createIsolatedStore(redis.url, { credentials });
    await assert.rejects(new Limiter("5/hour", { name: "api", store }).attempt(), {
      name: "StoreError",
      message,
    });
  }
  assert.throws(() => createIsolatedStore("memory://", { credentials: () => "" }), {
    name: "ConfigError",
  });
});

test("the connections of dropped stores are closed", async (t) => {
  const server = await startRedisForTest(t);
  const { stdout } = await runModule(
    `import { readdirSync } from "node:fs";
    import { setTimeout } from "node:timers/promises";
    import { Limiter, Store } from "paceline";
    const countDescriptors = () => readdirSync("/proc/self/fd").length;
    const useStore = (index) => {
      const store = new Store("${server.url}", { timeoutMs: 20000 + index });
      return new Limiter("1000/hour", { name: "api", store }).tryAcquire();
    };
    await useStore(0);
    const before = countDescriptors();
    for (let index = 1; index <= 50; index++) await useStore(index);
    console.log("opened");
    while (countDescriptors() > before + 5) await setTimeout(50, gc());`,
    { flags: ["--expose-gc"] },
  );
  assert.equal(stdout, "opened\n");
});

function buildWorkerSource(url, body) {
  return `const { parentPort } = require("node:worker_threads");
    const { Limiter, Store, setLogger } = require(${JSON.stringify(ROOT)});
    const store = new Store("${url}", { timeoutMs: 20000 });
    ${body}`;
}

for (const url of ["memory://", redis.url]) {
  const kind = url.split(":")[0];

  test(`worker threads share a named limit (${kind})`, async () => {
    const main = new Limiter("100/hour", { name: "threads", store: url });
    const source = buildWorkerSource(
      url,
      `
      const api = new Limiter("100/hour", { name: "threads", store });
      Promise.all(Array.from({ length: 250 }, () => api.tryAcquire()))
        .then((results) => parentPort.postMessage(results.filter(Boolean).length));`,
    );
    const counts = await runConcurrently(4, () =>
      once(new Worker(source, { eval: true }), "message"),
    );
    assert.equal(
      counts.flat().reduce((sum, count) => sum + count),
      100,
    );
    assert.equal(await main.tryAcquire(), false);
  });

  test(`worker threads terminate cleanly with pending calls, waiters and lookups (${kind})`, async () => {
    const source = buildWorkerSource(
      url,
      `
      setLogger(() => {});
      const api = new Limiter("1000/s burst 10", { name: "busy", store });
      const slow = new Limiter("10/day", { name: "queued", store });
      new Limiter("1/s", { limitFor: () => new Promise(() => {}) }).attempt();
      for (let n = 0; n < 50; n++) (async () => { for (;;) await api.acquire(n); })();
      slow.attempt().then(() => { slow.acquire("", { cost: 10 }); parentPort.postMessage("busy"); });`,
    );
    const { stdout } = await runModule(`
      import { once } from "node:events";
      import { Worker } from "node:worker_threads";
      for (let round = 0; round < 8; round++) {
        const worker = new Worker(${JSON.stringify(source)}, { eval: true, execArgv: [] });
        await once(worker, "message");
        await worker.terminate();
      }
      const { Limiter } = await import("paceline");
      console.log(await new Limiter("10/day", { name: "queued", store: "${url}" }).tryAcquire());`);
    assert.equal(stdout, "true\n");
  });
}
