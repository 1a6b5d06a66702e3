// Fetch handlers, Hono and Koa. Their shared behaviour is in http.test.mjs.

import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { Hono } from "hono";
import { HTTPException } from "hono/http-exception";
import Koa from "koa";
import { Limiter } from "paceline";
import { withRateLimit } from "paceline/fetch";
import { rateLimit as honoRateLimit } from "paceline/hono";
import { rateLimit as koaRateLimit } from "paceline/koa";
import { collectStatuses, runConcurrently, sendRequest, serveApp } from "./support/index.mjs";

const sendOk = () => new Response("ok");
const getConstantKey = () => "alice";
const createRequest = (forwardedFor) =>
  new Request("http://localhost/", {
    headers: forwardedFor && { "x-forwarded-for": forwardedFor },
  });

async function collectFetchStatuses(handler, ...requests) {
  const statuses = [];
  for (const request of requests) statuses.push((await handler(request)).status);
  return statuses;
}

test("each adapter requires a name on a shared store, and exposes its limiters", () => {
  const limiter = new Limiter("1/s");
  for (const create of [honoRateLimit, koaRateLimit, (options) => withRateLimit(sendOk, options)]) {
    const options = { limit: "1/s", key: getConstantKey, store: "redis://127.0.0.1:1" };
    assert.throws(() => create(options), { name: "ConfigError", message: /name is required/ });
    const adapter = create({ limit: limiter, key: getConstantKey });
    assert.deepEqual([adapter.limiter, adapter.limiters], [limiter, [limiter]]);
  }
});

describe("Fetch", () => {
  test("without key or trustedProxies, construction fails", () => {
    for (const options of [
      { limit: "1/s" },
      { limit: "1/s", trustedProxies: 0 },
      { limit: "1/s", trustedProxies: [] },
      { limits: [[new Limiter("1/s"), getConstantKey], [new Limiter("1/s")]] },
    ]) {
      const expected = { name: "ConfigError", message: /set key .* or trustedProxies/ };
      assert.throws(() => withRateLimit(sendOk, options), expected);
    }
  });

  test("a request with no forwarded address is 400, not a shared budget", async () => {
    for (const trustedProxies of [1, ["10.0.0.0/8"]]) {
      const handler = withRateLimit(sendOk, { limit: "1/hour", trustedProxies });
      const requests = [undefined, "junk", "192.0.2.7", "1.1.1.1, 192.0.2.7", "192.0.2.8"];
      const statuses = await collectFetchStatuses(handler, ...requests.map(createRequest));
      assert.deepEqual(statuses, [400, 400, 200, 429, 200]);
    }
  });

  test("the handler and the callbacks receive the second argument", async () => {
    const key = (_request, { params }) => params.id;
    const handler = withRateLimit((_request, { params }) => new Response(params.id), {
      limit: "1/hour",
      key,
    });
    const callHandler = (id) => handler(createRequest(), { params: { id } });
    assert.equal(await (await callHandler("a")).text(), "a");
    assert.deepEqual(await collectFetchStatuses(callHandler, "a", "b"), [429, 200]);
  });

  test("one Request object is charged on each call, also concurrently", async () => {
    const handler = withRateLimit(async () => sendOk(), { limit: "3/hour", key: getConstantKey });
    const request = createRequest();
    const responses = await runConcurrently(4, () => handler(request));
    assert.deepEqual(
      responses.map(({ status }) => status),
      [200, 200, 200, 429],
    );
    assert.equal(responses[0].headers.get("x-ratelimit-remaining"), "2");
  });

  test("a response with immutable headers is copied", async () => {
    const redirect = () => Response.redirect("http://localhost/next", 307);
    const handler = withRateLimit(redirect, { limit: "3/hour", key: getConstantKey });
    const { status, headers } = await handler(createRequest());
    assert.deepEqual(
      [status, headers.get("location"), headers.get("x-ratelimit-remaining")],
      [307, "http://localhost/next", "2"],
    );
  });

  test("a success is refunded even if its short body is never read", async () => {
    const handler = withRateLimit(sendOk, {
      limit: "1/hour",
      key: getConstantKey,
      count: "failures",
    });
    await handler(createRequest());
    await new Promise(setImmediate);
    assert.equal((await handler.limiter.peek("alice")).used, 0);
  });
});

describe("Hono", () => {
  test("without an address, key or trustedProxies, a request fails", async () => {
    const app = new Hono().use(honoRateLimit({ limit: "1/hour" })).get("/", sendOk);
    app.onError((error, context) => context.text(error.message, 500));
    assert.match(await (await app.request("/")).text(), /set key or trustedProxies/);
    const env = { incoming: { socket: { remoteAddress: "127.0.0.1" }, headers: {} } };
    assert.equal((await app.request("/", {}, env)).status, 200);
  });

  test("a refusal can use the context, or throw an HTTPException", async () => {
    for (const refusal of [
      (context, decision) => context.json({ limit: decision.limit }),
      () => {
        throw new HTTPException(429, { res: Response.json({ limit: 1 }) });
      },
    ]) {
      const app = new Hono().use(honoRateLimit({ limit: "1/hour", key: getConstantKey, refusal }));
      await app.request("/");
      const response = await app.request("/");
      assert.deepEqual([response.status, await response.json()], [429, { limit: 1 }]);
      assert.ok(response.headers.get("retry-after") > 3500);
    }
  });

  test("a refusal keeps the headers of earlier middleware, and is charged once", async () => {
    const middleware = honoRateLimit({ limit: "1/hour", key: getConstantKey });
    const addHeader = (context, next) => {
      context.header("x-request-id", "7");
      return next();
    };
    const app = new Hono().use(addHeader, middleware).get("/", middleware, sendOk);
    assert.equal((await app.request("/")).status, 200);
    const { status, headers } = await app.request("/");
    assert.deepEqual([status, headers.get("x-request-id")], [429, "7"]);
  });
});

describe("Koa", () => {
  test("a thrown error keeps the headers, also from a refusal", async (t) => {
    const refusal = (context) => context.throw(429, "later");
    const app = new Koa().use(koaRateLimit({ limit: "1/hour", refusal }));
    const url = await serveApp(
      t,
      app.use((context) => context.throw(403)),
    );
    const [first, second] = [await sendRequest(url), await sendRequest(url)];
    assert.deepEqual([first.status, first.headers["x-ratelimit-limit"]], [403, "1"]);
    assert.deepEqual([second.status, second.body], [429, "later"]);
    assert.ok(second.headers["retry-after"] > 3500);
  });

  test("app.proxy does not let a client choose its key", async (t) => {
    const app = new Koa({ proxy: true }).use(koaRateLimit({ limit: "1/hour" }));
    const requests = ["192.0.2.1", "192.0.2.2"].map((ip) => ["/", { "x-forwarded-for": ip }]);
    assert.deepEqual(await collectStatuses(await serveApp(t, app), ...requests), [404, 429]);
  });
});
