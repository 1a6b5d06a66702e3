import assert from "node:assert/strict";
import { createServer } from "node:http";
import { test } from "node:test";
import fastifyWebsocket from "@fastify/websocket";
import { createAdaptorServer, upgradeWebSocket } from "@hono/node-server";
import Fastify from "fastify";
import { Hono } from "hono";
import { rateLimit } from "paceline/express";
import plugin from "paceline/fastify";
import { rateLimit as honoRateLimit } from "paceline/hono";
import { WebSocket, WebSocketServer } from "ws";
import { createIsolatedStore, serveApp, startRedisForFile, waitUntil } from "./support/index.mjs";

const redis = await startRedisForFile();

const SERVERS = {
  async "ws with handleUpgrade"(options) {
    const middleware = rateLimit(options);
    const webSockets = new WebSocketServer({ noServer: true });
    return createServer().on("upgrade", async (request, socket, head) => {
      if (!(await middleware.handleUpgrade(request, socket))) return;
      webSockets.handleUpgrade(request, socket, head, () => {});
    });
  },
  async "@fastify/websocket"(options) {
    const app = await Fastify().register(fastifyWebsocket).register(plugin, options);
    return app.get("/", { websocket: true }, () => {});
  },
  async Hono(options) {
    const app = new Hono().get(
      "/",
      honoRateLimit(options),
      upgradeWebSocket(() => ({})),
    );
    const server = new WebSocketServer({ noServer: true });
    return createAdaptorServer({ fetch: app.fetch, websocket: { server } });
  },
};

/** Resolves to the handshake's status, and the client if it connected. */
function connect(t, url) {
  const client = new WebSocket(url.replace("http", "ws"));
  t.after(() => client.terminate());
  return new Promise((resolve, reject) => {
    client.on("open", () => resolve({ status: 101, client })).on("error", reject);
    client.on("unexpected-response", (_request, { statusCode }) => resolve({ status: statusCode }));
  });
}

for (const [name, createApp] of Object.entries(SERVERS)) {
  for (const storeUrl of ["memory://", redis.url]) {
    const serveWithLimit = async (t, limit) =>
      serveApp(t, await createApp({ limit, name: "ws", store: createIsolatedStore(storeUrl) }));

    test(`${name} on ${storeUrl.split(":")[0]} refuses a handshake with 429`, async (t) => {
      const url = await serveWithLimit(t, "2/minute");
      const statuses = [];
      for (let index = 0; index < 4; index++) statuses.push((await connect(t, url)).status);
      assert.deepEqual(statuses, [101, 101, 429, 429]);
    });

    if (name === "Hono") continue;
    test(`${name} on ${storeUrl.split(":")[0]} holds a permit while connected`, async (t) => {
      const url = await serveWithLimit(t, "1 concurrent");
      const { client } = await connect(t, url);
      assert.equal((await connect(t, url)).status, 429);
      client.close();
      await waitUntil(async () => (await connect(t, url)).status === 101);
    });
  }
}
