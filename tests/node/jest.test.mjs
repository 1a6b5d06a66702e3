import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { runNode } from "./support/index.mjs";
import { createProject, TOOLS_DIRECTORY } from "./support/project.mjs";

const TEST_FILE = `
  const { EventLog, Limiter, Policy, tryAcquireAll } = require("paceline");
  test("starts with no usage", async () => {
    const createLimiters = () => [
      new Limiter("1/hour", { name: "default" }),
      new Limiter("1/hour", { name: "explicit", store: "memory://" }),
      Policy.load("limits.toml").limiter("plans"),
    ].map((limiter) => [limiter, "key"]);
    expect(await tryAcquireAll(createLimiters())).toBe(true);
    for (const [limiter, key] of createLimiters()) expect(await limiter.tryAcquire(key)).toBe(false);
    expect((await new EventLog("1/hour", { name: "events" }).add("key", "id")).counted).toBe(true);
    const paced = new Limiter("1/10ms");
    await Promise.all([paced.acquire(), paced.acquire()]);
  });`;

const cwd = createProject({
  "package.json": JSON.stringify({ jest: { transform: {}, cacheDirectory: "<rootDir>/cache" } }),
  "limits.toml": '[limiters.plans]\nlimit = "1/hour"\n',
  ...Object.fromEntries([1, 2, 3].map((index) => [`${index}.test.js`, TEST_FILE])),
});

// --detectOpenHandles runs all files in one process.
for (const flag of ["--detectOpenHandles", "--maxWorkers=2"]) {
  test(`Jest ${flag} gives each test file its own memory, and reports no handle`, async () => {
    const jest = join(TOOLS_DIRECTORY, "jest/bin/jest.js");
    const { stdout } = await runNode([jest, flag, "--json", "--no-watchman"], { cwd });
    const { numPassedTests, openHandles } = JSON.parse(stdout);
    assert.deepEqual([numPassedTests, openHandles], [3, []]);
  });
}
