import assert from "node:assert/strict";
import { test } from "node:test";
import { ConfigError, Limiter, ManualClock, RateLimited, rateLimit } from "paceline";
import {
  createIsolatedStore,
  createSharedMemoryUrl,
  createTempDirectory,
  runConcurrently,
  START_TIME_MS,
  startRedisForFile,
} from "./support/index.mjs";

const redis = await startRedisForFile();
const double = (n) => n * 2;

test("a refused call rejects, returns undefined or calls the onLimit function", async () => {
  const [raises, drops, fallsBack] = [undefined, "drop", (n) => -n].map((onLimit) =>
    rateLimit("1/hour", double, { onLimit }),
  );
  assert.deepEqual([await raises(1), await drops(2), await fallsBack(3)], [2, 4, 6]);
  await assert.rejects(
    raises(1),
    (error) => error instanceof RateLimited && error.decision.used === 1,
  );
  assert.deepEqual([await drops(2), await fallsBack(3)], [undefined, -3]);
});

test("onLimit wait paces the calls, up to timeoutMs", async () => {
  const clock = new ManualClock(START_TIME_MS);
  const paced = rateLimit("10/s burst 1", double, {
    onLimit: "wait",
    store: createIsolatedStore("memory://", { clock }),
  });
  assert.deepEqual(await runConcurrently(4, paced), [0, 2, 4, 6]);
  assert.equal(clock.now() - START_TIME_MS, 300);
  await assert.rejects(
    rateLimit(paced.limiter, double, { onLimit: "wait", timeoutMs: 99 })(1),
    RateLimited,
  );
});

test("key and cost come from the arguments, and this, name and length are kept", async () => {
  const options = { key: (user) => user, cost: async (_, text) => text.length };
  function post(user, text) {
    return `${this.site} ${user} ${text}`;
  }
  const blog = { site: "blog", post: rateLimit("5/hour", post, options) };
  assert.equal(await blog.post("alice", "hey"), "blog alice hey");
  assert.equal((await blog.post.limiter.peek("alice")).used, 3);
  assert.deepEqual([blog.post.name, blog.post.length], ["post", 2]);
});

test("a key function that returns undefined or null rejects the call", async () => {
  for (const key of [() => undefined, async () => null]) {
    await assert.rejects(rateLimit("5/hour", assert.fail, { key })(), { code: "PACELINE_KEY" });
  }
});

test("rateLimit requires a name on a shared store", async () => {
  const directory = createTempDirectory();
  for (const url of [redis.url, `file://${directory}`, createSharedMemoryUrl()]) {
    const store = createIsolatedStore(url);
    assert.throws(() => rateLimit("5/hour", double, { store }), {
      name: "ConfigError",
      message: /name is required .* name: "double"/,
    });
    assert.equal(await rateLimit("5/hour", double, { store, name: "double" })(2), 4);
  }
});

test("rateLimit throws for options that would have no effect", () => {
  assert.throws(() => rateLimit(new Limiter("1/s"), double, { name: "a" }), ConfigError);
  assert.throws(() => rateLimit("1/s", double, { timeoutMs: 5 }), ConfigError);
  assert.throws(() => rateLimit("1/s", double, { onLimit: "queue" }), ConfigError);
  assert.throws(() => rateLimit("1/s"), ConfigError);
});
