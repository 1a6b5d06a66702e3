// Serves every adapter from three node:cluster workers, and prints how many requests each admitted.

import cluster from "node:cluster";
import { once } from "node:events";

if (cluster.isPrimary) {
  const workers = [cluster.fork(), cluster.fork(), cluster.fork()];
  const reports = await Promise.all(workers.map((worker) => once(worker, "message")));
  const totals = {};
  for (const [name, count] of reports.flatMap(([counts]) => counts))
    totals[name] = (totals[name] ?? 0) + count;
  console.log(JSON.stringify(totals));
  for (const worker of workers) worker.kill();
} else {
  const { Limiter } = await import("paceline");
  const { FRAMEWORKS } = await import("./frameworks.mjs");
  const { collectStatuses } = await import("./index.mjs");
  const routes = { "/": async () => ({}) };
  const counts = [];
  for (const [name, framework] of Object.entries(FRAMEWORKS)) {
    for (const [variant, limit, isPerRoute] of [
      ["text", "4/hour", false],
      ["Limiter", new Limiter("4/hour"), false],
      ["route", "4/hour", true],
    ]) {
      const url = await framework.serve({ after() {} }, { stack: [{ limit }], routes, isPerRoute });
      // A new connection for each request lets the primary distribute them.
      const statuses = await collectStatuses(url, ...Array(5).fill(["/", { connection: "close" }]));
      counts.push([`${name}, ${variant}`, statuses.filter((status) => status === 200).length]);
    }
  }
  process.send(counts);
}
