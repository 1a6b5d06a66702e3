// Default limiters in real node:cluster and PM2 pools.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { get } from "node:http";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { promisify } from "node:util";
import { countValues, runConcurrently, runNode, waitUntil } from "./support/index.mjs";
import { createProject, TOOLS_DIRECTORY, writeFiles } from "./support/project.mjs";
import { findFreePort } from "./support/redis.mjs";

/** Does not load Paceline. Runs worker.mjs in three workers, and sums the counts that they send. */
const PRIMARY = `
  import cluster from "node:cluster";
  import { once } from "node:events";
  cluster.setupPrimary({ exec: process.argv[2] ?? "worker.mjs" });
  const totals = {};
  await Promise.all([1, 2, 3].map(async () => {
    const worker = cluster.fork();
    const [counts] = await once(worker, "message");
    for (const name in counts) totals[name] = (totals[name] ?? 0) + counts[name];
    worker.disconnect();
  }));
  console.log(JSON.stringify(totals));`;

const COUNT_ADMITTED = `
  async function countAdmitted(call) {
    const results = await Promise.all(Array.from({ length: 50 }, (_, index) => call(index)));
    return results.filter(Boolean).length;
  }
  const drain = (limiter) => countAdmitted(() => limiter.tryAcquire("key"));`;

const EVERY_LIMITER = `
  import { EventLog, Limiter, Policy, rateLimit, tryAcquireAll } from "paceline";
  import { isolated } from "paceline/testing";
  import required from "./required.cjs";
  ${COUNT_ADMITTED}
  const createLimiter = () => new Limiter("20/hour");
  const unnamed = new Limiter("20/hour");
  const [first, second] = [createLimiter(), createLimiter()];
  const wrapped = rateLimit("20/hour", () => true, { onLimit: "drop" });
  const events = new EventLog("20/hour");
  const inMemory = new Limiter("20/hour", { name: "private", store: "memory://" });
  const mixed = [new Limiter("20/hour"), new Limiter("40/hour", { store: "memory://" })];
  await new Promise(setImmediate);
  const afterAwait = new Limiter("20/hour");
  const runLater = (create) => new Promise((resolve) => setImmediate(() => resolve(create())));
  const counts = {
    unnamed: await drain(unnamed),
    required: await drain(required),
    afterAwait: await drain(afterAwait),
    fromFactory: (await drain(first)) + (await drain(second)),
    named: await drain(await runLater(() => new Limiter("20/hour", { name: "api" }))),
    wrapped: await countAdmitted(wrapped),
    policy: await drain(Policy.load("limits.toml").limiter("plans")),
    events: await countAdmitted(async (id) => (await events.add("key", process.pid + ":" + id)).counted),
    mixed: await countAdmitted(() => tryAcquireAll(mixed.map((limiter) => [limiter, "key"]))),
    inMemory: await drain(inMemory),
  };
  const restore = isolated();
  counts.isolated = await drain(unnamed);
  restore();
  process.send(counts);`;

const FILES = {
  "primary.mjs": PRIMARY,
  "worker.mjs": EVERY_LIMITER,
  "required.cjs": 'module.exports = new (require("paceline").Limiter)("20/hour");',
  "limits.toml": '[limiters.plans]\nlimit = "20/hour"\n',
};

const SHARED_COUNTS = {
  unnamed: 20,
  required: 20,
  afterAwait: 20,
  fromFactory: 40,
  named: 20,
  wrapped: 20,
  policy: 20,
  events: 20,
  mixed: 20,
  inMemory: 60,
  isolated: 60,
};

async function runProject(files, env) {
  const { stdout, stderr } = await runNode(["primary.mjs"], { cwd: createProject(files), env });
  return { result: JSON.parse(stdout), stderr };
}

test("cluster workers share default limiters, and two clusters of one app do not", async () => {
  const cwd = createProject(FILES);
  for (const run of await runConcurrently(2, () => runNode(["primary.mjs"], { cwd }))) {
    assert.deepEqual([JSON.parse(run.stdout), run.stderr], [SHARED_COUNTS, ""]);
  }
});

test("PACELINE_SHARE_WORKERS=0 keeps usage in each worker", async () => {
  const { result, stderr } = await runProject(FILES, { PACELINE_SHARE_WORKERS: "0" });
  const expected = Object.fromEntries(Object.keys(SHARED_COUNTS).map((name) => [name, 60]));
  assert.deepEqual([result, stderr], [{ ...expected, fromFactory: 120 }, ""]);
});

test("an invalid PACELINE_SHARE_WORKERS fails at import", async () => {
  await assert.rejects(
    runNode(["--eval", 'require("paceline")'], { env: { PACELINE_SHARE_WORKERS: "no" } }),
    /ConfigError: PACELINE_SHARE_WORKERS must be 0 or 1, got "no"/,
  );
});

test("a limiter created after import is private, and logs once per call site", async () => {
  const { result, stderr } = await runProject({
    "primary.mjs": PRIMARY,
    "worker.mjs": `import { Limiter } from "paceline";
      ${COUNT_ADMITTED}
      setImmediate(async () => {
        let perJob = 0;
        for (let job = 0; job < 3; job++) perJob += await drain(new Limiter("20/hour"));
        const explicit = await drain(new Limiter("20/hour", { store: "memory://" }));
        setImmediate(() => process.send({ perJob, explicit }));
      });`,
  });
  assert.deepEqual(result, { perJob: 180, explicit: 60 });
  const lines = stderr.trim().split("\n");
  assert.equal(lines.length, 3);
  for (const line of lines)
    assert.match(line, /"20\/hour" at .*worker\.mjs:\d+.*name.*memory:\/\//);
});

test("worker threads of cluster workers share a limiter that only they load", async () => {
  const { result } = await runProject({
    "primary.mjs": PRIMARY,
    "worker.mjs": `import { Worker } from "node:worker_threads";
      new Worker("./thread.mjs").on("message", (admitted) => process.send({ admitted }));`,
    "thread.mjs": `import { parentPort } from "node:worker_threads";
      import { Limiter } from "paceline";
      ${COUNT_ADMITTED}
      parentPort.postMessage(await drain(new Limiter("20/hour")));`,
  });
  assert.deepEqual(result, { admitted: 20 });
});

test("a primary brings its usage and blocks into the pool when it forks", async () => {
  const { result } = await runProject({
    "primary.mjs": `import cluster from "node:cluster";
      import { once } from "node:events";
      import { existsSync, writeFileSync } from "node:fs";
      import { Limiter } from "paceline";
      ${COUNT_ADMITTED}
      const api = new Limiter("20/hour");
      if (cluster.isPrimary) {
        await api.attempt("key", { cost: 15 });
        await api.block("blocked", 3_600_000);
        const worker = cluster.fork();
        // The primary does not yield until the worker has made its calls.
        while (!existsSync("done")) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10);
        const [seenByWorker] = await once(worker, "message");
        console.log(JSON.stringify([...seenByWorker, await drain(api)]));
        worker.disconnect();
      } else {
        process.send([await drain(api), await api.tryAcquire("blocked")]);
        writeFileSync("done", "");
      }`,
  });
  assert.deepEqual(result, [5, false, 0]);
});

test("a replacement worker finds the usage after kill -9 and an unrelated edit", async () => {
  const { result } = await runProject({
    "primary.mjs": `import cluster from "node:cluster";
      import { once } from "node:events";
      import { readFileSync, writeFileSync } from "node:fs";
      cluster.setupPrimary({ exec: "worker.mjs" });
      const counts = [];
      for (let generation = 0; generation < 2; generation++) {
        const worker = cluster.fork();
        counts.push((await once(worker, "message"))[0]);
        worker.process.kill("SIGKILL");
        await once(worker, "exit");
        writeFileSync("worker.mjs", '\\nnew Limiter("1/day");\\n' + readFileSync("worker.mjs"));
      }
      console.log(JSON.stringify(counts));`,
    "worker.mjs": `import { Limiter } from "paceline";
      process.send((await new Limiter("20/hour").attempt("key", { cost: 7 })).used);`,
  });
  assert.deepEqual(result, [7, 14]);
});

test("children of child_process.fork are not a pool", async () => {
  const { result } = await runProject({
    "primary.mjs": `import { fork } from "node:child_process";
      import { once } from "node:events";
      import { Limiter } from "paceline";
      ${COUNT_ADMITTED}
      const admitted = await drain(new Limiter("20/hour", { name: "api" }));
      if (process.send) process.send(admitted);
      else {
        const messages = await Promise.all([1, 2].map(() => once(fork("primary.mjs"), "message")));
        console.log(JSON.stringify([admitted, ...messages.map(([count]) => count)]));
      }`,
  });
  assert.deepEqual(result, [20, 20, 20]);
});

for (const ending of ["exit", "SIGKILL"]) {
  test(`a pool's storage is removed after it ends by ${ending}`, async (t) => {
    const cwd = createProject({
      "primary.mjs": `import cluster from "node:cluster";
        import { Limiter } from "paceline";
        const api = new Limiter("20/hour");
        if (cluster.isPrimary) {
          cluster.fork();
          process.stdin.resume().on("end", () => cluster.disconnect());
        } else {
          await api.attempt();
          console.log(process.pid);
        }`,
    });
    const stdio = ["pipe", "pipe", "inherit"];
    const primary = spawn(process.execPath, ["primary.mjs"], { cwd, stdio });
    t.after(() => primary.kill("SIGKILL"));
    const [workerPid] = await once(createInterface(primary.stdout), "line");
    const [path] = /\/\S*paceline-\d+\/pool-\S*/.exec(
      readFileSync(`/proc/${workerPid}/maps`, "utf8"),
    );
    assert.ok(existsSync(path));
    if (ending === "exit") primary.stdin.end();
    else for (const pid of [primary.pid, Number(workerPid)]) process.kill(pid, "SIGKILL");
    await once(primary, "close");
    if (ending === "SIGKILL") await runNode(["--eval", 'require("paceline")']);
    await waitUntil(() => !existsSync(path));
  });
}

/** Sends a request on a new connection, which a pool assigns to its next worker. */
function requestOnNewConnection(port) {
  return new Promise((resolve, reject) => {
    get({ host: "127.0.0.1", port, agent: false }, (response) => {
      resolve({ status: response.resume().statusCode, pid: response.headers["x-pid"] });
    }).on("error", reject);
  });
}

test("PM2 shares the limit within each app, separates apps, and keeps usage on reload", async (t) => {
  const ports = [await findFreePort(), await findFreePort()];
  const cwd = createProject({
    "app.cjs": `const app = require("express")();
      app.use((request, response, next) => next(void response.set("x-pid", process.pid)));
      app.use(require("paceline/express").rateLimit({ limit: "20/hour" }));
      app.get("/", (request, response) => response.send("ok"));
      app.listen(process.env.PORT, "127.0.0.1", () => process.send("ready"));`,
  });
  const apps = ports.map((PORT, index) => ({
    name: `app${index}`,
    script: "app.cjs",
    exec_mode: "cluster",
    instances: 2,
    wait_ready: true,
    listen_timeout: 60_000,
    env: { PORT },
  }));
  writeFiles(cwd, { "apps.json": JSON.stringify({ apps }) });
  // The last two variables turn off PM2's version checks, which use the network.
  const env = {
    PM2_HOME: join(cwd, "pm2"),
    PM2_DISCRETE_MODE: "true",
    PM2_DISABLE_VERSION_CHECK: "true",
  };
  const runPm2 = (...args) =>
    runNode([join(TOOLS_DIRECTORY, "pm2/bin/pm2"), ...args], { cwd, env });
  t.after(() => runPm2("kill"));
  await runPm2("start", "apps.json");

  for (const port of ports) {
    const responses = await runConcurrently(100, () => requestOnNewConnection(port));
    assert.equal(new Set(responses.map(({ pid }) => pid)).size, 2);
    assert.deepEqual(countValues(responses.map(({ status }) => status)), { 200: 20, 429: 80 });
  }
  const oldPids = new Set(
    (await runConcurrently(20, () => requestOnNewConnection(ports[0]))).map(({ pid }) => pid),
  );
  await runPm2("reload", "app0");
  const { status, pid } = await requestOnNewConnection(ports[0]);
  assert.deepEqual([status, oldPids.has(pid)], [429, false]);
});

test("Bun shares a limiter among node:cluster workers, and completes waits", async () => {
  const cwd = createProject({
    "primary.mjs": PRIMARY,
    "worker.mjs": `import { Limiter } from "paceline";
      ${COUNT_ADMITTED}
      const [shared, paced] = [new Limiter("20/hour"), new Limiter("1/10ms; 1 concurrent")];
      await Promise.all([paced.run(() => {}), paced.run(() => {})]);
      setTimeout(async () => {
        const perJob = new Limiter("20/hour");
        process.send({ shared: await drain(shared), perJob: await drain(perJob) });
      });`,
  });
  const env = { ...process.env, DO_NOT_TRACK: "1", BUN_ENABLE_CRASH_REPORTING: "0" };
  // Install scripts are off, so the executable is only in its platform's package.
  const [platformPackage] = readdirSync(join(TOOLS_DIRECTORY, "@oven"));
  const bun = join(TOOLS_DIRECTORY, "@oven", platformPackage, "bin/bun");
  const { stdout } = await promisify(execFile)(bun, ["primary.mjs"], { cwd, env, timeout: 60_000 });
  assert.deepEqual(JSON.parse(stdout), { shared: 20, perJob: 60 });
});
