// Serves one set of routes with each web adapter, under the framework's real server.
//
// A route is `async (params, rateLimitInfo) => ({ status, type, body })`, where `body` is a string
// or a Readable. `stack` lists the options of the limiters, outermost first.

import { createServer } from "node:http";
import { pipeline } from "node:stream";
import { getRequestListener } from "@hono/node-server";
import { All, Controller, Req, Res, StreamableFile } from "@nestjs/common";
import express5 from "express";
import express4 from "express4";
import Fastify from "fastify";
import { Hono } from "hono";
import Koa from "koa";
import * as expressAdapter from "paceline/express";
import * as fastifyAdapter from "paceline/fastify";
import * as fetchAdapter from "paceline/fetch";
import * as honoAdapter from "paceline/hono";
import * as koaAdapter from "paceline/koa";
import * as nestAdapter from "paceline/nestjs";
import { serveApp } from "./index.mjs";
import { defineController, NEST_PLATFORMS, serveNestApp } from "./nest.mjs";

/** Adds the name that a shared store requires. `scope` tells the limiters of routes apart. */
function addNames(stack, scope = "") {
  return stack.map((options, index) =>
    options.store === undefined
      ? options
      : { ...options, name: options.name ?? `${index}${scope}` },
  );
}

function matchRoute(routes, pathname) {
  for (const path of Object.keys(routes)) {
    const match = new RegExp(`^${path.replace(/:(\w+)/g, "(?<$1>[^/]+)")}$`).exec(pathname);
    if (match) return { path, params: match.groups };
  }
  throw new Error(`no route matches ${pathname}`);
}

function mapRoutes(routes, createValue) {
  return Object.fromEntries(Object.keys(routes).map((path) => [path, createValue(path)]));
}

function writeResponse(response, { status = 200, type = "text/plain", body = "" }) {
  response.statusCode = status;
  response.setHeader("content-type", type);
  if (typeof body === "string") response.end(body);
  else pipeline(body, response, () => {});
}

function toFetchResponse({ status = 200, type = "text/plain", body = "" }) {
  const content = typeof body === "string" ? body : ReadableStream.from(body);
  return new Response(content, { status, headers: { "content-type": type } });
}

const NODE_CALLBACKS = {
  getHeader: (request, name) => request.headers[name],
  getStatus: (_request, response) => response.statusCode,
  createRefusal:
    ({ status, body, headers = {} }) =>
    (_request, response) => {
      for (const [name, value] of Object.entries(headers)) response.header(name, value);
      response.status(status).send(body);
    },
};

const createFetchRefusal =
  ({ status, body, headers }) =>
  () =>
    new Response(body, { status, headers });

function describeExpress(express) {
  return {
    ...NODE_CALLBACKS,
    getClientKey: expressAdapter.getClientKey,
    serve(t, { stack, routes, isPerRoute, mount = "/" }) {
      const createMiddleware = (scope) =>
        addNames(stack, scope).map(({ trustedProxies: _, ...options }) =>
          expressAdapter.rateLimit(options),
        );
      const router = express.Router();
      if (!isPerRoute) router.use(createMiddleware());
      for (const [path, route] of Object.entries(routes)) {
        router.all(path, isPerRoute ? createMiddleware(path) : [], (request, response, next) =>
          route(request.params, request.rateLimit).then(
            (result) => writeResponse(response, result),
            next,
          ),
        );
      }
      const app = express()
        .set("env", "test")
        .set("trust proxy", stack[0].trustedProxies ?? false);
      return serveApp(t, app.use(mount, router));
    },
  };
}

const plainServer = {
  ...NODE_CALLBACKS,
  getClientKey: expressAdapter.getClientKey,
  createRefusal:
    ({ status, body, headers }) =>
    (_request, response) =>
      response.writeHead(status, headers).end(body),
  serve(t, { stack, routes, isPerRoute, mount = "" }) {
    const createMiddleware = (scope) => addNames(stack, scope).map(expressAdapter.rateLimit);
    const sharedMiddleware = isPerRoute ? undefined : createMiddleware();
    const middlewareByPath = mapRoutes(
      routes,
      (path) => sharedMiddleware ?? createMiddleware(path),
    );
    const server = createServer(async (request, response) => {
      const { path, params } = matchRoute(routes, request.url.slice(mount.length).split("?")[0]);
      for (const middleware of middlewareByPath[path]) {
        await middleware(request, response, () => {});
        if (response.headersSent) return;
      }
      const result = await routes[path](params, request.rateLimit).catch(() => ({ status: 500 }));
      writeResponse(response, result);
    });
    return serveApp(t, server);
  },
};

const fastify = {
  ...NODE_CALLBACKS,
  getClientKey: fastifyAdapter.getClientKey,
  supportsBaseLimit: true,
  async serve(t, { stack, routes, isPerRoute, mount = "", baseLimit }) {
    const app = Fastify();
    // With several registrations, each route inherits a limit from each of them.
    const isInherited = stack.length > 1;
    const hasRouteOptions = isPerRoute || baseLimit !== undefined;
    const plugins = hasRouteOptions && !isInherited ? [{ limit: baseLimit }] : addNames(stack);
    const config = hasRouteOptions ? { rateLimit: isInherited ? {} : stack[0] } : {};
    const registerRoutes = async (scope) => {
      for (const options of plugins) await scope.register(fastifyAdapter.rateLimit, options);
      for (const [path, route] of Object.entries(routes)) {
        scope.all(path, { config }, async (request, reply) => {
          const result = await route(request.params, request.rateLimit);
          reply.code(result.status ?? 200).type(result.type ?? "text/plain");
          return result.body ?? "";
        });
      }
    };
    await app.register(registerRoutes, { prefix: mount });
    return serveApp(t, app);
  },
};

const koa = {
  getClientKey: koaAdapter.getClientKey,
  getHeader: (context, name) => context.headers[name],
  getStatus: (context) => context.status,
  createRefusal:
    ({ status, body, headers = {} }) =>
    (context) =>
      Object.assign(context, { status, body }).set(headers),
  serve(t, { stack, routes, isPerRoute, mount = "" }) {
    const app = Object.assign(new Koa(), { silent: true });
    const findRoute = (context) => matchRoute(routes, context.path.slice(mount.length));
    for (const path of isPerRoute ? Object.keys(routes) : [undefined]) {
      for (const middleware of addNames(stack, path).map(koaAdapter.rateLimit)) {
        const routeMiddleware = (context, next) =>
          findRoute(context).path === path ? middleware(context, next) : next();
        app.use(isPerRoute ? routeMiddleware : middleware);
      }
    }
    app.use(async (context) => {
      const { path, params } = findRoute(context);
      const result = await routes[path](params, context.state.rateLimit);
      Object.assign(context, { status: 200, body: "", type: "text/plain" }, result);
    });
    return serveApp(t, app);
  },
};

const hono = {
  getClientKey: honoAdapter.getClientKey,
  getHeader: (context, name) => context.req.header(name),
  getStatus: (context) => context.res.status,
  createRefusal: createFetchRefusal,
  serve(t, { stack, routes, isPerRoute, mount = "/" }) {
    const app = new Hono();
    const createMiddleware = (scope) => addNames(stack, scope).map(honoAdapter.rateLimit);
    if (!isPerRoute) app.use(...createMiddleware());
    for (const [path, route] of Object.entries(routes)) {
      app.all(path, ...(isPerRoute ? createMiddleware(path) : []), async (context) =>
        toFetchResponse(await route(context.req.param(), context.get("rateLimit"))),
      );
    }
    const root = new Hono().route(mount, app).onError((_, context) => context.text("", 500));
    return serveApp(t, createServer(getRequestListener(root.fetch)));
  },
};

const fetchHandler = {
  getClientKey: fetchAdapter.getClientKey,
  getHeader: (request, name) => request.headers.get(name) ?? undefined,
  getStatus: (_request, response) => response.status,
  createRefusal: createFetchRefusal,
  serve(t, { stack, routes, isPerRoute, mount = "" }) {
    const findRoute = (request) =>
      matchRoute(routes, new URL(request.url).pathname.slice(mount.length));
    const callRoute = async (request) => {
      const { path, params } = findRoute(request);
      return toFetchResponse(await routes[path](params, fetchAdapter.getRateLimit(request)));
    };
    const createHandler = (scope) =>
      addNames(stack, scope).reduceRight((inner, { trustedProxies = 0, ...options }) => {
        // The server below is one more proxy.
        const proxies = Array.isArray(trustedProxies) ? trustedProxies : trustedProxies + 1;
        return fetchAdapter.withRateLimit(inner, { ...options, trustedProxies: proxies });
      }, callRoute);
    const sharedHandler = isPerRoute ? undefined : createHandler();
    const handlersByPath = mapRoutes(routes, (path) => sharedHandler ?? createHandler(path));
    const listener = getRequestListener((request, { incoming }) => {
      request.headers.append("x-forwarded-for", incoming.socket.remoteAddress);
      return handlersByPath[findRoute(request).path](request);
    });
    return serveApp(t, createServer(listener));
  },
};

function describeNest(platform) {
  return {
    ...NODE_CALLBACKS,
    getClientKey: nestAdapter.getClientKey,
    supportsBaseLimit: true,
    hasJsonErrors: true,
    serve(t, { stack, routes, isPerRoute, mount = "", baseLimit }) {
      const limits = isPerRoute ? stack : addNames(stack);
      const usesDecorators = isPerRoute || stack.length > 1 || baseLimit !== undefined;
      const decorators = usesDecorators ? limits.map(nestAdapter.RateLimit) : [];
      const methods = Object.entries(routes).map(([path, route], index) => [
        `route${index}`,
        {
          decorators: [All(path), ...decorators],
          parameters: [Req(), Res({ passthrough: true })],
          async handler(request, response) {
            const result = await route(request.params, request.rateLimit);
            const { status = 200, type = "text/plain", body = "" } = result;
            response.status(status).header("content-type", type);
            if (typeof body === "string") return body;
            const destroyResponse = () => (response.raw ?? response).destroy();
            return new StreamableFile(body).setErrorHandler(destroyResponse);
          },
        },
      ]);
      const options = usesDecorators ? { limit: baseLimit } : limits[0];
      return serveNestApp(t, platform, {
        imports: [nestAdapter.PacelineModule.forRoot(options)],
        controllers: [defineController("App", [Controller(mount)], Object.fromEntries(methods))],
      }).then(({ url }) => url);
    },
  };
}

export const FRAMEWORKS = {
  "Express 4": describeExpress(express4),
  "Express 5": describeExpress(express5),
  "node:http": plainServer,
  Fastify: fastify,
  Koa: koa,
  Hono: hono,
  Fetch: fetchHandler,
  ...Object.fromEntries(NEST_PLATFORMS.map((name) => [`NestJS on ${name}`, describeNest(name)])),
};
