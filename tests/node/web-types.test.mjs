// Compiles TypeScript against the web adapters in strict mode, and runs the docs' NestJS examples.

import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { createTempDirectory, ROOT, runNode, startRedisForFile } from "./support/index.mjs";
import { writeFiles } from "./support/project.mjs";

const redis = await startRedisForFile();

const ADAPTER_TYPES = `
  import { createServer } from "node:http";
  import express, { type Request as ExpressRequest } from "express";
  import Fastify from "fastify";
  import { Hono } from "hono";
  import Koa from "koa";
  import type { Limiter } from "paceline";
  import {
    type AugmentedRequest,
    getClientKey,
    type RateLimitExceededEventHandler,
    rateLimit,
    type ValueDeterminingMiddleware,
  } from "paceline/express";
  import plugin from "paceline/fastify";
  import { getRateLimit, withRateLimit } from "paceline/fetch";
  import honoRateLimit from "paceline/hono";
  import { buildHeaders } from "paceline/http";
  import koaRateLimit from "paceline/koa";
  import { PacelineModule } from "paceline/nestjs";

  const limit: ValueDeterminingMiddleware<number> = (request) => (request.query.pro ? 100 : 10);
  const handler: RateLimitExceededEventHandler = (request, response, _next, options) =>
    response.status(options.statusCode).json((request as AugmentedRequest).quota.remaining);
  const middleware = rateLimit({ limit, handler, key: getClientKey });
  express().use(middleware).get("/:id", middleware, (request, response) => void response.send(request.params.id));
  createServer(async (request, response) => await middleware(request, response, () => {}));

  const limiters: readonly Limiter[] = Fastify().register(plugin, {}).paceline.limiters;
  buildHeaders(await limiters[0].attempt(), { ietf: "draft-8" });

  new Hono<{ Variables: { user: string } }>()
    .use(honoRateLimit({ limit: "1/s", key: (c) => c.get("user"), refusal: (c) => c.text("no") }))
    .get("/", (c) => c.json({ remaining: c.get("rateLimit")?.remaining.toFixed() }));

  new Koa()
    .use(koaRateLimit({ limit: "1/s", key: (context) => context.get("x-api-key") }))
    .use((context) => context.state.rateLimit?.remaining.toFixed());

  type RouteContext = { params: Promise<{ id: string }> };
  export const GET: (request: Request, context: RouteContext) => Promise<Response> = withRateLimit(
    async (request: Request, _context: RouteContext) => Response.json(getRateLimit(request)),
    { limit: "1/s", key: async (_request, { params }) => (await params).id },
  );
  export const POST = withRateLimit(async () => new Response(), {
    limit: "1/s",
    key: (request) => request.headers.get("x-api-key"),
  });
  // @ts-expect-error: a refusal returns a response
  withRateLimit(() => new Response(), { refusal: () => "no" });

  PacelineModule.forRootAsync({
    inject: ["limit"],
    useFactory: (limit: string) => ({ limit, key: (request: ExpressRequest) => request.ip }),
  });`;

const CHECK_LIMITED = `
  await app.listen(0, "127.0.0.1");
  const response = await fetch(await app.getUrl());
  console.log("checked", response.status, response.headers.has("x-ratelimit-limit"));
  await app.close();`;

const COMPILER_OPTIONS = {
  module: "nodenext",
  target: "es2023",
  types: ["node"],
  strict: true,
  skipLibCheck: true,
  experimentalDecorators: true,
  emitDecoratorMetadata: true,
};

test("the adapters' types compile, and the NestJS examples serve a limited route", async () => {
  const examples = ["node-web.md", "from-nestjs-throttler.md"].map((page) =>
    /^```ts\n(.*?)^```$/ms
      .exec(readFileSync(join(ROOT, "docs", page), "utf8"))[1]
      .replace("redis://localhost", redis.url)
      .replace("await app.listen(3000);", CHECK_LIMITED),
  );
  const cwd = createTempDirectory();
  mkdirSync(join(cwd, "node_modules"));
  symlinkSync(ROOT, join(cwd, "node_modules/paceline"));
  for (const name of readdirSync(join(ROOT, "node_modules"))) {
    symlinkSync(join(ROOT, "node_modules", name), join(cwd, "node_modules", name));
  }
  writeFiles(cwd, {
    "tsconfig.json": JSON.stringify({ compilerOptions: COMPILER_OPTIONS }),
    "adapters.mts": ADAPTER_TYPES,
    ...Object.fromEntries(examples.map((source, index) => [`example${index}.mts`, source])),
  });
  await runNode([join(ROOT, "node_modules/.bin/tsc")], { cwd }).catch(({ stdout }) =>
    assert.fail(stdout),
  );
  for (const index of examples.keys()) {
    assert.match((await runNode([`example${index}.mjs`], { cwd })).stdout, /^checked 200 true$/m);
  }
});
