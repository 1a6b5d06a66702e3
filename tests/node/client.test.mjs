import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Limiter, RateLimited } from "paceline";
import { rateLimitFetch } from "paceline/client";
import {
  captureLog,
  countValues,
  forEachStore,
  runConcurrently,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";

async function startUpstream(t, handle) {
  const server = createServer(handle).listen(0, "127.0.0.1");
  await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  const host = `127.0.0.1:${server.address().port}`;
  return { url: `http://${host}/`, host };
}

const listUsed = async (limiter, key) =>
  (await limiter.getUsage(key)).rules.map(({ used }) => used);

test("a strict upstream with 0 to 50 ms of delay answers no 429", async (t) => {
  const count = Number(process.env.CLIENT_REQUEST_COUNT ?? 30);
  const arrivalTimes = [];
  let seed = 1;
  const { url } = await startUpstream(t, async (_request, response) => {
    seed = (seed * 48271) % 2147483647;
    await sleep(seed % 51);
    const isAllowed = performance.now() - (arrivalTimes.at(-10) ?? -Infinity) >= 1000;
    if (isAllowed) arrivalTimes.push(performance.now());
    response.writeHead(isAllowed ? 200 : 429).end();
  });
  const limitedFetch = rateLimitFetch("10/s");
  const statuses = await runConcurrently(count, async () => (await limitedFetch(url)).status);
  assert.deepEqual(countValues(statuses), { 200: count });
  const rate = ((count - 10) * 1000) / (arrivalTimes.at(-1) - arrivalTimes[9]);
  t.diagnostic(`${rate.toFixed(2)} requests a second`);
});

forEachStore(await startRedisForFile(), ({ open }) => {
  test("a request holds its slot until the response body ends", async (t) => {
    let [runningCount, maxRunningCount] = [0, 0];
    const { url } = await startUpstream(t, async (_request, response) => {
      maxRunningCount = Math.max(maxRunningCount, ++runningCount);
      response.write("first ");
      await waitUntil(() => maxRunningCount >= 3);
      await sleep(10);
      runningCount--;
      response.end("last");
    });
    const limitedFetch = rateLimitFetch("3 concurrent", { name: "test", store: open() });
    const bodies = await runConcurrently(15, async () => (await limitedFetch(url)).text());
    assert.deepEqual([countValues(bodies), maxRunningCount], [{ "first last": 15 }, 3]);
  });

  test("Retry-After pauses other clients that use the same key and credential", async (t) => {
    const { url } = await startUpstream(t, (_request, response) =>
      response.writeHead(429, { "Retry-After": "600" }).end(),
    );
    const options = { name: "test", store: open(), timeoutMs: 10_000 };
    const [first, second] = [rateLimitFetch("100/s", options), rateLimitFetch("100/s", options)];
    const as = (user) => ({ headers: { Authorization: `Bearer ${user}` } });
    assert.equal((await first(url, as("alice"))).status, 429);
    await assert.rejects(
      second(new Request(url, as("alice"))),
      (error) => error instanceof RateLimited && error.decision.retryAfterMs > 590_000,
    );
    assert.equal((await second(url, as("bob"))).status, 429);
  });

  test("cost reads the request body, and actualCost settles it from the response", async (t) => {
    const { url, host } = await startUpstream(t, async (request, response) =>
      response.end(JSON.stringify({ echo: await text(request), tokens: 12 })),
    );
    const store = open();
    const requests = new Limiter("10/hour; 1 concurrent", { name: "requests", store });
    const tokens = new Limiter("1000/hour", { name: "tokens", store });
    const limitedFetch = rateLimitFetch({
      limits: [[requests], [tokens, "acme", async (request) => (await request.json()).max]],
      actualCost: async (response) => (await response.json()).tokens,
    });
    const init = { method: "POST", body: '{"max":500}' };
    for (const args of [[url, init], [new Request(url, init)], [new URL(url), init]]) {
      assert.equal((await (await limitedFetch(...args)).json()).echo, init.body);
    }
    assert.deepEqual(
      [await listUsed(requests, host), await listUsed(tokens, "acme")],
      [[3, 0], [36]],
    );
  });
});

test("cancellation, an abort, a broken body and a failed connection each free the slot", async (t) => {
  const { url } = await startUpstream(t, (request, response) => {
    if (request.url === "/reset") return request.socket.destroy();
    response.write("first", () => request.url === "/broken" && response.socket.end());
  });
  const limitedFetch = rateLimitFetch("1 concurrent", {
    key: "k",
    permitTtlMs: 600_000,
    actualCost: () => null,
  });
  const endings = [
    async () => (await limitedFetch(url)).body.cancel(),
    async () => {
      const controller = new AbortController();
      const response = await limitedFetch(url, { signal: controller.signal });
      assert.deepEqual(
        [response.url, response.type, await listUsed(limitedFetch.limiter, "k")],
        [url, "basic", [1]],
      );
      controller.abort();
      t.after(() => response);
    },
    () => assert.rejects(async () => (await limitedFetch(`${url}broken`)).text(), TypeError),
    () => assert.rejects(limitedFetch(`${url}reset`), TypeError),
  ];
  for (const end of endings) {
    await end();
    await waitUntil(async () => (await listUsed(limitedFetch.limiter, "k"))[0] === 0, end);
  }
});

test("a body left unread for permitTtlMs frees its slot, and that is logged", async (t) => {
  const log = captureLog(t);
  const { url } = await startUpstream(t, (_request, response) => response.end("body"));
  const limitedFetch = rateLimitFetch("1 concurrent", { permitTtlMs: 200 });
  const responses = [await limitedFetch(url), await limitedFetch(url)];
  await waitUntil(() => log.length > 0);
  assert.deepEqual(await Promise.all(responses.map((response) => response.text())), [
    "body",
    "body",
  ]);
});

test("maxRetries repeats a refused request unless its body is a stream", async (t) => {
  const bodies = [];
  const { url } = await startUpstream(t, async (request, response) => {
    bodies.push(await text(request));
    response.writeHead(429, { "retry-after-ms": "5" }).end("refused");
  });
  const limitedFetch = rateLimitFetch("100/s; 1 concurrent", { maxRetries: 2 });
  const calls = [
    [url, { method: "POST", body: "string" }],
    [new Request(url, { method: "POST", body: "request" })],
    [url, { method: "POST", body: new Blob(["stream"]).stream(), duplex: "half" }],
  ];
  for (const args of calls) assert.equal(await (await limitedFetch(...args)).text(), "refused");
  assert.deepEqual(countValues(bodies), { string: 3, request: 3, stream: 1 });
});

test("an aborted or timed-out wait sends nothing", async (t) => {
  let requestCount = 0;
  const { url } = await startUpstream(t, (_request, response) =>
    response.end(String(++requestCount)),
  );
  const limitedFetch = rateLimitFetch("1/hour");
  await limitedFetch(url);
  await assert.rejects(limitedFetch(url, { signal: AbortSignal.timeout(20) }), {
    name: "TimeoutError",
  });
  await assert.rejects(rateLimitFetch(limitedFetch.limiter, { timeoutMs: 1000 })(url), RateLimited);
  assert.equal(requestCount, 1);
});

test("an exception in actualCost is logged, and keeps the response and the estimate", async (t) => {
  const log = captureLog(t);
  const { url, host } = await startUpstream(t, (_request, response) => response.end("not JSON"));
  const limitedFetch = rateLimitFetch("100/hour", {
    cost: 7,
    actualCost: (response) => response.json(),
  });
  assert.equal(await (await limitedFetch(url)).text(), "not JSON");
  assert.deepEqual(await listUsed(limitedFetch.limiter, host), [7]);
  assert.match(log.join(), /actualCost failed: "SyntaxError/);
});

test("applyResponse accepts Headers and plain objects, and ignores malformed values", async () => {
  const api = new Limiter("100/s");
  assert.equal(await api.applyResponse("a", 429, new Headers({ "Retry-After": "30" })), 30_000);
  assert.equal(await api.applyResponse("b", 503, { "Retry-After": 2, other: undefined }), 2000);
  assert.equal(await api.applyResponse("c", 429, { "retry-after": "-1" }), undefined);
  assert.deepEqual([await api.tryAcquire("a"), await api.tryAcquire("c")], [false, true]);
  await assert.rejects(api.applyResponse("a", "429", {}), /status must be/);
});

test("rateLimitFetch rejects invalid or conflicting options", () => {
  const api = new Limiter("1/s");
  const cases = [
    [[], /limit must be/],
    [["1/s", { retries: 1 }], /unknown option "retries"/],
    [["1/s", { limits: [[api]] }], /either a limit or limits/],
    [[{ limits: [] }], /must not be empty/],
    [[{ limits: [[api]], cost: 2 }], /cost cannot be combined/],
    [[api, { name: "a" }], /name cannot be combined/],
  ];
  for (const [args, message] of cases)
    assert.throws(() => rateLimitFetch(...args), { name: "ConfigError", message });
});
