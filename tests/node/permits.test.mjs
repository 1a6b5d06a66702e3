import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { setImmediate, setTimeout as sleep } from "node:timers/promises";
import { acquirePermitAll, Limiter, RateLimited, rateLimit, Store } from "paceline";
import {
  createSharedMemoryUrl,
  forEachStore,
  ROOT,
  runConcurrently,
  runModule,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";

const redis = await startRedisForFile();

async function countSlots(limiter, key = "") {
  return (await limiter.getUsage(key)).rules.find(({ rule }) => rule.endsWith("concurrent")).used;
}

forEachStore(redis, ({ open }) => {
  const createLimiter = (limit, options) =>
    new Limiter(limit, { name: "test", store: open(), ...options });

  test("run never has more calls in progress than the limit, and returns their results", async () => {
    const api = createLimiter("3 concurrent");
    let [runningCount, maxRunningCount] = [0, 0];
    const results = await runConcurrently(30, (index) =>
      api.run(
        async () => {
          maxRunningCount = Math.max(maxRunningCount, ++runningCount);
          if (index < 3) await waitUntil(() => maxRunningCount === 3);
          await setImmediate();
          runningCount--;
          return index;
        },
        { key: "acme" },
      ),
    );
    assert.deepEqual(results, await runConcurrently(30, (index) => index));
    assert.deepEqual([maxRunningCount, await countSlots(api, "acme")], [3, 0]);
  });

  test("a refused permit charges no rate, and a second release frees nothing", async () => {
    const api = createLimiter("100/hour; 2 concurrent");
    const [first, second] = [await api.acquirePermit("", { cost: 10 }), await api.acquirePermit()];
    await assert.rejects(api.acquirePermit("", { timeoutMs: 0 }), RateLimited);
    await first.decision.settle(4);
    first.release();
    await first[Symbol.asyncDispose]();
    assert.deepEqual(
      (await api.getUsage()).rules.map(({ used }) => used),
      [5, 1],
    );
    second[Symbol.dispose]();
    assert.deepEqual(
      [await countSlots(api), second.lost, second.signal.aborted],
      [0, false, false],
    );
  });

  test("run releases its slot when the function throws or rejects", async () => {
    const api = createLimiter("1 concurrent");
    for (const fn of [() => assert.fail("failed"), async () => assert.fail("failed")]) {
      await assert.rejects(api.run(fn), /failed/);
      assert.equal(await countSlots(api), 0);
    }
  });

  test("an abort that races the grant leaks no slot", async () => {
    const api = createLimiter("1 concurrent");
    for (let round = 0; round < 30; round++) {
      const holder = await api.acquirePermit("", { timeoutMs: 5000 });
      const controller = new AbortController();
      const waiter = api.run(() => {}, { signal: controller.signal });
      holder.release();
      for (let turn = 0; turn < round % 3; turn++) await setImmediate();
      controller.abort();
      await waiter.catch((error) => assert.equal(error.name, "AbortError"));
    }
    (await api.acquirePermit("", { timeoutMs: 5000 })).release();
  });

  test("acquirePermitAll takes every slot or none", async () => {
    const store = open();
    const user = new Limiter("1 concurrent", { name: "user", store });
    const tokens = new Limiter("100/hour; 5 concurrent", { name: "tokens", store });
    const items = [
      [tokens, "", 30],
      [user, ""],
    ];
    const permit = await acquirePermitAll(items);
    await assert.rejects(acquirePermitAll(items, { timeoutMs: 0 }), RateLimited);
    await permit.decision.parts[0].settle(12);
    assert.deepEqual(
      (await tokens.getUsage()).rules.map(({ used }) => used),
      [12, 1],
    );
    permit.release();
    assert.deepEqual([await countSlots(user), await countSlots(tokens)], [0, 0]);
  });

  test("a wrapped function holds its permit until its promise settles", async () => {
    const resolvers = [];
    const options = { name: "test", store: open(), onLimit: "drop" };
    const job = rateLimit(
      "1 concurrent",
      () => new Promise((resolve) => resolvers.push(resolve)),
      options,
    );
    const first = job();
    await waitUntil(() => resolvers.length === 1);
    assert.equal(await job(), undefined);
    resolvers[0]("done");
    assert.deepEqual([await first, await countSlots(job.limiter)], ["done", 0]);
  });
});

test("a wrapped generator holds its permit until it finishes, throws or is closed", async () => {
  function* generate(fails) {
    yield 1;
    if (fails) throw new Error("failed");
  }
  async function* generateAsync(fails) {
    yield* generate(fails);
  }
  for (const fn of [generate, generateAsync]) {
    const limited = rateLimit("1 concurrent", fn);
    const endings = [
      async (generator) => {
        for await (const _ of generator) assert.equal(await countSlots(limited.limiter), 1);
      },
      async (generator) => {
        for await (const _ of generator) break;
      },
      (generator) => generator.return(),
    ];
    for (const end of endings) {
      await end(await limited(false));
      assert.equal(await countSlots(limited.limiter), 0);
    }
    await assert.rejects(endings[0](await limited(true)), /failed/);
    assert.equal(await countSlots(limited.limiter), 0);
  }
});

test("methods with nothing to release reject a concurrent rule and name acquirePermit", async () => {
  const api = new Limiter("10/s; 2 concurrent");
  const error = { name: "ConfigError", message: /acquirePermit/ };
  for (const method of ["attempt", "tryAcquire", "acquire"])
    await assert.rejects(api[method](), error);
  assert.throws(() => api.tryAcquireSync(), error);
  assert.throws(() => new Limiter("1 concurrent", { permitTtlMs: 1 }), /permitTtlMs must/);
});

test("garbage collection releases a permit, even if its signal is retained", async () => {
  const { stdout } = await runModule(
    `import { Limiter } from "paceline";
    const api = new Limiter("1 concurrent");
    const signal = await api.acquirePermit().then((permit) => permit.signal);
    const timer = setInterval(gc, 10);
    const permit = await api.acquirePermit("", { timeoutMs: 30000 });
    clearInterval(timer);
    console.log(signal.aborted, permit.signal.aborted);`,
    { flags: ["--expose-gc"] },
  );
  assert.equal(stdout, "false false\n");
});

for (const url of [createSharedMemoryUrl(), redis.url]) {
  const kind = url.split(":")[0];

  /** Starts a process that acquires the only slot of `name`, and then runs `body`. */
  async function startHolder(t, name, permitTtlMs, body) {
    const source = `import { Limiter, setLogger, Store } from "paceline";
      setLogger(() => {});
      const store = new Store("${url}", { timeoutMs: 20000 });
      const api = new Limiter("1 concurrent", { name: "${name}", store, permitTtlMs: ${permitTtlMs} });
      globalThis.permit = await api.acquirePermit();
      permit.signal.onabort = () => console.log(permit.lost, permit.signal.reason.code);
      console.log("holding");
      ${body}`;
    const child = spawn(process.execPath, ["--input-type=module", "--eval", source], {
      cwd: ROOT,
      stdio: ["ignore", "pipe", "inherit"],
    });
    t.after(() => child.kill("SIGKILL"));
    const exited = once(child, "exit");
    const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
    await lines.next();
    const store = new Store(url, { timeoutMs: 20_000 });
    return { child, exited, lines, api: new Limiter("1 concurrent", { name, store, permitTtlMs }) };
  }

  test(`a blocked event loop keeps its slot, and kill -9 frees it (${kind})`, async (t) => {
    const block = "Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);";
    const { child, api } = await startHolder(t, "blocked", 700, block);
    await sleep(2100);
    await assert.rejects(api.acquirePermit("", { timeoutMs: 0 }), RateLimited);
    child.kill("SIGKILL");
    (await api.acquirePermit("", { timeoutMs: 30_000 })).release();
  });

  test(`a holder stopped for longer than permitTtlMs learns that its permit is lost (${kind})`, async (t) => {
    const { child, lines, api } = await startHolder(
      t,
      "stopped",
      300,
      "setInterval(() => {}, 1000);",
    );
    child.kill("SIGSTOP");
    const permit = await api.acquirePermit("", { timeoutMs: 30_000 });
    child.kill("SIGCONT");
    assert.equal((await lines.next()).value, "true PACELINE_STORE");
    permit.release();
  });

  for (const [index, ending] of [
    "permit.release();",
    "permit.release(); process.exit();",
  ].entries()) {
    test(`a process that ends with "${ending}" frees its slot (${kind})`, async (t) => {
      const { exited, api } = await startHolder(t, `exit${index}`, 600_000, ending);
      await exited;
      await waitUntil(async () => (await countSlots(api)) === 0);
    });
  }
}
