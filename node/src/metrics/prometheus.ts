import { Counter, Gauge, type Registry, type RegistryContentType, register } from "prom-client";
import { checkValue } from "../validation.js";
import { collectSamples, METRICS } from "./collector.js";

/** Exports every limiter, existing or future, through prom-client. Counters are read on scrape. */
export function registerMetrics(registry: Registry<RegistryContentType> = register): void {
  checkValue("registry", registry, [
    (value) => typeof Object(value).registerMetric === "function",
    "a prom-client Registry",
  ]);
  for (const metric of METRICS) {
    const name = `paceline_${metric.name}${metric.isCounter ? "_total" : ""}`;
    if (registry.getSingleMetric(name) !== undefined) continue;
    const instrument: Counter | Gauge = new (metric.isCounter ? Counter : Gauge)({
      name,
      help: metric.help,
      labelNames: ["limiter", ...Object.keys(metric.fields[0][1])],
      registers: [registry as Registry],
      collect() {
        instrument.reset();
        collectSamples(metric, (value, labels) => instrument.inc(labels, value));
      },
    });
  }
}
