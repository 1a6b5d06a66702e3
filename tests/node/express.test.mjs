import assert from "node:assert/strict";
import { once } from "node:events";
import { request } from "node:http";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import cors from "cors";
import express5 from "express";
import express4 from "express4";
import { Limiter } from "paceline";
import { rateLimit } from "paceline/express";
import {
  captureLog,
  collectStatuses,
  createIsolatedStore,
  createTempDirectory,
  sendRequest,
  serveApp,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";

const redis = await startRedisForFile();
const sendOk = (_, res) => res.send("ok");
const forwardFrom = (address) => ["/", { "x-forwarded-for": address }];

for (const [version, express] of [
  [4, express4],
  [5, express5],
]) {
  const createApp = (options) =>
    express().set("env", "test").use(rateLimit(options)).get("/", sendOk);

  describe(`Express ${version}`, () => {
    test("trust proxy true means one hop, however long the header", async (t) => {
      const url = await serveApp(t, createApp({ limit: "1/hour" }).set("trust proxy", true));
      const headers = ["1.1.1.1, 192.0.2.7", `${"2.2.2.2, ".repeat(1500)}192.0.2.7`, "192.0.2.8"];
      assert.deepEqual(await collectStatuses(url, ...headers.map(forwardFrom)), [200, 429, 200]);
    });

    test("middleware created in each request is logged once", async (t) => {
      const log = captureLog(t);
      const app = express().use((req, res, next) =>
        rateLimit({ limit: `${version}/day` })(req, res, next),
      );
      await collectStatuses(await serveApp(t, app.get("/", sendOk)), ["/"], ["/"], ["/"]);
      assert.equal(
        log.filter((line) => String(line).includes("created in each request")).length,
        1,
      );
    });

    test("trustedProxies overrides trust proxy", async (t) => {
      const url = await serveApp(t, createApp({ limit: "1/hour", trustedProxies: 2 }));
      const headers = ["192.0.2.7, 10.0.0.1", "192.0.2.7, 10.0.0.2", "192.0.2.8, 10.0.0.1"];
      assert.deepEqual(await collectStatuses(url, ...headers.map(forwardFrom)), [200, 429, 200]);
    });

    test("an ignored X-Forwarded-For is logged once", async (t) => {
      const log = captureLog(t);
      await collectStatuses(
        await serveApp(t, createApp({ limit: "9/hour" })),
        forwardFrom("192.0.2.1"),
        forwardFrom("192.0.2.2"),
      );
      await waitUntil(() => log.length > 0);
      assert.deepEqual(
        log.map((line) => line.includes("X-Forwarded-For")),
        [true],
      );
    });

    test("peers on a Unix socket share one key", async (t) => {
      const socketPath = join(createTempDirectory(), "socket");
      const server = createApp({ limit: "1/hour" }).listen(socketPath);
      t.after(() => server.close());
      await once(server, "listening");
      const requestStatus = async () =>
        (await once(request({ socketPath, agent: false }).end(), "response"))[0].resume()
          .statusCode;
      assert.deepEqual([await requestStatus(), await requestStatus()], [200, 429]);
    });

    test("a disconnect counts as a failure", async (t) => {
      for (const [count, used] of [
        ["failures", 1],
        ["successes", 0],
      ]) {
        const limiter = new Limiter("5/hour");
        const client = new AbortController();
        let isClosed = false;
        const app = express().use(
          rateLimit({ limit: limiter, count, isSuccess: () => true }),
          (_, res) => {
            res.on("close", () =>
              setImmediate(() => {
                isClosed = true;
              }),
            );
            client.abort();
          },
        );
        await assert.rejects(sendRequest(await serveApp(t, app), {}, { signal: client.signal }));
        await waitUntil(() => isClosed);
        assert.equal((await limiter.peek("127.0.0.1")).used, used);
      }
    });

    test("a handler can settle the request's charge", async (t) => {
      const app = express().get("/", rateLimit({ limit: "10/hour", cost: 8 }), (req, res) => {
        req.rateLimit.decision.settle(1).then(() => res.end());
      });
      assert.deepEqual(
        await collectStatuses(await serveApp(t, app), "/", "/", "/", "/"),
        [200, 200, 200, 429],
      );
    });

    test("req.rateLimit is per request, survives a sub-app, and is assignable", async (t) => {
      const inner = express().use(rateLimit({ limit: "5/hour", skip: (req) => req.query.skip }));
      const app = express().use(inner, (req, res) => {
        const remaining = req.rateLimit?.remaining ?? null;
        req.rateLimit = "mine";
        res.json([remaining, req.rateLimit]);
      });
      const url = await serveApp(t, app);
      const bodies = [
        (await sendRequest(url)).body,
        (await sendRequest(`${url}?skip=1`)).body,
        (await sendRequest(url)).body,
      ];
      assert.deepEqual(bodies, ['[4,"mine"]', '[null,"mine"]', '[3,"mine"]']);
    });

    test("a response that has started is counted and gets no headers", async (t) => {
      const startResponse = (_, res, next) => res.write("a", () => next());
      const app = express().use(startResponse, rateLimit({ limit: "5/hour" }), (req, res) =>
        res.end(`${req.rateLimit.used}`),
      );
      assert.equal((await sendRequest(await serveApp(t, app))).body, "a1");
    });

    test("one middleware that is mounted twice charges a request once", async (t) => {
      const middleware = rateLimit({ limit: "2/hour" });
      const url = await serveApp(t, express().use(middleware).get("/", middleware, sendOk));
      assert.deepEqual(await collectStatuses(url, "/", "/", "/"), [200, 200, 429]);
    });

    test("awaited middleware has answered or forwarded the request on every store", async (t) => {
      for (const store of ["memory://", redis.url].map((url) => createIsolatedStore(url))) {
        const message = () => sleep(5, "refused");
        const middleware = rateLimit({ limit: "2/hour", name: "api", store, message });
        let handledCount = 0;
        const app = express().use(async (req, res) => {
          await middleware(req, res, () => {});
          if (!res.headersSent) res.send(`${++handledCount}`);
        });
        const statuses = await collectStatuses(await serveApp(t, app), "/", "/", "/", "/", "/");
        assert.deepEqual([statuses, handledCount], [[200, 200, 429, 429, 429], 2]);
      }
    });

    test("an error reaches a wrapped next, and is answered if next takes no argument", async (t) => {
      const log = captureLog(t);
      const middleware = rateLimit({ limit: "2/hour", key: () => assert.fail("no session") });
      const app = express()
        .get("/wrapped", (req, res, next) => middleware(req, res, (...args) => next(...args)))
        .get("/ignored", (req, res) => middleware(req, res, () => res.send("handled")))
        .use((_error, _req, res, _next) => res.sendStatus(401));
      const statuses = await collectStatuses(await serveApp(t, app), "/wrapped", "/ignored");
      assert.deepEqual(statuses, [401, 500]);
      assert.match(log.join(), /no session/);
    });

    test("a preflight passes a header-based limiter that is mounted before cors", async (t) => {
      const key = (req) => req.get("authorization");
      const url = await serveApp(t, express().use(rateLimit({ limit: "5/hour", key }), cors()));
      const headers = { origin: "https://app.example", "access-control-request-method": "PUT" };
      const response = await sendRequest(url, headers, { method: "OPTIONS" });
      assert.deepEqual(
        [response.status, response.headers["access-control-allow-origin"]],
        [204, "*"],
      );
    });

    test("skipSuccessfulRequests refunds an HTML answer to a POST, and count does not", async (t) => {
      const post = ["/", {}, { method: "POST" }];
      const sendPage = (_, res) => res.writeHead(200, { "content-type": "text/html" }).end("<p>");
      for (const [options, expected] of [
        [{ skipSuccessfulRequests: true }, [200, 200]],
        [{ count: "failures", legacyHeaders: false }, [200, 429]],
      ]) {
        const app = express()
          .disable("x-powered-by")
          .use(rateLimit({ limit: 1, ...options }), sendPage);
        assert.deepEqual(await collectStatuses(await serveApp(t, app), post, post), expected);
      }
    });

    test("getKey and limiter.peek use the limit that the key's requests got", async (t) => {
      const middleware = rateLimit({ limit: () => "2/hour" });
      const url = await serveApp(t, express().use(middleware, sendOk));
      assert.deepEqual(await collectStatuses(url, "/", "/", "/"), [200, 200, 429]);
      assert.equal((await middleware.getKey("127.0.0.1")).totalHits, 2);
      const { allowed, limit } = await middleware.limiter.peek("127.0.0.1");
      assert.deepEqual([allowed, limit], [false, 2]);
    });

    test("getKey and resetKey reach every limiter of limits", async (t) => {
      const limiters = [new Limiter("9/hour"), new Limiter("1/hour")];
      const middleware = rateLimit({ limits: [[limiters[0]], [limiters[1], () => "alice"]] });
      const url = await serveApp(t, express().use(middleware, sendOk));
      assert.deepEqual(middleware.limiters, limiters);
      assert.deepEqual(await collectStatuses(url, "/", "/"), [200, 429]);
      assert.equal((await middleware.getKey("alice")).totalHits, 1);
      await middleware.resetKey("alice");
      assert.deepEqual(await collectStatuses(url, "/", "/"), [200, 429]);
    });
  });
}

test("bad options fail at construction", () => {
  const limiter = new Limiter("1/s");
  const invalidOptions = [
    [{ limti: "1/s" }, /unknown option "limti"/],
    [{ limit: "lots" }, /lots/],
    [{ limit: "1/s", store: redis.url }, /name is required/],
    [{ limit: "1/s", store: `file://${createTempDirectory()}` }, /name is required/],
    [{ limit: "1/s", windowMs: 1000 }, /windowMs/],
    [{ limit: Number.NaN }, /limit/],
    [{ limit: limiter, store: redis.url }, /store/],
    [{ limit: "1/s", limits: [[limiter]] }, /cannot be combined/],
    [{ limits: [] }, /limit is required/],
    [{ ietf: "draft-5" }, /draft-5/],
    [{ trustedProxies: ["proxy"] }, /proxy/],
    [{ exempt: ["health"] }, /must start with \//],
    [{ ipv6Subnet: 0 }, /prefix/],
    [{ store: { increment() {}, decrement() {}, resetKey() {} } }, /redis:\/\/localhost/],
  ];
  for (const [options, message] of invalidOptions)
    assert.throws(() => rateLimit(options), { name: "ConfigError", message });
});

test("a mock request with ip and no socket is keyed by ip, and charged on each call", () => {
  const middleware = rateLimit({ limit: "5/hour" });
  const req = { ip: "192.0.2.7" };
  for (let call = 0; call < 3; call++) middleware(req, { setHeader() {} }, assert.ifError);
  assert.deepEqual([req.rateLimit.key, req.rateLimit.used], ["192.0.2.7", 3]);
  assert.equal("rateLimit" in {}, false);
});
