// Waiting calls.

import { compete, median, print, versioned } from "./harness.mjs";

const WAITERS = 10_000;

async function createPacelineAcquire(limit) {
  const limiter = new (await import("paceline")).Limiter(limit);
  return () => limiter.acquire();
}

/** One consumer drains a full bucket, and is then timed for half a second's worth of permits. */
async function measureSteadyRate({ rate }) {
  const burst = Math.max(2, rate / 50);
  const start = performance.now();
  const acquire = await createPacelineAcquire(`${rate}/s burst ${burst}`);
  for (let call = 0; call < burst + 1; call++) await acquire();
  const steady = performance.now();
  for (let call = 1; call <= rate / 2; call++) {
    await acquire();
    if (call + 1 > ((performance.now() - start) * rate) / 1000) throw new Error("over the limit");
  }
  return { percent: 50_000 / (performance.now() - steady) };
}

async function createBottleneckAcquire() {
  const { default: Bottleneck } = await import("bottleneck");
  const limiter = new Bottleneck({
    reservoir: 2500,
    reservoirRefreshAmount: 2500,
    reservoirRefreshInterval: 250,
  });
  return () => limiter.schedule(async () => {});
}

async function measureQueueCpu({ contender }) {
  const acquire = await (contender === "paceline"
    ? createPacelineAcquire("2500/250ms fixed")
    : createBottleneckAcquire());
  const before = process.cpuUsage();
  await Promise.all(Array.from({ length: WAITERS }, acquire));
  const { user, system } = process.cpuUsage(before);
  return { ms: (user + system) / 1000 };
}

export function prepare(settings) {
  return () => (settings.rate ? measureSteadyRate(settings) : measureQueueCpu(settings));
}

export async function benchmarkAchievedRate() {
  for (const rate of [10, 1000, 50_000]) {
    const { ours } = await compete(import.meta.url, { ours: { rate } }, { warm: false });
    print("rate", `Node, achieved rate at ${rate}/s`, "%", ours.percent, {
      peer: "the limit",
      value: 100,
      higher: true,
      target: 0.98,
    });
  }
}

export async function benchmarkWaiterCpu() {
  const contenders = { ours: { contender: "paceline" }, peer: { contender: "bottleneck" } };
  // A round of bottleneck mostly sleeps, for half a minute, so the five rounds run side by side.
  const round = () => compete(import.meta.url, contenders, { warm: false, rounds: 1 });
  const rounds = await Promise.all(Array.from({ length: 5 }, round));
  const [ours, peer] = ["ours", "peer"].map((name) => ({
    ms: median(rounds.map((r) => r[name].ms)),
  }));
  print("waiters", "Node, CPU for 10,000 waiters", "ms", ours.ms, {
    peer: versioned("bottleneck"),
    value: peer.ms,
    target: 2,
  });
}
