import assert from "node:assert/strict";
import { test } from "node:test";
import {
  collectStatuses,
  countValues,
  runConcurrently,
  runNode,
  sendRequest,
  startRedisForFile,
  startServer,
  waitUntil,
} from "./support/index.mjs";

const redis = await startRedisForFile();

test("the demo admits three requests and refuses two", async () => {
  const { stdout } = await runNode(["examples/node/demo.mjs"]);
  assert.deepEqual(stdout.match(/(?<=: )\d{3}/g), ["200", "200", "200", "429", "429"]);
});

test("the paced consumer inserts every row within its rate", async () => {
  const { stdout } = await runNode(["examples/node/paced-consumer.mjs"]);
  assert.ok(Number(/^inserted 50 rows in (\d+) ms/.exec(stdout)[1]) >= 490, stdout);
});

for (const STORE of ["memory://", redis.url]) {
  test(`the login example limits failures by user and by address (${STORE.split(":")[0]})`, async (t) => {
    const url = `${await startServer(t, "examples/node/login.mjs", { env: { STORE } })}/login`;
    const sendLogin = (user, password) =>
      sendRequest(
        url,
        { "content-type": "application/json" },
        { method: "POST", body: JSON.stringify({ user, password }) },
      );
    const sendWrongPasswords = async (count, user) =>
      countValues(
        await runConcurrently(count, async (n) => (await sendLogin(user(n), "guess")).status),
      );

    for (let n = 0; n < 8; n++)
      assert.equal((await sendLogin("alice", "correct horse")).status, 204);
    // The last refund follows its response, and shows in the next one.
    await waitUntil(
      async () =>
        (await sendLogin("alice", "correct horse")).headers["x-ratelimit-remaining"] === "4",
    );
    assert.equal((await sendLogin(undefined, "guess")).status, 400);
    assert.deepEqual(await sendWrongPasswords(100, (n) => (n % 2 ? "alice" : "Alice")), {
      401: 5,
      429: 95,
    });
    assert.deepEqual(await sendWrongPasswords(30, (n) => `user${n}`), { 401: 15, 429: 15 });
  });
}

test("the Prometheus example exports the limiter's counters", async (t) => {
  const url = await startServer(t, "examples/node/prometheus.mjs");
  await collectStatuses(url, "/", "/", "/metrics", "/", "/");
  const lines = (await sendRequest(`${url}/metrics`)).body.match(/^paceline_.*/gm);
  assert.deepEqual(lines, [
    'paceline_calls_total{limiter="api",outcome="allowed"} 3',
    'paceline_calls_total{limiter="api",outcome="refused"} 1',
    'paceline_degraded_total{limiter="api"} 0',
    'paceline_errors_total{limiter="api"} 0',
    'paceline_waiting{limiter="api"} 0',
  ]);
});
