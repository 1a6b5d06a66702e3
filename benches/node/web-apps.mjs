// An app for each framework, with no limiter, with the framework's usual one, or with Paceline.
//
// Each function returns a request listener. The app calls `timer.startTimer` just before its
// limiter, and `timer.recordAdmission` in its handler, which returns true if no response is needed.

const HOUR_MS = 3_600_000;
const NO_TIMER = { recordAdmission: () => false };

export const CLIENT_COUNT = 10_000;
export const PEERS = {
  Express: "express-rate-limit",
  Fastify: "@fastify/rate-limit",
  NestJS: "@nestjs/throttler",
  Koa: "koa-ratelimit",
  Hono: "hono-rate-limiter",
  Fetch: "rate-limiter-flexible",
};

const getApiKey = (request) => request.headers["x-api-key"];

const createTimerHook = (timer) => (_request, _response, next) => {
  timer.startTimer();
  next();
};

const createHandler = (timer) => (_request, response) => {
  if (!timer.recordAdmission(true)) response.send("ok");
};

/** The middleware that the peer's documentation leaves to the app, with Paceline's three headers. */
function wrapWithFlexibleLimiter(handler, limiter, getKey) {
  return async (request) => {
    const { remainingPoints, msBeforeNext } = await limiter.consume(getKey(request));
    const response = handler(request);
    response.headers.set("X-RateLimit-Limit", limiter.points);
    response.headers.set("X-RateLimit-Remaining", remainingPoints);
    response.headers.set("X-RateLimit-Reset", Math.ceil((Date.now() + msBeforeNext) / 1000));
    return response;
  };
}

export const APPS = {
  async Express({ contender, count, usesKey }, timer = NO_TIMER) {
    const app = (await import("express")).default();
    const key = usesKey ? getApiKey : undefined;
    if (timer.startTimer) app.use(createTimerHook(timer));
    if (contender === "paceline") {
      app.use((await import("paceline/express")).rateLimit({ limit: `${count}/hour`, key }));
    } else if (contender === "peer") {
      const { rateLimit } = await import(PEERS.Express);
      app.use(rateLimit({ limit: count, windowMs: HOUR_MS, keyGenerator: key }));
    }
    return app.get("/", createHandler(timer));
  },

  async Fastify({ contender, count, usesKey }, timer = NO_TIMER) {
    const app = (await import("fastify")).default();
    const key = usesKey ? getApiKey : undefined;
    if (timer.startTimer) app.addHook("onRequest", createTimerHook(timer));
    if (contender === "paceline") {
      await app.register(import("paceline/fastify"), { limit: `${count}/hour`, key });
    } else if (contender === "peer") {
      const options = { max: count, timeWindow: HOUR_MS, cache: CLIENT_COUNT, keyGenerator: key };
      await app.register(import(PEERS.Fastify), options);
    }
    await app.get("/", createHandler(timer)).ready();
    return app.routing;
  },

  async NestJS({ contender, count }, timer) {
    const { Controller, Get, Res } = await import("@nestjs/common");
    const { APP_GUARD } = await import("@nestjs/core");
    const { createNestApp, defineController } = await import("../../tests/node/support/nest.mjs");
    const handler = () => timer.recordAdmission(true);
    const methods = { getRoot: { decorators: [Get()], parameters: [Res()], handler } };
    const canActivate = () => timer.startTimer() ?? true;
    const metadata = {
      imports: [],
      providers: [{ provide: APP_GUARD, useValue: { canActivate } }],
      controllers: [defineController("App", [Controller()], methods)],
    };
    if (contender === "paceline") {
      const { PacelineModule } = await import("paceline/nestjs");
      metadata.imports.push(PacelineModule.forRoot({ limit: `${count}/hour` }));
    } else if (contender === "peer") {
      const { ThrottlerGuard, ThrottlerModule } = await import(PEERS.NestJS);
      metadata.imports.push(ThrottlerModule.forRoot([{ limit: count, ttl: HOUR_MS }]));
      metadata.providers.push({ provide: APP_GUARD, useClass: ThrottlerGuard });
    }
    const app = await createNestApp("Express", metadata);
    return (await app.init()).getHttpAdapter().getInstance();
  },

  async Koa({ contender, count }, timer) {
    const app = new (await import("koa")).default();
    app.use((_context, next) => timer.startTimer() ?? next());
    if (contender === "paceline") {
      app.use((await import("paceline/koa")).rateLimit({ limit: `${count}/hour` }));
    } else if (contender === "peer") {
      const { default: rateLimit } = await import(PEERS.Koa);
      app.use(rateLimit({ driver: "memory", db: new Map(), max: count, duration: HOUR_MS }));
    }
    app.use((context) => {
      timer.recordAdmission(false);
      context.body = "ok";
    });
    return app.callback();
  },

  async Hono({ contender, count }, timer) {
    const app = new (await import("hono")).Hono();
    const key = (context) => context.req.header("x-api-key");
    app.use((_context, next) => timer.startTimer() ?? next());
    if (contender === "paceline") {
      app.use((await import("paceline/hono")).rateLimit({ limit: `${count}/hour`, key }));
    } else if (contender === "peer") {
      const { rateLimiter } = await import(PEERS.Hono);
      app.use(rateLimiter({ limit: count, windowMs: HOUR_MS, keyGenerator: key }));
    }
    app.get("/", (context) => timer.recordAdmission(false) || context.text("ok"));
    return (await import("@hono/node-server")).getRequestListener(app.fetch);
  },

  async Fetch({ contender, count }, timer) {
    const key = (request) => request.headers.get("x-api-key");
    let handler = () => timer.recordAdmission(false) || new Response("ok");
    if (contender === "paceline") {
      const { withRateLimit } = await import("paceline/fetch");
      handler = withRateLimit(handler, { limit: `${count}/hour`, key });
    } else if (contender === "peer") {
      const { RateLimiterMemory } = await import(PEERS.Fetch);
      const limiter = new RateLimiterMemory({ points: count, duration: HOUR_MS / 1000 });
      handler = wrapWithFlexibleLimiter(handler, limiter, key);
    }
    const { getRequestListener } = await import("@hono/node-server");
    return getRequestListener(async (request) => timer.startTimer() ?? handler(request));
  },
};
