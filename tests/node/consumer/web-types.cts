import express from "express";
import Fastify from "fastify";
import { rateLimit } from "paceline/express";
import plugin from "paceline/fastify";

express().use(
  rateLimit({
    windowMs: 1000,
    limit: (request) => (request.query.pro ? 100 : 10),
    message: (request) => request.path,
  }),
  (request, response) => void response.json(request.rateLimit?.resetTime.getTime()),
);

Fastify()
  .register(plugin, { limit: "1/s", key: (request) => request.ip })
  .get(
    "/",
    { config: { rateLimit: { limit: "5/s" } } },
    async (request) => request.rateLimit?.remaining,
  );

// @ts-expect-error: unknown choice
rateLimit({ count: "some" });
