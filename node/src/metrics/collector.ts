// Sums the limiters' counters by label, for the exporters. Keys are never labels.

import { type Limiter, listLimiters, type Stats } from "../limiter.js";

/** One exported metric. `fields` maps each counter of {@link Stats} to its extra labels. */
export interface MetricDefinition {
  name: string;
  help: string;
  isCounter: boolean;
  fields: [field: keyof Stats, labels: Record<string, string>][];
}

export const METRICS: MetricDefinition[] = [
  {
    name: "calls",
    help: "Calls that were decided, by outcome.",
    isCounter: true,
    fields: [
      ["allowed", { outcome: "allowed" }],
      ["refused", { outcome: "refused" }],
    ],
  },
  {
    name: "degraded",
    help: "Calls that were decided without the store.",
    isCounter: true,
    fields: [["degraded", {}]],
  },
  {
    name: "errors",
    help: "Calls that failed with a store error.",
    isCounter: true,
    fields: [["errors", {}]],
  },
  { name: "waiting", help: "Calls that are waiting.", isCounter: false, fields: [["waiting", {}]] },
];

const COUNTER_FIELDS = ["allowed", "refused", "degraded", "errors"] as const;
const ZERO_STATS: Stats = { allowed: 0, refused: 0, degraded: 0, errors: 0, waiting: 0 };

// Totals grow by differences, so that a counter does not fall when a limiter is collected.
const previousStats = new WeakMap<Limiter, Stats>();
const totalsByLabel = new Map<string, Stats>();

function updateTotals(): void {
  for (const totals of totalsByLabel.values()) totals.waiting = 0;
  for (const limiter of listLimiters()) {
    const label = limiter.name ?? limiter.label ?? limiter.limit;
    const totals = totalsByLabel.get(label) ?? { ...ZERO_STATS };
    const [stats, previous] = [limiter.stats(), previousStats.get(limiter) ?? ZERO_STATS];
    for (const field of COUNTER_FIELDS) totals[field] += stats[field] - previous[field];
    totals.waiting += stats.waiting;
    totalsByLabel.set(label, totals);
    previousStats.set(limiter, stats);
  }
}

/** Calls `record` with each current sample of `metric`. */
export function collectSamples(
  metric: MetricDefinition,
  record: (value: number, labels: Record<string, string>) => void,
): void {
  updateTotals();
  for (const [limiter, totals] of totalsByLabel) {
    for (const [field, labels] of metric.fields) record(totals[field], { limiter, ...labels });
  }
}
