// One decision in memory.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import {
  address,
  compete,
  createRandomKeys,
  expectAdmitted,
  KEY_SHAPES,
  print,
  versioned,
} from "./harness.mjs";

const HOUR = 3_600_000;
const BATCH = 1000;
const BATCHES = 100;

// Every decision is stored here, so that V8 must really build it.
export let latest;

function countSync(decide, isAllowed) {
  return (keys) => {
    let admitted = 0;
    for (const key of keys) {
      latest = decide(key);
      if (isAllowed(latest)) admitted++;
    }
    return admitted;
  };
}

function countAsync(decide, isAllowed) {
  return async (keys) => {
    let admitted = 0;
    for (const key of keys) {
      try {
        latest = await decide(key);
        if (isAllowed(latest)) admitted++;
      } catch (refusal) {
        latest = refusal;
      }
    }
    return admitted;
  };
}

const CONTENDERS = {
  async paceline({ count, kind = "", source, clients, promises }) {
    const { Limiter, Policy } = await import("paceline");
    const getPlan = (key) => `${count + (key.length % 4)}/hour`;
    let limiter = new Limiter(
      `${count}/hour ${kind}`,
      source === "limitFor" ? { limitFor: getPlan } : {},
    );
    if (source === "policy") {
      const { createTempDirectory } = await import("../../tests/node/support/index.mjs");
      const path = join(createTempDirectory(), "limits.toml");
      const keys = Array.from(
        { length: clients },
        (_, n) => `"${address(n)}" = "${getPlan(address(n))}"`,
      );
      writeFileSync(
        path,
        `[limiters.api]\nlimit = "1/hour"\n[limiters.api.keys]\n${keys.join("\n")}`,
      );
      limiter = Policy.load(path).limiter("api");
    }
    return promises
      ? countAsync(
          (key) => limiter.attempt(key),
          (decision) => decision.allowed,
        )
      : countSync(
          (key) => limiter.attemptSync(key),
          (decision) => decision.allowed,
        );
  },
  async "express-rate-limit"({ count }) {
    const store = new (await import("express-rate-limit")).MemoryStore();
    store.init({ windowMs: HOUR });
    return countAsync(
      (key) => store.increment(key),
      (info) => info.totalHits <= count,
    );
  },
  async "rate-limiter-flexible"({ count }) {
    const { RateLimiterMemory } = await import("rate-limiter-flexible");
    const limiter = new RateLimiterMemory({ points: count, duration: HOUR / 1000 });
    return countAsync(
      (key) => limiter.consume(key),
      () => true,
    );
  },
  async "@joint-ops/hitlimit"({ count }) {
    const store = (await import("@joint-ops/hitlimit")).memoryStore();
    return countSync(
      (key) => store.hit(key, HOUR, count),
      (hit) => hit.count <= count,
    );
  },
};

function getResidentBytes() {
  globalThis.gc();
  const { rss, heapTotal, heapUsed } = process.memoryUsage();
  return rss - (heapTotal - heapUsed);
}

export async function prepare({ contender, admits, ...settings }) {
  const { clients, keyShape = "IPv4" } = settings;
  const createKey = KEY_SHAPES[keyShape];
  const count = settings.count ?? (admits ? 1_000_000 : 1);
  const countAdmitted = await CONTENDERS[contender]({ ...settings, count });
  const before = settings.measuresMemory && getResidentBytes();
  for (let first = 0; first < clients; first += BATCH) {
    await countAdmitted(Array.from({ length: BATCH }, (_, n) => createKey(first + n)));
  }
  if (settings.measuresMemory)
    return () => ({
      bytes: (getResidentBytes() - before) / clients,
      alive: +Boolean(countAdmitted),
    });
  return async () => {
    let [elapsed, admitted] = [0, 0];
    for (let batch = 0; batch < BATCHES; batch++) {
      const keys = createRandomKeys(BATCH, clients, createKey);
      const start = performance.now();
      admitted += await countAdmitted(keys);
      elapsed += performance.now() - start;
    }
    expectAdmitted(admitted, BATCH * BATCHES, admits);
    return { ns: (elapsed * 1e6) / (BATCH * BATCHES) };
  };
}

const N1_TARGETS = { "14-byte": 3, "36-byte": 2.5, "non-ASCII": 2 };

export async function benchmarkDecisions() {
  const [mainPeer, ...otherPeers] = Object.keys(CONTENDERS).slice(1);
  const cases = [
    ...Object.keys(N1_TARGETS).map((keyShape) => ({ keyShape, size: "10k", clients: 1e4 })),
    ...["14-byte", "36-byte"].map((keyShape) => ({ keyShape, size: "1M", clients: 1e6 })),
  ];
  for (const { keyShape, size, clients } of cases) {
    for (const admits of [true, false]) {
      const ours = { contender: "paceline", keyShape, clients, admits };
      const isDetailed = keyShape === "14-byte" && size === "10k";
      const results = await compete(import.meta.url, {
        attemptSync: ours,
        [mainPeer]: { ...ours, contender: mainPeer },
        ...(isDetailed && {
          "attemptSync, fixed": { ...ours, kind: "fixed" },
          "await attempt": { ...ours, promises: true },
          ...Object.fromEntries(otherPeers.map((contender) => [contender, { ...ours, contender }])),
        }),
      });
      const printCase = (name, peer, target) =>
        print(
          "N1",
          `${name}, ${size} ${keyShape} keys, ${admits ? "admits" : "refuses"}`,
          "ns",
          results[name].ns,
          { peer: versioned(peer), value: results[peer].ns, target },
        );
      printCase("attemptSync", mainPeer, N1_TARGETS[keyShape]);
      if (!isDetailed) continue;
      printCase("attemptSync, fixed", mainPeer, N1_TARGETS[keyShape]);
      printCase("await attempt", mainPeer);
      for (const peer of otherPeers) printCase("attemptSync", peer);
    }
  }
}

export async function benchmarkBytesPerKey() {
  const ours = {
    contender: "paceline",
    kind: "burst 100",
    count: 1,
    clients: 1e6,
    measuresMemory: true,
  };
  const peer = "express-rate-limit";
  const results = await compete(import.meta.url, { ours, peer: { ...ours, contender: peer } });
  print("R4", "Node, bucket, 1M IPv4 keys", "B", results.ours.bytes, {
    peer: versioned(peer),
    value: results.peer.bytes,
  });
}

export async function benchmarkDynamicLimits() {
  const plain = { contender: "paceline", clients: 100_000, admits: true };
  const sources = {
    limitFor: { ...plain, source: "limitFor" },
    policy: { ...plain, source: "policy" },
  };
  const results = await compete(import.meta.url, { plain, ...sources });
  for (const source in sources) {
    print("accounts", `Node, ${source}, 100,000 accounts`, "ns", results[source].ns, {
      peer: "a plain decision",
      value: results.plain.ns,
      target: 0.67,
    });
  }
}
