import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { Controller, Get, HttpException, Module, Req, UseGuards } from "@nestjs/common";
import { APP_GUARD } from "@nestjs/core";
import { ExecutionContextHost } from "@nestjs/core/helpers/execution-context-host.js";
import { SkipThrottle, Throttle, ThrottlerGuard, ThrottlerModule } from "@nestjs/throttler";
import {
  PacelineModule,
  PacelineService,
  RateLimit,
  RateLimitGuard,
  SkipRateLimit,
} from "paceline/nestjs";
import {
  collectStatuses,
  createIsolatedStore,
  sendRequest,
  startRedisForFile,
} from "./support/index.mjs";
import { createNestApp, defineController, NEST_PLATFORMS, serveNestApp } from "./support/nest.mjs";

const redis = await startRedisForFile();

/** Defines a controller with a GET route for each entry of `decoratorsByName`. */
function defineRoutes(path, classDecorators, decoratorsByName) {
  const methods = Object.entries(decoratorsByName).map(([name, decorators]) => [
    name,
    { decorators: [Get(name), ...decorators], parameters: [Req()], handler: () => name },
  ]);
  return defineController(
    `${path.path ?? path}Controller`,
    [Controller(path), ...classDecorators],
    Object.fromEntries(methods),
  );
}

const getApiKey = (request) => request.headers["x-api-key"];

// The same app before and after the steps of docs/from-nestjs-throttler.md.
const MIGRATION = {
  createThrottlerModule: () => ({
    imports: [ThrottlerModule.forRoot([{ ttl: 60_000, limit: 3, skipIf: isInternalContext }])],
    providers: [{ provide: APP_GUARD, useClass: ThrottlerGuard }],
    controllers: [
      defineRoutes("a", [], {
        first: [],
        second: [],
        strict: [Throttle({ default: { limit: 1, ttl: 3_600_000 } })],
        free: [SkipThrottle()],
        keyed: [Throttle({ default: { limit: 2, getTracker: getApiKey } })],
        blocked: [Throttle({ default: { limit: 1, ttl: 60_000, blockDuration: 600_000 } })],
      }),
      defineRoutes("b", [Throttle({ default: { limit: 2 } })], { first: [], second: [] }),
      defineRoutes("c", [SkipThrottle()], {
        first: [],
        second: [SkipThrottle({ default: false })],
      }),
    ],
  }),
  createPacelineModule: (store) => ({
    imports: [PacelineModule.forRoot({ limit: "3/minute", skip: isInternalRequest, store })],
    controllers: [
      defineRoutes("a", [], {
        first: [],
        second: [],
        strict: [RateLimit("1/hour")],
        free: [SkipRateLimit()],
        keyed: [RateLimit({ limit: "2/minute", key: getApiKey })],
        blocked: [RateLimit({ limit: "1/minute", blockForMs: 600_000 })],
      }),
      defineRoutes("b", [RateLimit("2/minute")], { first: [], second: [] }),
      defineRoutes("c", [SkipRateLimit()], { first: [], second: [SkipRateLimit(false)] }),
    ],
  }),
};

function isInternalRequest(request) {
  return request.headers["x-api-key"] === "internal";
}

function isInternalContext(context) {
  return isInternalRequest(context.switchToHttp().getRequest());
}

async function recordResponses(url) {
  const paths = ["first", "second", "strict", "free", "keyed", "blocked"].map(
    (name) => `a/${name}`,
  );
  const responses = [];
  for (const path of [...paths, "b/first", "b/second", "c/first", "c/second"]) {
    for (const apiKey of ["alice", "alice", "alice", "bob", "internal", "alice"]) {
      const { status, headers, body } = await sendRequest(`${url}/${path}`, {
        "x-api-key": apiKey,
      });
      responses.push(
        status === 200
          ? [path, body, headers["x-ratelimit-limit"], headers["x-ratelimit-remaining"]]
          : [path, status, JSON.parse(body).statusCode, Math.round(headers["retry-after"] / 60)],
      );
    }
  }
  return responses;
}

for (const platform of NEST_PLATFORMS) {
  const serveModule = (t, metadata) => serveNestApp(t, platform, metadata);

  describe(`on ${platform}`, () => {
    test("an app that moves from @nestjs/throttler answers the same", async (t) => {
      const expected = await recordResponses(
        (await serveModule(t, MIGRATION.createThrottlerModule())).url,
      );
      assert.ok(expected.filter(([, status]) => status === 429).length > 20);
      for (const store of [undefined, createIsolatedStore(redis.url)]) {
        const { url } = await serveModule(t, MIGRATION.createPacelineModule(store));
        assert.deepEqual(await recordResponses(url), expected);
      }
    });

    test("forRootAsync injects providers, and PacelineService exposes the limiters", async (t) => {
      class SettingsModule {}
      Module({ providers: [{ provide: "limit", useValue: "1/hour" }], exports: ["limit"] })(
        SettingsModule,
      );
      const useFactory = async (limit) => ({ limit, store: createIsolatedStore(redis.url) });
      const controller = defineRoutes({ path: "users", version: "2" }, [], { list: [], find: [] });
      const { app, url } = await serveModule(t, {
        imports: [
          PacelineModule.forRootAsync({ imports: [SettingsModule], inject: ["limit"], useFactory }),
        ],
        controllers: [controller],
      });
      const service = app.get(PacelineService);
      assert.deepEqual(
        service.limiters.map(({ name }) => name),
        ["usersController.list /users v2", "usersController.find /users v2"],
      );
      assert.deepEqual(await collectStatuses(url, "/users/list", "/users/list"), [200, 429]);
      await service.getRouteLimiters(controller, "list")[0].reset("127.0.0.1");
      assert.deepEqual(await collectStatuses(url, "/users/list"), [200]);
    });

    test("a guard that is bound several times charges once", async (t) => {
      const { url } = await serveModule(t, {
        imports: [PacelineModule.forRoot({ limit: "2/hour" })],
        providers: [{ provide: APP_GUARD, useClass: RateLimitGuard }],
        controllers: [defineRoutes("", [UseGuards(RateLimitGuard)], { a: [] })],
      });
      assert.deepEqual(await collectStatuses(url, "/a", "/a", "/a"), [200, 200, 429]);
    });

    test("with globalGuard false, the guard can follow authentication", async (t) => {
      const authenticate = {
        canActivate: (context) => Reflect.set(context.getArgByIndex(0), "user", "alice"),
      };
      const refusal = (request) => {
        throw new HttpException(`${request.user} is limited`, 429);
      };
      const options = { limit: "1/hour", key: ({ user }) => user, refusal, globalGuard: false };
      const { url } = await serveModule(t, {
        imports: [PacelineModule.forRoot(options)],
        controllers: [
          defineRoutes("", [], { a: [UseGuards(authenticate, RateLimitGuard)], b: [] }),
        ],
      });
      assert.deepEqual(await collectStatuses(url, "/a", "/b", "/b"), [200, 200, 200]);
      assert.equal(JSON.parse((await sendRequest(`${url}/a`)).body).message, "alice is limited");
    });
  });
}

test("bad configuration fails at startup", async () => {
  const defineLimited = (limit) => defineRoutes("", [], { a: [RateLimit(limit)] });
  for (const [options, controllers, message] of [
    [{ ttl: 1000 }, [], /unknown option "ttl"/],
    [{}, [defineLimited("lots")], /lots/],
    [{}, [defineLimited({ cost: 2 })], /limit is required/],
    [{ globalGuard: false }, [defineLimited("1/s")], /no guard applies it/],
    [{ store: redis.url }, [defineLimited("1/s"), defineLimited("1/s")], /two routes have/],
  ]) {
    const metadata = { imports: [PacelineModule.forRoot(options)], controllers };
    const started = createNestApp("Express", metadata).then((app) => app.init());
    await assert.rejects(started, { name: "ConfigError", message });
  }
  assert.throws(() => RateLimit({ default: { limit: 1 } }), /unknown option "default"/);
});

test("outside HTTP routes the guard limits each call, or fails, or has no limit to apply", async () => {
  class ResolverGuard extends RateLimitGuard {
    getRequestResponse(context) {
      return context.getArgByIndex(2);
    }
  }
  const app = await createNestApp("Express", {
    imports: [PacelineModule.forRoot({ limit: "1/hour", globalGuard: false })],
    providers: [RateLimitGuard, ResolverGuard],
  });
  const resolver = defineController("Resolver", [], {
    plain: { decorators: [] },
    decorated: { decorators: [RateLimit("1/hour")] },
  });
  const args = [{}, {}, { req: { ip: "192.0.2.7" }, res: { setHeader() {} } }];
  function runGuard(guard, type, methodName) {
    const context = new ExecutionContextHost(args, resolver, resolver.prototype[methodName]);
    context.setType(type);
    return app.get(guard).canActivate(context);
  }
  assert.equal(runGuard(RateLimitGuard, "ws", "plain"), true);
  assert.throws(() => runGuard(RateLimitGuard, "ws", "decorated"), /getRequestResponse/);
  assert.throws(() => runGuard(RateLimitGuard, "graphql", "plain"), /getRequestResponse/);
  assert.equal(runGuard(ResolverGuard, "graphql", "plain"), true);
  assert.throws(() => runGuard(ResolverGuard, "graphql", "plain"), { status: 429 });
});
