// Every operation, kind of rule and shape of key, on each store. The cases are in sweep.json.

import { readFileSync } from "node:fs";
import { IncomingMessage, ServerResponse } from "node:http";
import express from "express";
import { MemoryStore } from "express-rate-limit";
import { attemptAll, EventLog, Limiter, Store } from "paceline";
import { rateLimit } from "paceline/express";
import { createTempDirectory } from "../../tests/node/support/index.mjs";
import { startRedis } from "../../tests/node/support/redis.mjs";
import { compete, print, versioned } from "./harness.mjs";

const BATCH = 500;
// Each key has to be charged once before the timing, which takes a store with I/O a while.
const SHARED_KEYS = 200;

function createLimiterCall({ kind, operation, limit }, store) {
  const [limiter, other] = ["first", "second"].map((name) => new Limiter(limit, { name, store }));
  const log = operation === "event" && new EventLog(limit, { name: "log", store });
  return {
    try_acquire:
      kind === "Redis" ? (key) => limiter.attempt(key) : (key) => limiter.attemptSync(key),
    acquire: (key) => limiter.acquire(key),
    peek: async (key) => (await limiter.peek(key)).used || limiter.attempt(key),
    refund: async (key) => (await limiter.attempt(key)).refund(),
    settle: async (key) => (await limiter.attempt(key)).settle(3),
    reset: async (key) => (await limiter.attempt(key)) && limiter.reset(key),
    block: (key) => limiter.block(key, 60_000),
    all: (key) => attemptAll([limiter, other].map((each) => [each, key])),
    event: async (key) => (await log.add(key, "id")) && log.remove(key, "id"),
  }[operation];
}

/** The middleware on one request and response, reused for each call. A refusal sends nothing. */
function createExpressCall({ limit }, store) {
  const request = Object.setPrototypeOf(new IncomingMessage(), express().request);
  const response = new ServerResponse(request);
  const done = (error) => {
    if (error) throw error;
  };
  let user;
  const middleware = rateLimit({ limit, store, key: () => user, handler: () => {} });
  return (key) => {
    user = key;
    middleware(request, response, done);
  };
}

function createPeerCall() {
  const store = new MemoryStore();
  store.init({ windowMs: 3_600_000 });
  return (key) => store.increment(key);
}

export async function prepare(settings) {
  const { kind, url, prefix } = settings;
  const inMemory = url === "memory://";
  const [count, batches] = inMemory
    ? [settings.keys, 100]
    : [Math.min(settings.keys, SHARED_KEYS), 1];
  const keyPrefix = settings.key_prefix.repeat(settings.repeat);
  const store = new Store(url, { prefix, maxBytes: inMemory ? 2 ** 32 : undefined });
  const call = ({ peer: createPeerCall, Express: createExpressCall }[kind] ?? createLimiterCall)(
    settings,
    store,
  );
  async function timeBatch(getKeyIndex) {
    // Joining gives a flat string with no cached hash, like a parsed header.
    const keys = Array.from({ length: BATCH }, (_, n) => [keyPrefix, getKeyIndex(n)].join(""));
    const start = performance.now();
    for (const key of keys) {
      const result = call(key);
      if (result instanceof Promise) await result;
    }
    return performance.now() - start;
  }
  for (let first = 0; first < count; first += BATCH) await timeBatch((n) => (first + n) % count);
  return async () => {
    let elapsed = 0;
    for (let n = 0; n < batches; n++)
      elapsed += await timeBatch(() => Math.floor(Math.random() * count));
    return { ns: (elapsed * 1e6) / (BATCH * batches) };
  };
}

export async function benchmarkAllCases() {
  const sweep = JSON.parse(readFileSync(new URL("../sweep.json", import.meta.url), "utf8"));
  const cases = sweep.cases.map((each) => ({ ...sweep.defaults, ...each }));
  const onAnyStore = cases.filter((each) => !each.only_memory);
  const redis = await startRedis();
  for (const [kind, url, chosen] of [
    ["memory", "memory://", cases],
    ["Express", "memory://", onAnyStore.filter((each) => each.operation === "try_acquire")],
    ["file", `file://${createTempDirectory()}`, onAnyStore],
    ["Redis", redis.url, onAnyStore],
  ]) {
    for (const [index, each] of chosen.entries()) {
      const ours = { ...each, kind, url, prefix: `case${index}` };
      const peers = kind === "memory" &&
        each.compare_with_peer && { peer: { ...ours, kind: "peer" } };
      const results = await compete(import.meta.url, { ours, ...peers });
      print("sweep", `Node, ${kind}: ${each.name}`, "ns", results.ours.ns);
      if (peers) {
        const peer = { peer: versioned("express-rate-limit"), value: results.peer.ns };
        print("keys", `Node, ${each.name}`, "ns", results.ours.ns, peer);
      }
    }
  }
  await redis.stop();
}
