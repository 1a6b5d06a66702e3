// Each set of options runs on the real express-rate-limit and on Paceline, which must agree.

import assert from "node:assert/strict";
import { test } from "node:test";
import express from "express";
import * as peer from "express-rate-limit";
import * as paceline from "paceline/express";
import { sendRequest, serveApp } from "./support/index.mjs";

const HOUR = paceline.HOUR;
const ADDRESSES = [
  "2001:db8:0:1::1",
  "2001:db8:0:1::2",
  "2001:db8:0:2::1",
  "192.0.2.7",
  "::ffff:192.0.2.7",
];

const CASES = {
  defaults: {},
  "limit and windowMs": { limit: 2, windowMs: HOUR },
  max: { max: 1 },
  "an async limit": { limit: async (req) => (req.ip.includes(".") ? 1 : 2) },
  "message and statusCode": { limit: 1, message: { error: "slow" }, statusCode: 420 },
  "a message function": { limit: 1, message: async (req) => `${req.rateLimit.limit} only` },
  handler: {
    limit: 1,
    handler: (_req, res, _next, used) =>
      res.status(used.statusCode).json([used.message, used.windowMs, used.limit]),
  },
  "a handler that calls next": { limit: 1, handler: (_req, _res, next) => next() },
  "no headers": { limit: 1, legacyHeaders: false },
  headers: { limit: 1, headers: false, standardHeaders: true },
  "draft-7": { limit: 2, standardHeaders: "draft-7" },
  "draft-8": { limit: 2, windowMs: 2 * HOUR, standardHeaders: "draft-8" },
  identifier: {
    limit: 2,
    standardHeaders: "draft-8",
    identifier: async (req) => `n${req.rateLimit.limit}`,
  },
  retryAfter: { limit: 1, retryAfter: async () => 7777 },
  requestPropertyName: { requestPropertyName: "quota" },
  skip: { limit: 1, skip: async (req) => req.ip.includes(".") },
  keyGenerator: { limit: 2, keyGenerator: async (req) => req.query.status },
  skipFailedRequests: { limit: 3, keyGenerator: () => "k", skipFailedRequests: true },
  skipSuccessfulRequests: { limit: 9, keyGenerator: () => "k", skipSuccessfulRequests: true },
  "skipping both": { limit: 1, skipSuccessfulRequests: true, skipFailedRequests: true },
  requestWasSuccessful: {
    limit: 9,
    skipSuccessfulRequests: true,
    requestWasSuccessful: async (_, res) => res.statusCode === 404,
  },
  "ipv6Subnet 64": { limit: 1, ipv6Subnet: 64 },
  "ipv6Subnet false": { limit: 1, ipv6Subnet: false },
  "an ipv6Subnet function": { limit: 1, ipv6Subnet: async () => 64 },
};

/** Seconds until a reset depend on when the request ran, so they are compared in whole minutes. */
function roundToMinutes(name, value) {
  if (name === "x-ratelimit-reset") return Math.round((value - Date.now() / 1000) / 60);
  if (/^(retry-after|ratelimit-reset)$/.test(name)) return Math.round(value / 60);
  return value.replace(
    /\b(t|reset)=(\d+)/g,
    (_, label, seconds) => `${label}=${Math.round(seconds / 60)}`,
  );
}

async function recordResponses(t, middleware) {
  const app = express()
    .set("trust proxy", 1)
    .use(middleware, (req, res) => {
      const { resetTime, used, ...info } = req.rateLimit ?? req.quota ?? {};
      const body = {
        ...info,
        used: Math.min(used, info.limit),
        date: resetTime instanceof Date,
        quota: "quota" in req,
      };
      res.status(Number(req.query.status)).json(body);
    });
  const url = await serveApp(t, app);
  const responses = [];
  for (const status of [404, 200]) {
    for (const address of ADDRESSES) {
      const { headers, ...response } = await sendRequest(`${url}/?status=${status}`, {
        "x-forwarded-for": address,
      });
      const limitHeaders = Object.entries(headers).filter(([name]) =>
        /ratelimit|retry|content-type/.test(name),
      );
      responses.push({
        ...response,
        headers: limitHeaders.map(([name, value]) => [name, roundToMinutes(name, value)]),
      });
    }
  }
  return responses;
}

for (const [name, options] of Object.entries(CASES)) {
  test(name, async (t) => {
    const expected = await recordResponses(t, peer.rateLimit({ ...options, validate: false }));
    assert.deepEqual(
      await recordResponses(t, paceline.rateLimit({ ...options, validate: false })),
      expected,
    );
  });
}

test("stacked limiters each add their draft-8 policy", async (t) => {
  const createStack = ({ rateLimit }) =>
    [50, 60].map((limit) => rateLimit({ limit, standardHeaders: "draft-8" }));
  assert.deepEqual(
    await recordResponses(t, createStack(paceline)),
    await recordResponses(t, createStack(peer)),
  );
});

test("of stacked numeric limits, the last one sets the headers", async (t) => {
  const createStack = ({ rateLimit }) => [50, 60].map((limit) => rateLimit({ limit }));
  const expected = await recordResponses(t, createStack(peer));
  assert.deepEqual(await recordResponses(t, createStack(paceline)), expected);
});

test("getKey and resetKey", async (t) => {
  for (const { rateLimit } of [peer, paceline]) {
    for (const limit of [20, () => 20]) {
      const middleware = rateLimit({ limit, windowMs: HOUR });
      await recordResponses(t, middleware);
      const { totalHits, resetTime } = await middleware.getKey("192.0.2.7");
      assert.deepEqual([totalHits, Math.round((resetTime - Date.now()) / 60_000)], [4, 60]);
      await middleware.resetKey("192.0.2.7");
      assert.equal(await middleware.getKey("192.0.2.7"), undefined);
    }
  }
});

test("ipKeyGenerator", () => {
  for (const address of [...ADDRESSES, "::1", "not an address"]) {
    for (const subnet of [undefined, 32, 64, false]) {
      assert.equal(paceline.ipKeyGenerator(address, subnet), peer.ipKeyGenerator(address, subnet));
    }
  }
});
