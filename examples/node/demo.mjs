// An Express app that allows each client three requests a minute, and a client that sends five.

import { once } from "node:events";
import express from "express";
import { rateLimit } from "paceline/express";

const app = express();
app.use(rateLimit({ limit: "3/minute" }));
app.get("/", (_request, response) => response.send("hello"));

const server = app.listen(0, "127.0.0.1");
await once(server, "listening");

console.log("Express, 3/minute for each client:");
for (let call = 1; call <= 5; call++) {
  const response = await fetch(`http://127.0.0.1:${server.address().port}/`);
  const { ok, status, headers } = response;
  const detail = ok
    ? `${headers.get("X-RateLimit-Remaining")} left`
    : `retry after ${headers.get("Retry-After")} s`;
  console.log(`  request ${call}: ${status} ${await response.text()} (${detail})`);
}
server.close();
