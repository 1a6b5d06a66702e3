import { Inject, Injectable, type Type } from "@nestjs/common";
import { HttpAdapterHost, MetadataScanner, ModulesContainer, Reflector } from "@nestjs/core";
import { ConfigError } from "../errors.js";
import { RequestHandler } from "../http/handler.js";
import { describeLimit } from "../http/limiter-set.js";
import { HTTP_CHECKS, mergeRouteOptions } from "../http/options.js";
import type { Limiter } from "../limiter.js";
import { deriveAdapterIdentity } from "../pool.js";
import { openStore } from "../store.js";
import { checkOptions, describeValue } from "../validation.js";
import { createPlatformAdapter } from "./adapter.js";
import { LIMIT_METADATA, type Options, SKIP_METADATA } from "./options.js";

/** @internal */
export const OPTIONS_TOKEN = "paceline:options";

/** @internal */
export type Method = Parameters<Reflector["get"]>[1];

/** @internal */
export interface RouteLimit {
  readonly handler: RequestHandler<object, object>;
  readonly refusal: Options["refusal"];
}

/** @internal */
export interface Route {
  readonly limits: readonly RouteLimit[];
  /** Whether a `@RateLimit()` applies, rather than only the module's options. */
  readonly isDecorated: boolean;
}

const reflector = new Reflector();

/** Such as `UsersController.findOne /users v2`. Two versions of a controller often share a name. */
function formatRouteName(controller: Type, method: Method): string {
  const path = reflector.get<string | string[] | undefined>("path", controller) ?? [];
  const version = reflector.get<string | symbol | (string | symbol)[]>("__version__", controller);
  return [
    `${controller.name}.${method.name}`,
    ...[path].flat().map((text) => text.replace(/^\/?/, "/")),
    ...[version].flat().flatMap((text) => (typeof text === "string" ? [`v${text}`] : [])),
  ].join(" ");
}

function listLimiters({ limits }: Route): Limiter[] {
  return limits.flatMap(({ handler }) => handler.limiters);
}

/** Holds the limiters of all routes. Inject it to inspect, block or reset a key. */
export class PacelineService {
  readonly #options: Options;
  readonly #identity: string | undefined;
  readonly #modules: ModulesContainer;
  readonly #adapterHost: HttpAdapterHost;
  readonly #routes = new Map<Type, Map<Method, Route>>();
  readonly #nameCounts = new Map<string, number>();

  /** @internal */
  constructor(options: Options, modules: ModulesContainer, adapterHost: HttpAdapterHost) {
    checkOptions(options, HTTP_CHECKS);
    this.#options = { ...options, store: openStore(options.store) };
    this.#identity = deriveAdapterIdentity("nestjs");
    this.#modules = modules;
    this.#adapterHost = adapterHost;
  }

  /** The limiters of all routes. */
  get limiters(): readonly Limiter[] {
    const routes = [...this.#routes.values()].flatMap((byMethod) => [...byMethod.values()]);
    return [...new Set(routes.flatMap(listLimiters))];
  }

  /** Returns the limiters of one route, which are none if it is not limited. */
  getRouteLimiters<Controller>(
    controller: Type<Controller>,
    methodName: keyof Controller & string,
  ): readonly Limiter[] {
    const method = controller.prototype[methodName];
    if (typeof method !== "function") {
      throw new ConfigError(`${controller.name} has no method ${describeValue(methodName)}`);
    }
    return listLimiters(this.resolveRoute(controller, method));
  }

  /** @internal */
  *listControllerRoutes(): Generator<[controller: Type, method: Method]> {
    const scanner = new MetadataScanner();
    for (const { controllers } of this.#modules.values()) {
      for (const { metatype } of controllers.values()) {
        const controller = metatype as Type;
        for (const name of scanner.getAllMethodNames(controller.prototype)) {
          const method = controller.prototype[name];
          if (reflector.get("path", method) !== undefined) yield [controller, method];
        }
      }
    }
  }

  /**
   * Returns the route's limits, creating them if necessary.
   * @internal
   */
  resolveRoute(controller: Type, method: Method): Route {
    let route = this.#routes.get(controller)?.get(method);
    if (route === undefined) {
      route = this.#createRoute(controller, method);
      this.#routes.set(controller, (this.#routes.get(controller) ?? new Map()).set(method, route));
    }
    return route;
  }

  #createRoute(controller: Type, method: Method): Route {
    const [methodLimits, controllerLimits] = [method, controller].map((target) =>
      reflector.get<Options[] | undefined>(LIMIT_METADATA, target),
    );
    const isSkipped =
      reflector.get<boolean | undefined>(SKIP_METADATA, method) ??
      (methodLimits === undefined && reflector.get<boolean>(SKIP_METADATA, controller));
    if (isSkipped) return { limits: [], isDecorated: false };

    const root = this.#options;
    const inherited = controllerLimits?.map((options) => mergeRouteOptions(root, options));
    const decorated =
      methodLimits?.map((options) => mergeRouteOptions(inherited?.[0] ?? root, options)) ??
      inherited;
    const stack = decorated ?? ((root.limit ?? root.limits) === undefined ? [] : [root]);
    const baseLimit = [inherited?.[0].limit, root.limit].find((limit) => typeof limit === "string");
    const routeName = formatRouteName(controller, method);
    const isFastify = this.#adapterHost.httpAdapter?.getType() === "fastify";
    const isHttpRoute = reflector.get("path", method) !== undefined;
    const limits = stack.map((options, index) => {
      const name = index === 0 ? routeName : `${routeName}#${index + 1}`;
      const identity = this.#reserveName(name, options);
      const adapter = createPlatformAdapter(isFastify, isHttpRoute, options);
      const handler = new RequestHandler(options, adapter, { name, identity, baseLimit });
      return { handler, refusal: options.refusal };
    });
    return { limits, isDecorated: decorated !== undefined };
  }

  /** Checks that a default name is unique where it is stored, and returns its pool identity. */
  #reserveName(name: string, options: Options): string | undefined {
    const ordinal = (this.#nameCounts.get(name) ?? 0) + 1;
    if (ordinal > 1 && options.name === undefined && openStore(options.store)?.isShared) {
      throw new ConfigError(
        `two routes have the default name ${JSON.stringify(name)}: rename one controller, or ` +
          "set a name with @RateLimit({ name })",
      );
    }
    this.#nameCounts.set(name, ordinal);
    return this.#identity && `${this.#identity} ${name} ${describeLimit(options)} ${ordinal}`;
  }
}

Injectable()(PacelineService);
for (const [index, token] of [OPTIONS_TOKEN, ModulesContainer, HttpAdapterHost].entries()) {
  Inject(token)(PacelineService, undefined, index);
}
