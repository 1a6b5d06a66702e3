import { execFile, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, describe } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { ManualClock, Store, setLogger } from "paceline";
import { startRedis } from "./redis.mjs";

export const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
export const START_TIME_MS = 1_800_000_000_000;

export function loadVectors(name) {
  return JSON.parse(readFileSync(join(ROOT, "tests/vectors", `${name}.json`), "utf8"));
}

export function createTempDirectory() {
  const directory = mkdtempSync(join(tmpdir(), "paceline-"));
  process.once("exit", () => rmSync(directory, { recursive: true, force: true }));
  return directory;
}

/** Returns the URL of a new shared memory store, which is deleted when this process exits. */
export function createSharedMemoryUrl() {
  return `shm://test?directory=${createTempDirectory()}`;
}

/** Starts a Redis server that stops after the test file. */
export async function startRedisForFile() {
  const redis = await startRedis();
  after(() => redis.stop());
  return redis;
}

/** Creates a store with a unique prefix. Its timeout is long enough for a loaded machine. */
export function createIsolatedStore(url, options = {}) {
  return new Store(url, { prefix: randomUUID(), timeoutMs: 20_000, ...options });
}

/** Describes `tests` for each kind of store. They get `open()` and `openWithManualClock(start)`. */
export function forEachStore(redis, tests) {
  const urls = {
    memory: "memory://",
    shm: createSharedMemoryUrl(),
    file: `file://${createTempDirectory()}/limits`,
    redis: redis.url,
  };
  for (const [kind, url] of Object.entries(urls)) {
    const openWithManualClock = (start = START_TIME_MS) => {
      const clock = new ManualClock(start);
      return { clock, store: createIsolatedStore(url, { clock }) };
    };
    describe(kind, () =>
      tests({ kind, open: () => createIsolatedStore(url), openWithManualClock }),
    );
  }
}

export async function waitUntil(condition, description = String(condition)) {
  for (const deadline = Date.now() + 30_000; !(await condition()); await sleep(5)) {
    if (Date.now() > deadline) throw new Error(`timed out waiting for ${description}`);
  }
}

/** Collects Paceline's messages for the duration of a test. */
export function captureLog(t) {
  const lines = [];
  setLogger((level, message) => lines.push(`${level}: ${message}`));
  t.after(() => setLogger(undefined));
  return lines;
}

/** Runs Node until it exits, and rejects if it fails or hangs. */
export function runNode(args, options = {}) {
  const env = { ...process.env, NODE_TEST_CONTEXT: undefined, ...options.env };
  return promisify(execFile)(process.execPath, args, {
    cwd: ROOT,
    timeout: 90_000,
    ...options,
    env,
  });
}

export function runModule(source, { flags = [], ...options } = {}) {
  return runNode([...flags, "--input-type=module", "--eval", source], options);
}

/** Serves an Express or Fastify app for the duration of a test, and returns its URL. */
export async function serveApp(t, app) {
  const isFastify = "addHook" in app;
  if (isFastify) await app.listen({ port: 0, host: "127.0.0.1" });
  const server = isFastify ? app.server : app.listen(0, "127.0.0.1");
  if (!server.listening) await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

export async function sendRequest(url, headers = {}, init = {}) {
  const response = await fetch(url, { headers, redirect: "manual", ...init });
  const body = await response.text();
  return { status: response.status, headers: Object.fromEntries(response.headers), body };
}

/** The statuses of requests sent sequentially. Each is a path, or `[path, headers, init]`. */
export async function collectStatuses(url, ...requests) {
  const statuses = [];
  for (const request of requests) {
    const [path, ...rest] = [request].flat();
    statuses.push((await sendRequest(url + path, ...rest)).status);
  }
  return statuses;
}

export function countValues(values) {
  const counts = {};
  for (const value of values) counts[value] = (counts[value] ?? 0) + 1;
  return counts;
}

export function runConcurrently(count, startTask) {
  return Promise.all(Array.from({ length: count }, (_, index) => startTask(index)));
}

/** Runs a program for the duration of a test, and returns the URL that it prints. */
export async function startServer(t, file, { cwd = ROOT, env } = {}) {
  const child = spawn(process.execPath, [file], {
    cwd,
    env: { ...process.env, PORT: "0", ...env },
    stdio: ["ignore", "pipe", "inherit"],
  });
  t.after(() => child.kill());
  for await (const line of createInterface(child.stdout)) return line;
  throw new Error(`${file} ended without printing its URL`);
}
