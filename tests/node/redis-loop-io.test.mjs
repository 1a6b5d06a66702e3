// Redis failures while Node's own event loop performs the I/O.

import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Worker } from "node:worker_threads";
import { Limiter, StoreError } from "paceline";
import {
  captureLog,
  createIsolatedStore,
  createTempDirectory,
  waitUntil,
} from "./support/index.mjs";
import { findFreePort, startRedis } from "./support/redis.mjs";

const KEYS = [0, 1, 2, 3, 4, 5, 6, 7];

async function startServer(t, ...args) {
  const server = await startRedis({ args });
  t.after(() => server.stop());
  return server;
}

const buildLimiter = (url, timeoutMs = 30_000) =>
  new Limiter("1000000/day", { name: "api", store: createIsolatedStore(url, { timeoutMs }) });

/** Calls on each key while `disturb` runs, and returns the admitted, failed and stored counts. */
async function runUnderLoad(limiter, disturb) {
  await Promise.all(KEYS.map((key) => limiter.attempt(key)));
  let [admitted, failed, isDone] = [KEYS.length, 0, false];
  const callRepeatedly = async (key) => {
    for (; !isDone; await sleep(1)) {
      try {
        await limiter.attempt(key);
        admitted++;
      } catch (error) {
        assert.ok(error instanceof StoreError, error);
        failed++;
      }
    }
  };
  const disturbance = disturb().finally(() => {
    isDone = true;
  });
  await Promise.all([disturbance, ...KEYS.map(callRepeatedly)]);
  const decisions = await Promise.all(KEYS.map((key) => limiter.peek(key)));
  return { admitted, failed, used: decisions.reduce((sum, { used }) => sum + used, 0) };
}

test("the event loop watches the I/O descriptor", {
  skip: process.platform !== "linux",
}, async (t) => {
  const countWatchers = () =>
    process.report.getReport().libuv.filter(({ type, is_active }) => type === "poll" && is_active)
      .length;
  const limiter = buildLimiter((await startServer(t)).url);
  assert.equal(countWatchers(), 0);
  const call = limiter.attempt();
  assert.equal(countWatchers(), 1);
  assert.equal((await call).used, 1);
});

test("a loop that is blocked for longer than the timeout causes no outage", async (t) => {
  const log = captureLog(t);
  const limiter = buildLimiter((await startServer(t)).url, 500);
  const calls = Array.from({ length: 300 }, () => limiter.attempt());
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 700);
  const used = (await Promise.all(calls)).map((decision) => decision.used);
  assert.deepEqual([used, log], [calls.map((_, index) => index + 1), []]);
});

test("a call that is aborted in flight is refunded", async (t) => {
  const server = await startServer(t);
  const limiter = buildLimiter(server.url);
  await limiter.attempt();
  await server.command("CLIENT", "PAUSE", 500);
  await assert.rejects(limiter.acquire("", { cost: 5, signal: AbortSignal.timeout(50) }), {
    name: "TimeoutError",
  });
  await waitUntil(async () => (await limiter.peek()).used === 1);
});

test("cut connections charge a call at most once", async (t) => {
  captureLog(t);
  const server = await startServer(t);
  let killedCount = 0;
  const { admitted, failed, used } = await runUnderLoad(buildLimiter(server.url), async () => {
    for (let round = 0; round < 8; round++) {
      killedCount += await server.command("CLIENT", "KILL", "TYPE", "normal");
      await sleep(60);
    }
  });
  assert.ok(
    killedCount > 2 && admitted <= used && used <= admitted + failed,
    `${[admitted, used]}`,
  );
});

test("resharding fails no call", async (t) => {
  const [directory, busPorts] = [
    createTempDirectory(),
    [await findFreePort(), await findFreePort()],
  ];
  const startNode = (port) =>
    startServer(
      t,
      "--cluster-enabled",
      "yes",
      "--cluster-port",
      port,
      "--cluster-config-file",
      `${directory}/${port}`,
    );
  const nodes = await Promise.all(busPorts.map(startNode));
  const [source, target] = nodes;
  await source.command("CLUSTER", "ADDSLOTS", ...Array(16384).keys());
  await source.command("CLUSTER", "MEET", "127.0.0.1", target.port, busPorts[1]);
  for (const node of nodes) {
    await waitUntil(async () => (await node.command("CLUSTER", "INFO")).includes("state:ok"));
  }
  const [sourceId, targetId] = await Promise.all(
    nodes.map((node) => node.command("CLUSTER", "MYID")),
  );
  const limiter = buildLimiter(source.url.replace("redis:", "redis+cluster:"));
  const { admitted, failed, used } = await runUnderLoad(limiter, async () => {
    for (const key of await source.command("KEYS", "*")) {
      const slot = await source.command("CLUSTER", "KEYSLOT", key);
      await target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", sourceId);
      await source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", targetId);
      await source.command("MIGRATE", "127.0.0.1", target.port, key, 0, 30_000);
      await sleep(20);
      for (const node of [target, source])
        await node.command("CLUSTER", "SETSLOT", slot, "NODE", targetId);
    }
  });
  assert.deepEqual([failed, used, await source.command("KEYS", "*:api:*")], [0, admitted, []]);
});

test("calls follow a Sentinel failover", async (t) => {
  captureLog(t);
  const directory = createTempDirectory();
  const master = await startServer(t, "--repl-diskless-sync-delay", 0);
  const replica = await startServer(t, "--replicaof", "127.0.0.1", master.port, "--dir", directory);
  await waitUntil(async () => (await replica.command("INFO")).includes("master_link_status:up"));
  writeFileSync(`${directory}/sentinel.conf`, `sentinel monitor main 127.0.0.1 ${master.port} 1\n`);
  const sentinel = await startRedis({
    configFile: `${directory}/sentinel.conf`,
    args: ["--sentinel"],
  });
  t.after(() => sentinel.stop());
  const limiter = buildLimiter(`${sentinel.url.replace("redis:", "redis+sentinel:")}/main`);
  const { admitted, failed, used } = await runUnderLoad(limiter, async () => {
    await waitUntil(() => sentinel.command("SENTINEL", "FAILOVER", "main").catch(() => false));
    await waitUntil(async () => (await replica.countScriptCalls()) > 20);
  });
  assert.ok(KEYS.length < used && used <= admitted + failed, `${[admitted, used]}`);
});

test("a worker that is terminated with calls in flight leaves the others working", async (t) => {
  const { url } = await startServer(t);
  const source = `
    import { parentPort } from "node:worker_threads";
    import { Limiter } from ${JSON.stringify(import.meta.resolve("paceline"))};
    const limiter = new Limiter("1000000/day", { name: "worker", store: ${JSON.stringify(url)}, onStoreError: "deny" });
    for (let count = 0; ; count++) {
      await limiter.attempt();
      if (count === 20) parentPort.postMessage("busy");
    }`;
  const limiter = buildLimiter(url);
  for (let round = 1; round <= 3; round++) {
    const worker = new Worker(new URL(`data:text/javascript,${encodeURIComponent(source)}`));
    await once(worker, "message");
    await worker.terminate();
    assert.equal((await limiter.attempt()).used, round);
  }
});
