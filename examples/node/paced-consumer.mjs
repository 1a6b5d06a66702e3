// A queue consumer with eight workers that limits its database inserts to 100 a second.

import { setTimeout as sleep } from "node:timers/promises";
import { rateLimit } from "paceline";

const queue = Array.from({ length: 50 }, (_, id) => ({ id }));
const table = [];

async function insertRow(row) {
  await sleep(2);
  table.push(row);
}

// "burst 1" spaces the calls evenly. With "100/s" alone, 100 could start at once.
const insert = rateLimit("100/s burst 1", insertRow, { onLimit: "wait" });

async function runWorker() {
  while (queue.length > 0) await insert(queue.shift());
}

const start = performance.now();
await Promise.all(Array.from({ length: 8 }, runWorker));
console.log(`inserted ${table.length} rows in ${Math.round(performance.now() - start)} ms`);
