// Acquiring and releasing one uncontended permit.

import { Redis } from "ioredis";
import { startRedis } from "../../tests/node/support/redis.mjs";
import { compete, print, versioned } from "./harness.mjs";

const ROUND_MS = 200;
const MAX_CONCURRENT = 8;
const host = "127.0.0.1";

const runJob = async () => {};

const CONTENDERS = {
  async paceline(port) {
    const { Limiter } = await import("paceline");
    const options = port ? { name: "permits", store: `redis://${host}:${port}` } : {};
    const limiter = new Limiter(`${MAX_CONCURRENT} concurrent`, options);
    return () => limiter.run(runJob);
  },
  async bottleneck(port) {
    const { default: Bottleneck } = await import("bottleneck");
    const options = port && { id: "permits", datastore: "ioredis", clientOptions: { host, port } };
    const limiter = new Bottleneck({ maxConcurrent: MAX_CONCURRENT, ...options });
    return () => limiter.schedule(runJob);
  },
  async "redis-semaphore"(port) {
    const { Semaphore } = await import("redis-semaphore");
    const client = new Redis(port, host);
    return async () => {
      const semaphore = new Semaphore(client, "permits", MAX_CONCURRENT);
      await semaphore.acquire();
      await runJob().finally(() => semaphore.release());
    };
  },
};

export async function prepare({ contender, port }) {
  const runWithPermit = await CONTENDERS[contender](port);
  return async () => {
    const start = performance.now();
    let callCount = 0;
    for (; performance.now() - start < ROUND_MS; callCount++) await runWithPermit();
    return { micros: ((performance.now() - start) * 1000) / callCount };
  };
}

export async function benchmarkPermits() {
  const redis = await startRedis();
  for (const { name, port, peers, target } of [
    { name: "memory", peers: ["bottleneck"], target: 10 },
    { name: "Redis", port: redis.port, peers: ["bottleneck", "redis-semaphore"], target: 2 },
  ]) {
    const contenders = ["paceline", ...peers].map((contender) => [contender, { contender, port }]);
    const results = await compete(import.meta.url, Object.fromEntries(contenders));
    for (const peer of peers) {
      print("C1", `Node, acquire and release, ${name}`, "µs", results.paceline.micros, {
        peer: versioned(peer),
        value: results[peer].micros,
        target,
      });
    }
  }
  await redis.stop();
}
