import assert from "node:assert/strict";
import { test } from "node:test";
import { MeterProvider, MetricReader } from "@opentelemetry/sdk-metrics";
import { Limiter } from "paceline";
import { registerMetrics as registerOpenTelemetry } from "paceline/opentelemetry";
import { registerMetrics as registerPrometheus } from "paceline/prometheus";
import { Registry } from "prom-client";
import { captureLog, runModule } from "./support/index.mjs";
import { findFreePort } from "./support/redis.mjs";

async function createBusyLimiters(t, name) {
  captureLog(t);
  const store = `redis://127.0.0.1:${await findFreePort()}`;
  const limiters = ["raise", "local"].map(
    (onStoreError) => new Limiter("2/hour", { name, store, onStoreError }),
  );
  await assert.rejects(limiters[0].attempt("secret"));
  for (let call = 0; call < 3; call++) await limiters[1].attempt("secret");
  t.after(() => limiters);
}

test("Prometheus exports the counters of limiters created after registration", async (t) => {
  const registry = new Registry();
  registerPrometheus(registry);
  await createBusyLimiters(t, 'a"b');
  await registry.metrics();
  const text = await registry.metrics();
  assert.deepEqual(text.match(/^.*limiter="a\\"b".*$/gm), [
    'paceline_calls_total{limiter="a\\"b",outcome="allowed"} 2',
    'paceline_calls_total{limiter="a\\"b",outcome="refused"} 1',
    'paceline_degraded_total{limiter="a\\"b"} 3',
    'paceline_errors_total{limiter="a\\"b"} 1',
    'paceline_waiting{limiter="a\\"b"} 0',
  ]);
  assert.doesNotMatch(text, /secret/);
});

test("OpenTelemetry exports the same counters", async (t) => {
  const reader = new (class extends MetricReader {
    async onForceFlush() {}
    async onShutdown() {}
  })();
  registerOpenTelemetry(new MeterProvider({ readers: [reader] }));
  await createBusyLimiters(t, "otel");
  const { metrics } = (await reader.collect()).resourceMetrics.scopeMetrics[0];
  const samples = metrics.flatMap(({ descriptor, dataPoints }) =>
    dataPoints
      .filter(({ attributes }) => attributes.limiter === "otel")
      .map(({ attributes, value }) => [descriptor.name, attributes.outcome, value]),
  );
  assert.deepEqual(samples, [
    ["paceline.calls", "allowed", 2],
    ["paceline.calls", "refused", 1],
    ["paceline.degraded", undefined, 3],
    ["paceline.errors", undefined, 1],
    ["paceline.waiting", undefined, 0],
  ]);
});

test("an exported counter does not fall when its limiter is garbage collected", async () => {
  const { stdout } = await runModule(
    `import { setImmediate } from "node:timers/promises";
    import { Limiter, listLimiters } from "paceline";
    import { registerMetrics } from "paceline/prometheus";
    import { register } from "prom-client";
    registerMetrics();
    globalThis.api = new Limiter("5/hour", { onRefusal: () => api });
    api.tryAcquireSync();
    await register.metrics();
    delete globalThis.api;
    while (listLimiters().length > 0) await setImmediate(gc());
    console.log(await register.metrics());`,
    { flags: ["--expose-gc"] },
  );
  assert.match(stdout, /^paceline_calls_total\{limiter="5\/hour",outcome="allowed"\} 1$/m);
});
