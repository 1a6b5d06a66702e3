// The limiters of routes that have a `config.rateLimit`.

import { describeLimit } from "../http/limiter-set.js";
import { mergeRouteOptions } from "../http/options.js";
import { logWarning } from "../runtime/log.js";
import { checkOptions, checkValue, isAnyOf, isObject, isOneOf } from "../validation.js";
import { FASTIFY_CHECKS, type Options } from "./options.js";
import { RouteHook } from "./route-hook.js";

/**
 * The budget of one handler and method. Several paths share it if their options are equal.
 * @internal
 */
export interface RouteBudget {
  readonly method: string;
  readonly options: Options;
  /** The least of the paths' route names, so that it does not depend on their order. */
  name: string;
  hook: RouteHook;
  /** Whether the route's own hooks run it. False for a route added before the plugin loaded. */
  readonly isAttached: boolean;
}

/** @internal */
export interface RouteDescription {
  readonly method: string | readonly string[];
  readonly url: string;
  readonly handler: object;
  readonly options: Options;
}

/** Fastify also runs a GET handler for HEAD. */
function normalizeMethod(method: RouteDescription["method"]): string {
  return /GET|HEAD/.test(String(method)) ? "GET" : String(method);
}

/**
 * Fastify also serves a prefix's root with a trailing slash.
 * @internal
 */
export function formatRouteName(method: RouteDescription["method"], url: string): string {
  return `${normalizeMethod(method)} ${url.replace(/(.)\/$/, "$1")}`;
}

function isSameValue(left: unknown, right: unknown): boolean {
  if (!Array.isArray(left) || !Array.isArray(right)) return left === right;
  return left.length === right.length && left.every((item, i) => isSameValue(item, right[i]));
}

function isSameOptions(left: Options, right: Options): boolean {
  const names = Object.keys({ ...left, ...right }) as (keyof Options)[];
  return names.every((name) => isSameValue(left[name], right[name]));
}

/** @internal */
export class RouteTable {
  readonly #pluginOptions: Options;
  readonly #identity: string | undefined;
  readonly #isStacked: boolean;
  /** Routes that differ only in their constraints have the same name. */
  readonly #budgetsByName = new Map<string, RouteBudget[]>();
  readonly #budgetsByHandler = new Map<object, RouteBudget[]>();

  /** `isStacked`: whether an earlier registration of the plugin applies to the same routes. */
  constructor(pluginOptions: Options, identity: string | undefined, isStacked: boolean) {
    this.#isStacked = isStacked;
    this.#pluginOptions = pluginOptions;
    this.#identity = identity;
  }

  listBudgets(routeName?: string): RouteBudget[] {
    if (routeName !== undefined) return this.#budgetsByName.get(routeName) ?? [];
    return [...this.#budgetsByHandler.values()].flat();
  }

  /** Returns the route's budget, creating it if necessary. */
  resolveBudget(route: RouteDescription, isAttached: boolean): RouteBudget {
    const { options, handler } = route;
    checkValue("config.rateLimit", options, isAnyOf(isObject, isOneOf(false)));
    const name = formatRouteName(route.method, route.url);
    const namesakes = this.listBudgets(name);
    const existing = namesakes.find((budget) => isSameOptions(budget.options, options));
    if (existing !== undefined) return existing;

    const method = normalizeMethod(route.method);
    const siblings = this.#budgetsByHandler.get(handler) ?? [];
    let budget = siblings.find(
      (sibling) => sibling.method === method && isSameOptions(sibling.options, options),
    );
    if (budget !== undefined && isAttached) {
      if (name < budget.name)
        Object.assign(budget, { name, hook: this.#createHook(name, options) });
    } else {
      // Merging at request time would make the stored name depend on the order of requests.
      if (budget !== undefined && options.name === undefined) {
        logWarning(
          `${name} and ${budget.name} have the same handler but separate limits, because they ` +
            "were added before the plugin loaded: await app.register to make them share one",
        );
      }
      budget = { method, options, name, hook: this.#createHook(name, options), isAttached };
      this.#budgetsByHandler.set(handler, [...siblings, budget]);
    }
    this.#budgetsByName.set(name, [...namesakes, budget]);
    return budget;
  }

  #createHook(routeName: string, routeOptions: Options): RouteHook {
    checkOptions(routeOptions, FASTIFY_CHECKS);
    const options = mergeRouteOptions(this.#pluginOptions, routeOptions);
    const { limit: pluginLimit, name: pluginName } = this.#pluginOptions;
    // A route that inherits its limit gets a different one from each registration.
    const inheritsLimit = (routeOptions.limit ?? routeOptions.limits) === undefined;
    const name = this.#isStacked && inheritsLimit ? `${routeName} ${pluginName}` : routeName;
    return new RouteHook(options, {
      name,
      identity: this.#identity && `${this.#identity} ${name} ${describeLimit(options)}`,
      baseLimit: typeof pluginLimit === "string" ? pluginLimit : undefined,
      // Each registration of the plugin has its own limiter for the route, under one stored name.
      counterId: `${name} ${options.store} ${describeLimit(options)}`,
    });
  }
}
