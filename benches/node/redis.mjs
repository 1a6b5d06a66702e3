// Decisions on a loopback Redis.

import { Cluster, Redis } from "ioredis";
import { createTempDirectory, waitUntil } from "../../tests/node/support/index.mjs";
import { findFreePort, startRedis } from "../../tests/node/support/redis.mjs";
import {
  address,
  compete,
  createRandomKeys,
  expectAdmitted,
  print,
  versioned,
} from "./harness.mjs";

const CLIENTS = 10_000;
const PEERS = ["rate-limit-redis", "rate-limiter-flexible"];

const CONTENDERS = {
  async paceline({ port, cluster, count, suffix = "" }) {
    const { Limiter } = await import("paceline");
    const limiter = new Limiter(`${count}/hour${suffix}`, {
      name: `n${process.pid}`,
      store: `${cluster ? "redis+cluster" : "redis"}://127.0.0.1:${port}`,
    });
    return [(key) => limiter.attempt(key), (decision) => decision.allowed];
  },
  async "rate-limit-redis"({ count }, client) {
    const { RedisStore } = await import("rate-limit-redis");
    const store = new RedisStore({
      prefix: `n${process.pid}:`,
      sendCommand: (...commandArguments) => client.call(...commandArguments),
    });
    await store.init({ windowMs: 3_600_000 });
    return [(key) => store.increment(key), (info) => info.totalHits <= count];
  },
  async "rate-limiter-flexible"({ count }, client) {
    const { RateLimiterRedis } = await import("rate-limiter-flexible");
    const limiter = new RateLimiterRedis({
      storeClient: client,
      keyPrefix: `n${process.pid}`,
      points: count,
      duration: 3600,
    });
    return [(key) => limiter.consume(key), () => true];
  },
};

async function getServerCpuSeconds(client) {
  const info = await client.info("cpu");
  return [...info.matchAll(/^used_cpu_(?:sys|user):([\d.]+)/gm)].reduce(
    (sum, [, seconds]) => sum + Number(seconds),
    0,
  );
}

export async function prepare({
  contender,
  admits,
  concurrency,
  calls,
  enableAutoPipelining,
  ...settings
}) {
  const server = { host: "127.0.0.1", port: settings.port };
  const client = settings.cluster
    ? new Cluster([server])
    : new Redis({ ...server, enableAutoPipelining });
  const [decide, isAllowed] = await CONTENDERS[contender](
    { ...settings, count: admits ? 1_000_000 : 1 },
    client,
  );

  async function countAdmitted(keys, inFlight) {
    let admitted = 0;
    async function runCaller() {
      while (keys.length > 0) {
        try {
          if (isAllowed(await decide(keys.pop()))) admitted++;
        } catch (refusal) {
          if (refusal instanceof Error) throw refusal;
        }
      }
    }
    await Promise.all(Array.from({ length: inFlight }, runCaller));
    return admitted;
  }

  await countAdmitted(
    Array.from({ length: CLIENTS }, (_, n) => address(n)),
    256,
  );
  return async () => {
    const keys = createRandomKeys(calls, CLIENTS);
    const [cpuBefore, start] = [await getServerCpuSeconds(client), performance.now()];
    const admitted = await countAdmitted(keys, concurrency);
    const rate = (calls * 1000) / (performance.now() - start);
    expectAdmitted(admitted, calls, admits);
    return { rate, cpu: (((await getServerCpuSeconds(client)) - cpuBefore) * 1e6) / calls };
  };
}

const LOADS = [
  { concurrency: 1, calls: 1500, rateTarget: 1, cpuTarget: 1 / 1.2 },
  { concurrency: 16, calls: 8000, rateTarget: 2 },
  { concurrency: 256, calls: 20_000, rateTarget: 4, cpuTarget: 3 },
];

function findBestPeer(results, names, field, sign) {
  return names
    .map((peer) => ({ peer, value: results[peer][field] }))
    .sort((a, b) => sign * (b.value - a.value))[0];
}

export async function benchmarkConcurrency() {
  for (const { concurrency, calls, rateTarget, cpuTarget } of LOADS) {
    for (const admits of [true, false]) {
      const redis = await startRedis();
      const ours = { contender: "paceline", port: redis.port, admits, concurrency, calls };
      const describePeers = (label, enableAutoPipelining) =>
        Object.fromEntries(
          PEERS.map((contender) => [
            versioned(contender) + label,
            { ...ours, contender, enableAutoPipelining },
          ]),
        );
      const peers = describePeers("", false);
      // The peers' docs do not enable ioredis's auto-pipelining, so that comparison has no target.
      const pipelinedPeers = concurrency === 256 && describePeers(", auto-pipelined", true);
      const results = await compete(import.meta.url, { ours, ...peers, ...pipelinedPeers });
      await redis.stop();
      const name = `Node, ${concurrency} in flight, ${admits ? "admits" : "refuses"}`;
      const printRate = (group, target) =>
        print("D1", name, "/s", results.ours.rate, {
          ...findBestPeer(results, Object.keys(group), "rate", 1),
          higher: true,
          target,
        });
      printRate(peers, rateTarget);
      if (pipelinedPeers) printRate(pipelinedPeers);
      if (cpuTarget === undefined) continue;
      print("D3", name, "µs", results.ours.cpu, {
        ...findBestPeer(results, Object.keys(peers), "cpu", -1),
        target: cpuTarget,
      });
    }
  }
}

export async function benchmarkTwoRules() {
  const redis = await startRedis();
  const { concurrency, calls } = LOADS.at(-1);
  const oneRule = { contender: "paceline", port: redis.port, admits: true, concurrency, calls };
  const twoRules = { ...oneRule, suffix: "; 10000000/day" };
  const results = await compete(import.meta.url, { oneRule, twoRules });
  await redis.stop();
  print("D6", "Node, two rules, 256 in flight", "/s", results.twoRules.rate, {
    peer: "one rule",
    value: results.oneRule.rate,
    higher: true,
    target: 0.7,
  });
}

async function startCluster(directory) {
  const nodes = [];
  for (const [first, last] of [
    [0, 5460],
    [5461, 10922],
    [10923, 16383],
  ]) {
    const bus = await findFreePort();
    const args = [
      "--cluster-enabled",
      "yes",
      "--cluster-port",
      bus,
      "--cluster-config-file",
      `${directory}/${bus}.conf`,
    ];
    const node = await startRedis({ args });
    await node.command("CLUSTER", "ADDSLOTSRANGE", first, last);
    await nodes[0]?.command("CLUSTER", "MEET", "127.0.0.1", node.port, bus);
    nodes.push(node);
  }
  for (const node of nodes) {
    await waitUntil(async () =>
      (await node.command("CLUSTER", "INFO")).includes("cluster_state:ok"),
    );
  }
  return nodes;
}

export async function benchmarkCluster() {
  const nodes = await startCluster(createTempDirectory());
  const peer = "rate-limiter-flexible";
  for (const admits of [true, false]) {
    const ours = {
      contender: "paceline",
      port: nodes[0].port,
      cluster: true,
      admits,
      concurrency: 256,
      calls: 15_000,
    };
    const results = await compete(import.meta.url, { ours, peer: { ...ours, contender: peer } });
    print("cluster", `Node, 3 masters, ${admits ? "admits" : "refuses"}`, "/s", results.ours.rate, {
      peer: versioned(peer),
      value: results.peer.rate,
      higher: true,
    });
  }
  await Promise.all(nodes.map((node) => node.stop()));
}
