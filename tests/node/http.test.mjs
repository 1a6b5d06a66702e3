// The HTTP vectors that all languages share, and the behaviour that all Node adapters share.

import assert from "node:assert/strict";
import { PassThrough } from "node:stream";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Limiter, setLogger } from "paceline";
import { buildHeaders, getClientKey } from "paceline/http";
import { FRAMEWORKS } from "./support/frameworks.mjs";
import {
  collectStatuses,
  countValues,
  createIsolatedStore,
  loadVectors,
  runConcurrently,
  runNode,
  sendRequest,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";
import { findFreePort } from "./support/redis.mjs";

const redis = await startRedisForFile();
const unreachableUrl = `redis://127.0.0.1:${await findFreePort()}`;
const logMessages = [];
setLogger((_level, message) => logMessages.push(message));
// @hono/node-server prints the errors that the cases cause on purpose.
console.error = console.info = () => {};

function createStream(failAfterMs) {
  const body = new PassThrough();
  body.write("first\n");
  if (failAfterMs) setTimeout(() => body.destroy(new Error("the body failed")), failAfterMs);
  return body;
}

const ROUTES = {
  "/": async () => ({ body: "ok" }),
  "/users/:id": async () => ({ body: "user" }),
  "/status/:code": async ({ code }) => ({ status: Number(code) }),
  "/slow/:code": ({ code }) => sleep(200, { status: Number(code) }),
  "/html/:code": async ({ code }) => ({ status: Number(code), type: "text/html", body: "<p>" }),
  "/json/:code": async ({ code }) => ({
    status: Number(code),
    type: "application/json",
    body: "{}",
  }),
  "/decision": async (_, info) => ({ body: String(info.decision.remaining) }),
  "/key": async (_, info) => ({ body: `${info.key} ${info.limit}` }),
  "/error": async () => assert.fail("the handler failed"),
  "/stream": async () => ({ body: createStream() }),
  "/broken-stream": async () => ({ body: createStream(100) }),
};

function convertOptions(spec, framework, store) {
  const createCallback = (header, convert = (value) => value) => {
    const callback = (request) => convert(framework.getHeader(request, header));
    return header && (spec.async ? async (request) => callback(request) : callback);
  };
  const limits = spec.limits?.map(({ limit, key_header }, index) => [
    new Limiter(limit, { name: `limit${index}`, store }),
    createCallback(key_header),
  ]);
  return {
    ...(limits ? { limits } : { limit: createCallback(spec.limit_header) ?? spec.limit, store }),
    name: spec.name,
    count: spec.count,
    dryRun: spec.dry_run,
    exempt: spec.exempt,
    ietf: spec.ietf,
    legacyHeaders: spec.x_headers,
    blockForMs: spec.block_for_ms,
    onStoreError: spec.on_store_error,
    trustedProxies: spec.trusted_proxies,
    key: createCallback(spec.key_header, (value) => (spec.key_as_list ? [value] : value)),
    cost: createCallback(spec.cost_header, (value) => Number(value ?? 1)),
    skip: createCallback(spec.skip_header, (value) => value === "yes"),
    isSuccess:
      spec.success_below && ((...args) => framework.getStatus(...args) < spec.success_below),
    refusal: spec.refusal && framework.createRefusal(spec.refusal),
    ...(spec.fail_in && { [spec.fail_in]: () => assert.fail("the callback failed") }),
  };
}

function assertHeader(name, actual, expected) {
  if (expected === null || typeof expected === "string") {
    return assert.equal(actual?.toLowerCase() ?? null, expected?.toLowerCase() ?? null, name);
  }
  const [min, max] = expected.between ?? expected.from_now;
  const value = Number(actual) - (expected.from_now ? Date.now() / 1000 : 0);
  assert.ok(min <= value && value <= max, `${name}: ${actual}`);
}

/** Express keeps express-rate-limit's refusal, and NestJS reports errors as JSON. */
function adaptExpectations(frameworkName, caseId, step) {
  if (!caseId.startsWith("body-")) return step;
  const { expected_status: statusCode, expected_body: message } = step;
  if (FRAMEWORKS[frameworkName].hasJsonErrors) {
    const expected_headers = { "content-type": "application/json; charset=utf-8" };
    return { ...step, expected_headers, expected_body: JSON.stringify({ statusCode, message }) };
  }
  if (statusCode !== 429 || !/Express|node:http/.test(frameworkName)) return step;
  return { expected_status: 429, expected_body: "Too many requests, please try again later." };
}

async function runStep(baseUrl, step) {
  const url = baseUrl + (step.path ?? "/");
  const headers = Object.entries(step.headers ?? {}).map(([name, value]) => [
    name,
    value.count ? value.repeat.repeat(value.count) : value,
  ]);
  const init = { method: step.method, headers, redirect: "manual" };
  if (step.concurrency) {
    const responses = await runConcurrently(step.concurrency, () => sendRequest(url, {}, init));
    const statusCounts = countValues(responses.map(({ status }) => status));
    return assert.deepEqual(statusCounts, step.expected_status_counts);
  }
  const logStart = logMessages.length;
  let response = await fetch(url, init);
  if (step.retry_if_refused && response.status === 429) {
    await sleep(response.headers.get("retry-after") * 1000);
    response = await fetch(url, init);
  }
  assert.equal(response.status, step.expected_status, JSON.stringify(step));
  for (const [name, expected] of Object.entries(step.expected_headers ?? {})) {
    assertHeader(name, response.headers.get(name), expected);
  }
  if (step.expected_first_chunk) {
    const reader = response.body.getReader();
    assert.equal(Buffer.from((await reader.read()).value).toString(), step.expected_first_chunk);
    return reader.cancel();
  }
  if (step.expected_incomplete_body) return assert.rejects(response.text());
  const body = await response.text();
  if (step.expected_body) assert.equal(body, step.expected_body);
  if (step.expected_log) {
    await waitUntil(() => logMessages.slice(logStart).some((m) => m.includes(step.expected_log)));
  }
}

async function runCase(t, frameworkName, storeUrl, vector) {
  const framework = FRAMEWORKS[frameworkName];
  const specs = vector.stack ?? [vector.options];
  const [{ store_down, mount, limit, limit_header }] = specs;
  const store = createIsolatedStore(store_down ? unreachableUrl : storeUrl);
  const startApp = async () =>
    framework.serve(t, {
      stack: specs.map((spec) => convertOptions(spec, framework, store)),
      routes: ROUTES,
      isPerRoute: vector.requires?.includes("per_route"),
      mount,
      baseLimit: limit_header && limit,
    });
  if (vector.expected_error) {
    return assert.rejects(startApp, {
      name: "ConfigError",
      message: new RegExp(vector.expected_error),
    });
  }
  const url = await startApp();
  for (const step of vector.requests) {
    await runStep(url, adaptExpectations(frameworkName, vector.id, step));
  }
}

const STORE_URLS = { memory: "memory://", Redis: redis.url };
const { cases } = loadVectors("http");

for (const vector of cases) {
  // The adapters share one log, and requests that must overlap need an idle event loop.
  const isConcurrent = !vector.requests.some(
    (step) => step.expected_log || (step.concurrency && step.path === "/slow/200"),
  );
  describe(vector.name, { concurrency: isConcurrent }, () => {
    for (const [name, { supportsBaseLimit }] of Object.entries(FRAMEWORKS)) {
      if (vector.requires?.includes("base_limit") && !supportsBaseLimit) continue;
      for (const [storeName, storeUrl] of Object.entries(STORE_URLS)) {
        test(`${name} on ${storeName}`, (t) => runCase(t, name, storeUrl, vector));
      }
    }
  });
}

const forwardedFrom = (address) => ["/key", { "x-forwarded-for": address }];

for (const [name, framework] of Object.entries(FRAMEWORKS)) {
  const serveRoutes = (t, ...stack) => framework.serve(t, { stack, routes: ROUTES });

  describe(name, () => {
    test("getClientKey in a key function applies trustedProxies", async (t) => {
      const getKey = (request) => `anonymous ${framework.getClientKey(request)}`;
      for (const key of [getKey, (request) => sleep(1).then(() => getKey(request))]) {
        const url = await serveRoutes(t, { limit: "1/hour", trustedProxies: 1, key });
        const { body } = await sendRequest(`${url}/key`, forwardedFrom("1.1.1.1, 192.0.2.7")[1]);
        assert.equal(body, "anonymous 192.0.2.7 1");
        const requests = ["192.0.2.8", "192.0.2.7"].map(forwardedFrom);
        assert.deepEqual(await collectStatuses(url, ...requests), [200, 429]);
      }
    });

    test("with limits, the reported key and limit belong to one limiter", async (t) => {
      const limits = [[new Limiter("9/hour")], [new Limiter("2/hour"), () => "alice"]];
      const url = await serveRoutes(t, { limits });
      assert.equal((await sendRequest(`${url}/key`)).body, "alice 2");
    });

    test("stacked limiters each send the header families that they select", async (t) => {
      const url = await serveRoutes(t, { limit: "2/hour" }, { limit: "9/hour", ietf: "draft-6" });
      const { headers } = await sendRequest(url);
      assert.deepEqual([headers["x-ratelimit-limit"], headers["ratelimit-limit"]], ["2", "9"]);
    });

    test("a callback that throws a falsy value or a routing keyword answers 500", async (t) => {
      for (const thrown of [undefined, null, false, "route", "router"]) {
        const throwValue = () => {
          throw thrown;
        };
        for (const key of [throwValue, async () => throwValue()]) {
          const url = await serveRoutes(t, { limit: "9/hour", key });
          assert.deepEqual(await collectStatuses(url, "/"), [500]);
        }
      }
    });

    test("a request stays charged, and that is logged, if isSuccess throws", async (t) => {
      const isSuccess = () => assert.fail(`isSuccess failed in ${name}`);
      const url = await serveRoutes(t, { limit: "1/hour", count: "failures", isSuccess });
      assert.deepEqual(await collectStatuses(url, "/", "/"), [200, 429]);
      assert.ok(logMessages.some((message) => message.includes(`isSuccess failed in ${name}`)));
    });
  });
}

test("the workers of a cluster share every adapter's limit by default", async () => {
  const totals = JSON.parse((await runNode(["tests/node/support/web-pool.mjs"])).stdout);
  const names = Object.keys(FRAMEWORKS).flatMap((name) =>
    ["text", "Limiter", "route"].map((variant) => `${name}, ${variant}`),
  );
  assert.deepEqual(totals, Object.fromEntries(names.map((name) => [name, 4])));
});

describe("paceline/http", () => {
  test("getClientKey reads X-Forwarded-For only from trusted proxies", () => {
    const header = ["1.1.1.1, 192.0.2.7", "10.0.0.2"];
    assert.equal(getClientKey("::ffff:10.0.0.1", header), "10.0.0.1");
    assert.equal(getClientKey("10.0.0.1", header, { trustedProxies: 2 }), "192.0.2.7");
    assert.equal(getClientKey("10.0.0.1", header, { trustedProxies: ["10.0.0.0/8"] }), "192.0.2.7");
    assert.equal(getClientKey("2001:db8:0:1::5", null, { ipv6Subnet: 64 }), "2001:db8:0:1::/64");
    assert.equal(getClientKey(undefined), "unknown");
    assert.throws(() => getClientKey(7), /peer must be/);
    assert.throws(() => getClientKey("::1", null, { hops: 1 }), /unknown option "hops"/);
  });

  test("buildHeaders returns the headers of an admission and of a refusal", () => {
    const limiter = new Limiter("1/hour");
    const options = { legacyHeaders: false, ietf: "draft-8", name: "api" };
    assert.deepEqual(buildHeaders(limiter.attemptSync(), options), {
      "RateLimit-Policy": '"api";q=1;w=3600',
      RateLimit: '"api";r=0;t=3600',
    });
    const headers = buildHeaders(limiter.attemptSync());
    assertHeader("Retry-After", headers["Retry-After"], { between: [3540, 3600] });
    assert.deepEqual([headers["X-RateLimit-Limit"], headers["X-RateLimit-Remaining"]], ["1", "0"]);
    assert.throws(() => buildHeaders(true), /decision must be a Decision/);
  });
});
