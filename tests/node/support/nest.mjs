// Builds NestJS apps in plain JavaScript, which has no decorator syntax.

import { Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { ExpressAdapter } from "@nestjs/platform-express";
import { FastifyAdapter } from "@nestjs/platform-fastify";

export const NEST_PLATFORMS = ["Express", "Fastify"];

/** `methods` maps each name to `{ decorators, parameters, handler }`, in source order. */
export function defineController(name, classDecorators, methods) {
  const controller = Object.defineProperty(class {}, "name", { value: name });
  for (const [key, { decorators, parameters = [], handler }] of Object.entries(methods)) {
    const value = Object.defineProperty((...args) => handler(...args), "name", { value: key });
    Object.defineProperty(controller.prototype, key, { value });
    for (const [index, decorate] of parameters.entries()) {
      decorate(controller.prototype, key, index);
    }
    for (const decorate of decorators.toReversed()) decorate(controller.prototype, key, { value });
  }
  for (const decorate of classDecorators.toReversed()) decorate(controller);
  return controller;
}

export function createNestApp(platform, metadata) {
  class AppModule {}
  Module(metadata)(AppModule);
  const adapter = platform === "Fastify" ? new FastifyAdapter() : new ExpressAdapter();
  const options = { logger: false, abortOnError: false, forceCloseConnections: true };
  return NestFactory.create(AppModule, adapter, options);
}

/** Serves a module for the duration of a test. */
export async function serveNestApp(t, platform, metadata) {
  const app = await createNestApp(platform, metadata);
  await app.listen(0, "127.0.0.1");
  t.after(() => app.getHttpServer().close().closeAllConnections());
  return { app, url: await app.getUrl() };
}
