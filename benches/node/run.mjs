// Prints one JSON line a case. Arguments name the rows to run; none means all.

const BENCHES = [
  [["N1"], "./memory.mjs", "benchmarkDecisions"],
  [["R4"], "./memory.mjs", "benchmarkBytesPerKey"],
  [["accounts"], "./memory.mjs", "benchmarkDynamicLimits"],
  [["W2"], "./middleware.mjs", "measureDefaults"],
  [["W3"], "./middleware.mjs", "measureVariants"],
  [["wrk"], "./middleware.mjs", "measureThroughput"],
  [["D1", "D3"], "./redis.mjs", "benchmarkConcurrency"],
  [["D6"], "./redis.mjs", "benchmarkTwoRules"],
  [["C1"], "./permits.mjs", "benchmarkPermits"],
  [["cluster"], "./redis.mjs", "benchmarkCluster"],
  [["footprint"], "./footprint.mjs", "benchmarkFootprint"],
  [["rate"], "./waiting.mjs", "benchmarkAchievedRate"],
  [["waiters"], "./waiting.mjs", "benchmarkWaiterCpu"],
  [["sweep"], "./sweep.mjs", "benchmarkAllCases"],
];

const requestedRows = process.argv.slice(2);
for (const [rows, module, bench] of BENCHES) {
  if (requestedRows.length === 0 || rows.some((row) => requestedRows.includes(row))) {
    await (await import(module))[bench]();
  }
}
