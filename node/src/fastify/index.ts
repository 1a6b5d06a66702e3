import type {
  FastifyError,
  FastifyInstance,
  FastifyReply,
  FastifyRequest,
  RouteOptions,
} from "fastify";
import { ConfigError } from "../errors.js";
import { resolveClientKey } from "../http/callback-scope.js";
import { describeLimit } from "../http/limiter-set.js";
import { ResponseTracker } from "../http/node-response.js";
import type { RateLimitInfo } from "../http/request-state.js";
import type { Limiter } from "../limiter.js";
import { deriveAdapterIdentity } from "../pool.js";
import { andThen } from "../runtime/promises.js";
import { checkOptions } from "../validation.js";
import { decorateRequests, getRequestState } from "./adapter.js";
import { FASTIFY_CHECKS, type Options } from "./options.js";
import { type Done, RouteHook } from "./route-hook.js";
import { formatRouteName, type RouteBudget, RouteTable } from "./route-table.js";

export type { RateLimitInfo } from "../http/request-state.js";
export type { Options } from "./options.js";

/** The limiters of the plugin's registrations in a scope and its parents. */
export interface PluginLimiters {
  /** The limiter of the latest registration that has its own limit; with `limits`, the first. */
  readonly limiter: Limiter | undefined;
  /** All limiters, including those of routes. */
  readonly limiters: readonly Limiter[];
  /** Returns the limiters of a route that has a `config.rateLimit`. `url` includes any prefix. */
  getRouteLimiters(method: string, url: string): readonly Limiter[];
}

declare module "fastify" {
  interface FastifyInstance {
    /** The limiters of the `paceline/fastify` plugin. */
    paceline: PluginLimiters;
  }
  interface FastifyRequest {
    /** The request's usage, once a limiter has counted it. */
    rateLimit: RateLimitInfo | null;
  }
  interface FastifyContextConfig {
    /** This route's own limit instead of the plugin's, or false for none. */
    rateLimit?: Options | false;
  }
}

type HookFinder = (request: FastifyRequest) => RouteHook | undefined;

/** Maps the wrappers that {@link trackHandler} creates to the app's handlers. */
const originalHandlers = new WeakMap<object, object>();

/** Makes the route's handler hold the request's permits until its promise settles. */
function trackHandler(route: RouteOptions): void {
  const { handler } = route;
  if (originalHandlers.has(handler)) return;
  route.handler = new Proxy(handler, {
    apply(target, receiver, args: [FastifyRequest, FastifyReply]) {
      const callHandler = (): unknown => Reflect.apply(target, receiver, args);
      // @fastify/websocket calls the handler with a socket and a request.
      const tracker = ResponseTracker.find(args[1]?.raw);
      return tracker === undefined ? callHandler() : tracker.runHandler(callHandler);
    },
  });
  originalHandlers.set(route.handler, handler);
}

/** Creates the hooks that charge a request whose body Fastify rejects before `preHandler`. */
function createUnparsedRequestHooks(findHook: HookFinder) {
  return {
    onError(request: FastifyRequest, _reply: FastifyReply, error: FastifyError, done: () => void) {
      findHook(request)?.recordError(request, error);
      done();
    },
    onSend(
      request: FastifyRequest,
      reply: FastifyReply,
      payload: unknown,
      done: (error: null, payload: unknown) => void,
    ) {
      const hook = findHook(request);
      if (hook === undefined) done(null, payload);
      else andThen(hook.chargeUnparsedRequest(request, reply, payload), (body) => done(null, body));
    },
  };
}

/** Appends the limiter to the route's own hooks, which may authenticate the user. */
function attachBudget(route: RouteOptions, budget: RouteBudget): void {
  const { hookName } = budget.hook;
  const hooks = {
    [hookName]: (request: FastifyRequest, reply: FastifyReply, done: Done) =>
      budget.hook.handleRequest(request, reply, done),
    ...(hookName === "preHandler" && createUnparsedRequestHooks(() => budget.hook)),
  };
  for (const [name, hook] of Object.entries(hooks)) {
    Reflect.set(route, name, [Reflect.get(route, name) ?? [], hook].flat());
  }
}

function exposeLimiters(app: FastifyInstance, hook: RouteHook | undefined, routes: RouteTable) {
  const earlier = app.hasDecorator("paceline") ? app.paceline : undefined;
  const listLimiters = (routeName?: string): Limiter[] =>
    routes.listBudgets(routeName).flatMap((budget) => budget.hook.limiters);
  const limiters: PluginLimiters = {
    limiter: hook?.limiters[0] ?? earlier?.limiter,
    get limiters() {
      return [...new Set([earlier?.limiters ?? [], hook?.limiters ?? [], listLimiters()].flat())];
    },
    getRouteLimiters: (method, url) => [
      ...(earlier?.getRouteLimiters(method, url) ?? []),
      ...listLimiters(formatRouteName(method, url)),
    ],
  };
  if (earlier === undefined) app.decorate("paceline", limiters);
  else app.paceline = limiters;
}

/**
 * The plugin. Its own `limit`, if it has one, is one budget for all routes that have no
 * `config.rateLimit`.
 */
export async function rateLimit(app: FastifyInstance, options: Options): Promise<void> {
  checkOptions(options, FASTIFY_CHECKS);
  const { hook: hookName = "onRequest" } = options;
  const identity = deriveAdapterIdentity(`fastify ${app.prefix} ${describeLimit(options)}`);
  const hasOwnLimit = (options.limit ?? options.limits) !== undefined;
  const pluginHook = hasOwnLimit ? new RouteHook(options, { identity }) : undefined;
  const routes = new RouteTable(options, identity, app.hasDecorator("paceline"));
  const budgetsByConfig = new WeakMap<object, RouteBudget>();

  /** Returns the hook that applies to `request`, unless the route's own hooks run it. */
  const findHook: HookFinder = (request) => {
    const { config, handler } = request.routeOptions;
    const { rateLimit: routeOptions } = config;
    if (routeOptions === undefined) return pluginHook;
    if (routeOptions === false) return undefined;
    let budget = budgetsByConfig.get(config);
    if (budget === undefined) {
      const { method, url } = config;
      budget = routes.resolveBudget({ method, url, handler, options: routeOptions }, false);
      budgetsByConfig.set(config, budget);
    }
    return budget.isAttached ? undefined : budget.hook;
  };

  decorateRequests(app);
  exposeLimiters(app, pluginHook, routes);
  app.addHook("onRoute", (route) => {
    const routeOptions = route.config?.rateLimit;
    if (routeOptions === false) return;
    let hook = pluginHook;
    if (routeOptions !== undefined) {
      const { method, url } = route;
      const handler = originalHandlers.get(route.handler) ?? route.handler;
      const budget = routes.resolveBudget({ method, url, handler, options: routeOptions }, true);
      if (budget.isAttached) attachBudget(route, budget);
      hook = budget.hook;
    }
    if (hook?.mayHoldPermits) trackHandler(route);
  });
  // This also covers the routes that were added before the plugin loaded.
  app.addHook(hookName, (request: FastifyRequest, reply: FastifyReply, done: Done) => {
    const hook = findHook(request);
    if (hook === undefined) done();
    else if (hook.hookName === hookName) hook.handleRequest(request, reply, done);
    else {
      const { url } = request.routeOptions;
      done(
        new ConfigError(`${url} sets hook "${hook.hookName}": await app.register before adding it`),
      );
    }
  });
  if (hookName === "preHandler") {
    const { onError, onSend } = createUnparsedRequestHooks(findHook);
    app.addHook("onError", onError).addHook("onSend", onSend);
  }
}

// Fastify's documented marker for a plugin whose hooks belong to the scope that registers it.
Object.assign(rateLimit, {
  [Symbol.for("skip-override")]: true,
  [Symbol.for("fastify.display-name")]: "paceline",
});

export default rateLimit;

/** Returns the default key of a request, for use in a `key` function. */
export function getClientKey(request: FastifyRequest): string {
  return resolveClientKey(request, getRequestState(request), undefined) as string;
}
