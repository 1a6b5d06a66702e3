// Every adapter holds a permit until the handler has finished and the body has ended.

import assert from "node:assert/strict";
import { PassThrough } from "node:stream";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import express from "express";
import Fastify from "fastify";
import { Limiter } from "paceline";
import { rateLimit } from "paceline/express";
import plugin from "paceline/fastify";
import { FRAMEWORKS } from "./support/frameworks.mjs";
import {
  collectStatuses,
  createIsolatedStore,
  sendRequest,
  serveApp,
  startRedisForFile,
  waitUntil,
} from "./support/index.mjs";

const redis = await startRedisForFile();
/** Long enough for a server on loopback to notice a disconnect. */
const DISCONNECT_DELAY_MS = 100;
// @hono/node-server prints the errors that the tests cause on purpose.
console.error = console.info = () => {};

const getStatus = async (url) => (await sendRequest(url)).status;
const waitUntilAdmitted = (url) => waitUntil(async () => (await getStatus(url)) === 200);

/** Sends a request, disconnects once `hasStarted` is true, and waits for the server to notice. */
async function sendAndDisconnect(url, hasStarted) {
  const controller = new AbortController();
  const request = sendRequest(url, {}, { signal: controller.signal });
  await waitUntil(hasStarted);
  controller.abort();
  await assert.rejects(request);
  await sleep(DISCONNECT_DELAY_MS);
}

/** Serves routes whose handlers and bodies the test finishes. */
async function serveControlledRoutes(t, framework, options) {
  const [jobs, bodies] = [[], []];
  const createBody = () => {
    const body = new PassThrough();
    body.write("first\n");
    bodies.push(body);
    return { body };
  };
  const routes = {
    "/": async () => ({ body: "ok" }),
    "/job": () => new Promise((resolve) => jobs.push(() => resolve({ body: "done" }))),
    "/job-stream": () => new Promise((resolve) => jobs.push(() => resolve(createBody()))),
    "/error": async () => assert.fail("the handler failed"),
    "/stream": async () => createBody(),
  };
  return { url: await framework.serve(t, { stack: [options], routes }), jobs, bodies };
}

const CASES = {
  async "sequential requests and exceptions never find the slot taken"({ url }) {
    const statuses = await collectStatuses(url, "/", "/", "/error", "/error", "/");
    assert.deepEqual(statuses, [200, 200, 500, 500, 200]);
  },

  async "a running handler holds the slot"({ url, jobs }) {
    const job = sendRequest(`${url}/job`);
    await waitUntil(() => jobs.length === 1);
    assert.equal(await getStatus(url), 429);
    jobs[0]();
    assert.equal((await job).body, "done");
    assert.equal(await getStatus(url), 200);
  },

  async "a disconnect frees no slot until the handler finishes"({ url, jobs }) {
    for (const [index, path] of ["/job", "/job-stream"].entries()) {
      await sendAndDisconnect(url + path, () => jobs.length > index);
      assert.equal(await getStatus(url), 429);
      jobs[index]();
      await waitUntilAdmitted(url);
    }
  },

  async "a streaming body holds the slot until it ends"({ url, bodies }) {
    const response = await fetch(`${url}/stream`);
    assert.equal(await getStatus(url), 429);
    bodies[0].end("last");
    assert.equal(await response.text(), "first\nlast");
    assert.equal(await getStatus(url), 200);
  },

  async "an abandoned or failed body frees the slot"({ url, bodies }) {
    await (await fetch(`${url}/stream`)).body.cancel();
    await waitUntilAdmitted(url);
    const response = await fetch(`${url}/stream`);
    bodies[1].destroy(new Error("the body failed"));
    await assert.rejects(response.text());
    await waitUntilAdmitted(url);
  },
};

for (const [caseName, runCase] of Object.entries(CASES)) {
  describe(caseName, { concurrency: true }, () => {
    for (const [name, framework] of Object.entries(FRAMEWORKS)) {
      for (const storeUrl of ["memory://", redis.url]) {
        test(`${name} on ${storeUrl.split(":")[0]}`, async (t) => {
          const options = { limit: "1 concurrent", store: createIsolatedStore(storeUrl) };
          await runCase(await serveControlledRoutes(t, framework, options));
        });
      }
    }
  });
}

describe("a slot is also held with", { concurrency: true }, () => {
  const variants = {
    "a limit function": () => ({
      limit: () => "9/hour; 1 concurrent",
      store: createIsolatedStore("memory://"),
    }),
    limits: () => ({ limits: [[new Limiter("9/hour")], [new Limiter("1 concurrent")]] }),
    count: () => ({
      limit: "2/hour; 1 concurrent",
      count: "failures",
      blockForMs: 3_600_000,
      store: createIsolatedStore("memory://"),
    }),
  };
  for (const [variant, createOptions] of Object.entries(variants)) {
    for (const [name, framework] of Object.entries(FRAMEWORKS)) {
      test(`${variant} in ${name}`, async (t) => {
        const app = await serveControlledRoutes(t, framework, createOptions());
        await CASES["a running handler holds the slot"](app);
      });
    }
  }
});

describe("handlers that do not return a response", { concurrency: true }, () => {
  const FRAMEWORK_APPS = {
    Express: async (handler) =>
      express()
        .use(rateLimit({ limit: "1 concurrent" }))
        .get("/job", handler)
        .get("/", (_, res) => res.send("ok")),
    Fastify: async (handler) =>
      (await Fastify().register(plugin, { limit: "1 concurrent" }))
        .get("/job", handler)
        .get("/", async () => "ok"),
  };
  for (const [name, createApp] of Object.entries(FRAMEWORK_APPS)) {
    test(`${name}: an async handler that returns after a disconnect frees the slot`, async (t) => {
      let finishJob;
      const app = await createApp(() => new Promise((resolve) => (finishJob = resolve)));
      const url = await serveApp(t, app);
      await sendAndDisconnect(`${url}/job`, () => finishJob);
      assert.equal(await getStatus(url), 429);
      finishJob();
      assert.equal(await getStatus(url), 200);
    });

    test(`${name}: a callback handler holds the slot until it responds`, async (t) => {
      let response;
      const app = await createApp((_, res) => {
        response = res;
      });
      const url = await serveApp(t, app);
      await sendAndDisconnect(`${url}/job`, () => response !== undefined);
      assert.equal(await getStatus(url), 429);
      response.send("late");
      await waitUntilAdmitted(url);
    });

    test(`${name}: an event stream frees the slot once it stops writing`, async (t) => {
      let timer;
      const app = await createApp((_, res) => {
        timer = setInterval(() => (res.raw ?? res).write("data: tick\n\n"), 10).unref();
      });
      const url = await serveApp(t, app);
      await (await fetch(`${url}/job`)).body.cancel();
      await sleep(1200);
      assert.equal(await getStatus(url), 429);
      clearInterval(timer);
      await waitUntilAdmitted(url);
    });
  }

  test("Fastify: a handler that returns the reply frees the slot after a disconnect", async (t) => {
    const body = new PassThrough();
    body.write("first\n");
    const url = await serveApp(
      t,
      await FRAMEWORK_APPS.Fastify(async (_, reply) => reply.send(body)),
    );
    await (await fetch(`${url}/job`)).body.cancel();
    await waitUntilAdmitted(url);
  });
});
