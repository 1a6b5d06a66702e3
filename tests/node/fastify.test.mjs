import assert from "node:assert/strict";
import { test } from "node:test";
import Fastify from "fastify";
import { Limiter } from "paceline";
import plugin from "paceline/fastify";
import {
  collectStatuses,
  createIsolatedStore,
  sendRequest,
  serveApp,
  startRedisForFile,
} from "./support/index.mjs";

const redis = await startRedisForFile();
const sendOk = async () => "ok";
const withLimit = (rateLimit) => ({ config: { rateLimit } });

test("a route replaces the plugin's limit or opts out; other routes and 404s share it", async (t) => {
  const app = Fastify().register(plugin, {
    limit: "2/hour",
    name: "site",
    store: createIsolatedStore(redis.url),
  });
  app.get("/a", sendOk).get("/free", withLimit(false), sendOk);
  app.get("/own", withLimit({ limit: "1/hour" }), sendOk);
  app.get("/ready", withLimit({ limit: new Limiter("1/hour") }), sendOk);
  app.register(async (child) => child.get("/b", sendOk), { prefix: "/v1" });
  const url = await serveApp(t, app);
  assert.deepEqual(
    await collectStatuses(url, "/own", "/own", "/ready", "/ready"),
    [200, 429, 200, 429],
  );
  assert.deepEqual(
    await collectStatuses(url, "/a", "/nowhere", "/v1/b", "/free"),
    [200, 404, 429, 200],
  );
});

test("HEAD and a trailing slash share their route's budget", async (t) => {
  const route = {
    method: ["GET", "POST"],
    url: "/",
    handler: sendOk,
    ...withLimit({ limit: "2/hour" }),
  };
  const app = Fastify()
    .register(plugin)
    .register(async (v1) => v1.route(route), { prefix: "/v1" });
  const requests = ["/v1", "/v1/", ["/v1", {}, { method: "HEAD" }]];
  assert.deepEqual(await collectStatuses(await serveApp(t, app), ...requests), [200, 200, 429]);
});

test("at preHandler the key can come from the body", async (t) => {
  const options = { limit: "1/hour", hook: "preHandler", key: (request) => request.body.user };
  const app = (await Fastify().register(plugin)).post(
    "/",
    withLimit(options),
    async (request) => request.rateLimit.key,
  );
  const url = await serveApp(t, app);
  const createPost = (user) => [
    "/",
    { "content-type": "application/json" },
    { method: "POST", body: JSON.stringify({ user }) },
  ];
  assert.equal((await sendRequest(url, ...createPost("alice").slice(1))).body, "alice");
  assert.deepEqual(
    await collectStatuses(
      url,
      createPost("alice"),
      createPost("bob"),
      createPost({}),
      createPost(),
    ),
    [429, 200, 400, 400],
  );
});

test("Fastify's trustProxy does not let a client choose its key", async (t) => {
  const app = Fastify({ trustProxy: true }).register(plugin, { limit: "1/hour" }).get("/", sendOk);
  const requests = ["192.0.2.1", "192.0.2.2"].map((address) => [
    "/",
    { "x-forwarded-for": address },
  ]);
  assert.deepEqual(await collectStatuses(await serveApp(t, app), ...requests), [200, 429]);
});

test("bad options fail at start", async () => {
  await assert.rejects(Fastify().register(plugin, { max: 5 }).ready(), /unknown option "max"/);
  const unnamed = Fastify().register(plugin, { limit: "1/s", store: redis.url });
  await assert.rejects(unnamed.ready(), { name: "ConfigError", message: /name is required/ });
  const app = await Fastify().register(plugin);
  assert.throws(() => app.get("/a", withLimit({ limit: "lots" }), sendOk), /lots/);
  assert.throws(() => app.get("/b", withLimit(true), sendOk), /config\.rateLimit/);
});

test("a route's own hook, set before the plugin has loaded, is an error", async (t) => {
  const app = Fastify()
    .register(plugin)
    .get("/", withLimit({ limit: "1/hour", hook: "preHandler" }), sendOk);
  assert.match((await sendRequest(await serveApp(t, app))).body, /await app\.register/);
});

test("a route's limit runs once, after the route's own hooks", async (t) => {
  const app = await Fastify().register(plugin, { limit: "1/hour" });
  const authenticate = async (request) => void Object.assign(request, { user: "alice" });
  app.get(
    "/",
    { onRequest: authenticate, ...withLimit({ limit: "3/hour", key: (request) => request.user }) },
    sendOk,
  );
  const head = ["/", {}, { method: "HEAD" }];
  assert.deepEqual(
    await collectStatuses(await serveApp(t, app), "/", head, "/", head),
    [200, 200, 200, 429],
  );
});

for (const storeUrl of ["memory://", redis.url]) {
  const storeName = storeUrl.split(":")[0];

  test(`a route under two registrations is charged once on ${storeName}`, async (t) => {
    for (const isAwaited of [true, false]) {
      const store = createIsolatedStore(storeUrl);
      const app = Fastify().register(plugin, { store }).register(plugin, { store });
      if (isAwaited) await app;
      const url = await serveApp(t, app.get("/", withLimit({ limit: "6/minute" }), sendOk));
      const statuses = await collectStatuses(url, ...Array(8).fill("/"));
      assert.deepEqual(statuses, [200, 200, 200, 200, 200, 200, 429, 429]);
    }
  });

  test(`the paths of one handler share a budget on ${storeName}`, async (t) => {
    const app = await Fastify().register(plugin, { store: createIsolatedStore(storeUrl) });
    for (const path of ["/fr/signin", "/en/signin", "/signin"]) {
      app.get(path, withLimit({ limit: "2/hour" }), sendOk);
    }
    app.post("/signin", withLimit({ limit: "2/hour" }), sendOk);
    app.get("/other", withLimit({ limit: "2/hour" }), async () => "other");
    const requests = [
      "/signin",
      "/fr/signin",
      "/en/signin",
      "/other",
      ["/signin", {}, { method: "POST" }],
    ];
    assert.deepEqual(
      await collectStatuses(await serveApp(t, app), ...requests),
      [200, 200, 429, 200, 200],
    );
  });
}

test("a route's stored name is its least path, in any registration order", async () => {
  for (const paths of [
    ["/a", "/b"],
    ["/b", "/a"],
  ]) {
    const app = await Fastify().register(plugin, { store: redis.url });
    for (const path of paths) app.get(path, withLimit({ limit: "2/hour" }), sendOk);
    assert.deepEqual(
      app.paceline.limiters.map(({ name }) => name),
      ["GET /a"],
    );
  }
});

test("app.paceline exposes the limiters of the plugin and of each route", async (t) => {
  const app = await Fastify().register(plugin, { limit: "1/hour" });
  app.get("/", sendOk).get("/own", withLimit({ limit: "2/hour" }), sendOk);
  const url = await serveApp(t, app);
  const { limiter, limiters } = app.paceline;
  assert.deepEqual(limiters, [limiter, ...app.paceline.getRouteLimiters("GET", "/own")]);
  await limiters[1].block("127.0.0.1", 60_000);
  assert.deepEqual(await collectStatuses(url, "/own", "/", "/"), [429, 200, 429]);
  await limiter.reset("127.0.0.1");
  assert.deepEqual(await collectStatuses(url, "/"), [200]);
});

test("at preHandler, a request with a malformed or invalid body is charged", async (t) => {
  const options = { limit: "2/hour", hook: "preHandler", key: (request) => request.body.user };
  const schema = { body: { type: "object", required: ["user"] } };
  const createPost = (body) => [
    "/",
    { "content-type": "application/json" },
    { method: "POST", body },
  ];
  const requests = ["{", "{}", "{", '{"user":"alice"}'].map(createPost);
  for (const isPerRoute of [true, false]) {
    const app = await Fastify().register(plugin, isPerRoute ? {} : options);
    app.post("/", { schema, ...(isPerRoute && withLimit(options)) }, sendOk);
    const statuses = await collectStatuses(await serveApp(t, app), ...requests);
    assert.deepEqual(statuses, [400, 400, 429, 200]);
  }
});
