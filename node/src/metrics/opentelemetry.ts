import { type MeterProvider, metrics } from "@opentelemetry/api";
import { checkValue } from "../validation.js";
import { collectSamples, METRICS } from "./collector.js";

/**
 * Exports every limiter, existing or future, through OpenTelemetry. The default is the global
 * provider, so call it after the SDK has started.
 */
export function registerMetrics(meterProvider: MeterProvider = metrics.getMeterProvider()): void {
  checkValue("meterProvider", meterProvider, [
    (value) => typeof Object(value).getMeter === "function",
    "an OpenTelemetry MeterProvider",
  ]);
  const meter = meterProvider.getMeter("paceline");
  for (const metric of METRICS) {
    const [name, options] = [
      `paceline.${metric.name}`,
      { description: metric.help, unit: "{call}" },
    ];
    const instrument = metric.isCounter
      ? meter.createObservableCounter(name, options)
      : meter.createObservableUpDownCounter(name, options);
    instrument.addCallback((result) =>
      collectSamples(metric, (value, labels) => result.observe(value, labels)),
    );
  }
}
