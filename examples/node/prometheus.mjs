// Publishes every limiter's counters at /metrics. They are read only when Prometheus scrapes.

import express from "express";
import { rateLimit } from "paceline/express";
import { registerMetrics } from "paceline/prometheus";
import { register } from "prom-client";

registerMetrics();

const app = express();
app.use(rateLimit({ limit: "3/minute", name: "api", exempt: ["/metrics"] }));
app.get("/", (_request, response) => response.send("hello"));
app.get("/metrics", async (_request, response) => {
  response.type(register.contentType).send(await register.metrics());
});

const server = app.listen(process.env.PORT ?? 3000, "127.0.0.1", () => {
  console.log(`http://127.0.0.1:${server.address().port}`);
});
