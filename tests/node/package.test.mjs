// The packed tarball, installed in an empty directory outside the checkout.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";
import {
  countValues,
  createTempDirectory,
  ROOT,
  runConcurrently,
  runModule,
  sendRequest,
  startRedisForFile,
  startServer,
} from "./support/index.mjs";

const { version, devDependencies } = JSON.parse(readFileSync(join(ROOT, "package.json"), "utf8"));
const redis = await startRedisForFile();
const cwd = createTempDirectory();
const runProgram = (program, ...args) => promisify(execFile)(program, args, { cwd });
const getPinnedSpecifier = (name) => `${name}@${devDependencies[name]}`;
const installPackages = (...packages) =>
  runProgram("npm", "install", "--prefer-offline", "--no-audit", ...packages);

async function checkTypes(...files) {
  const flags = [
    "--noEmit",
    "--strict",
    "--module",
    "nodenext",
    "--target",
    "es2022",
    "--types",
    "node",
  ];
  const checking = runProgram(join(ROOT, "node_modules/.bin/tsc"), ...flags, ...files);
  await checking.catch((error) => assert.fail(error.stdout || error));
}

/** Sends 2,000 requests over 50 connections, spread across the servers. */
async function sendLoad(urls) {
  const statuses = [];
  await runConcurrently(50, async (connection) => {
    for (let n = 0; n < 40; n++)
      statuses.push((await sendRequest(urls[connection % urls.length])).status);
  });
  return countValues(statuses);
}

writeFileSync(join(cwd, "package.json"), "{}");
cpSync(join(ROOT, "tests/node/consumer"), cwd, { recursive: true });
await installPackages(
  join(ROOT, `dist/dev/paceline-${version}.tgz`),
  getPinnedSpecifier("express"),
  getPinnedSpecifier("@types/node"),
);

test("import and require return the same exports", async () => {
  const { stdout } = await runModule(
    `import { createRequire } from "node:module";
    for (const entry of ["paceline", "paceline/express", "paceline/fastify", "paceline/testing"]) {
      const [imported, required] = [await import(entry), createRequire(import.meta.url)(entry)];
      const names = Object.keys(required);
      console.log(names.length > 0 && names.every((name) => imported[name] === required[name]));
    }`,
    { cwd },
  );
  assert.equal(stdout, "true\n".repeat(4));
});

for (const file of ["import.mjs", "require.cjs"]) {
  test(`${file} limits an Express app under load, in memory`, async (t) => {
    assert.deepEqual(await sendLoad([await startServer(t, file, { cwd })]), {
      200: 500,
      429: 1500,
    });
  });
}

test("an ESM and a CommonJS server share one limit on Redis", async (t) => {
  const start = (file) => startServer(t, file, { cwd, env: { STORE: redis.url } });
  const urls = await Promise.all(["import.mjs", "require.cjs"].map(start));
  assert.deepEqual(await sendLoad(urls), { 200: 500, 429: 1500 });
});

test("node:cluster workers share one limit in a file", async (t) => {
  const url = await startServer(t, "cluster.cjs", { cwd, env: { STORE: `file://${cwd}/limits` } });
  assert.deepEqual(await sendLoad([url]), { 200: 500, 429: 1500 });
});

test("npx paceline reads and unblocks a key that the library blocked", async () => {
  const store = `file://${cwd}/command`;
  const limiter = `new (await import("paceline")).Limiter("5/hour", { name: "api", store: "${store}" })`;
  await runModule(
    `const api = ${limiter}; await api.attempt("acme"); await api.block("acme", 1e6);`,
    { cwd },
  );
  const runCommand = (...args) =>
    runProgram("npx", "--no", "--", "paceline", "--store", store, ...args);
  assert.match((await runCommand("top", "api", "--limited")).stdout, /acme/);
  await runCommand("unblock", "api", "acme");
  const { stdout } = await runModule(`console.log((await ${limiter}.attempt("acme")).used)`, {
    cwd,
  });
  assert.equal(stdout, "2\n");
  await assert.rejects(
    runCommand("get", "unknown", "acme"),
    ({ code, stderr }) => code > 0 && /api/.test(stderr),
  );
});

test("users' TypeScript compiles", async () => {
  await checkTypes("core-types.mts");
  await installPackages(getPinnedSpecifier("@types/express"), getPinnedSpecifier("fastify"));
  cpSync(join(cwd, "web-types.cts"), join(cwd, "web-types.mts"));
  await checkTypes("web-types.cts", "web-types.mts");
});
