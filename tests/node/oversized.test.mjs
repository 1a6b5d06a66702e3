// Oversized input is rejected in a process whose memory limit would not allow copying it.

import assert from "node:assert/strict";
import { test } from "node:test";
import { createTempDirectory, runModule } from "./support/index.mjs";

const CALLS = [
  "api.attemptSync(huge)",
  "api.acquire(huge)",
  "api.block(huge, 1)",
  "api.reset(huge)",
  "api.attempt('key', { limit: huge })",
  "attemptAll([[api, huge]])",
  "log.add(huge, 'id')",
  "log.add('key', huge)",
  "log.add('key', 'id', { kind: huge })",
  "new Limiter(huge)",
  "new Limiter('1/s', { name: huge })",
  "new Store(huge)",
  "new Store('memory://', { prefix: huge })",
  "Policy.load('limits.toml')",
];

test("oversized input is rejected under a memory limit", async () => {
  const source = String.raw`
    import { execFileSync } from "node:child_process";
    import { readFileSync, truncateSync, writeFileSync } from "node:fs";
    import { attemptAll, EventLog, Limiter, Policy, Store } from "paceline";
    process.chdir(${JSON.stringify(createTempDirectory())});
    writeFileSync("limits.toml", "");
    truncateSync("limits.toml", 50 * 2 ** 30);
    const huge = Buffer.alloc(2e8, "k").toString("latin1");
    const [api, log] = [new Limiter("1/s"), new EventLog("1/s")];
    gc();
    const used = /VmData:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] * 1024;
    execFileSync("prlimit", ["--pid", process.pid, "--data=" + (used + 1e8)]);
    for (const call of ${JSON.stringify(CALLS)}) {
      try { await eval(call); } catch (error) { console.log(error.code, error.message); }
    }`;
  const { stdout } = await runModule(source, { flags: ["--expose-gc"] });
  const errors = stdout.trim().split("\n");
  assert.equal(errors.length, CALLS.length);
  for (const error of errors) assert.match(error, /^PACELINE_.{0,200}(8192|short|16 MiB).{0,200}$/);
});
