// The Node worker of run.py, which describes it.

import assert from "node:assert/strict";
import { Limiter, Store } from "paceline";

const [limit, loads] = JSON.parse(process.argv[2]);
const pacer = new Limiter("10/s burst 1");
const limiters = loads.map(([store, calls]) => [new Limiter(limit, { name: "node", store }), calls]);
let keyIndex = 0;

async function timeCalls(limiter, calls) {
  const times = [];
  while (times.length < calls) {
    const key = `${["user", "a-key-that-is-too-long-to-be-stored-inline"][++keyIndex % 2]}:${keyIndex}`;
    const start = performance.now();
    assert.ok((await limiter.attempt(key)).allowed);
    times.push(Math.round((performance.now() - start) * 1e6));
  }
  return times;
}

/** A distinct `timeoutMs` keeps the store from reusing the connections of an earlier one. */
async function useTemporaryLimiter(url, iteration) {
  const store = new Store(url, { prefix: `node${iteration}`, timeoutMs: 5000 + iteration });
  assert.ok((await new Limiter(limit, { name: "temporary", store }).attempt()).allowed);
}

for (let iteration = 0; await pacer.acquire(); iteration++) {
  if (iteration % 5 === 0) for (const [url] of loads) await useTemporaryLimiter(url, iteration);
  const times = [];
  for (const [limiter, calls] of limiters) times.push(await timeCalls(limiter, calls));
  console.log(JSON.stringify(times));
}
