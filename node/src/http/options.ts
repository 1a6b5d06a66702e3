// The options that every web adapter accepts.

import type { Decision } from "../decision.js";
import { isLimiter, LIMITER_CHECKS, Limiter, type LimiterOptions } from "../limiter.js";
import type { Awaitable } from "../runtime/promises.js";
import {
  type Check,
  isAnyOf,
  isBoolean,
  isFunction,
  isListOf,
  isNonNegativeInteger,
  isOneOf,
  isString,
  type Key,
} from "../validation.js";

/** Computes a value for a request, synchronously or as a promise. */
export type RequestCallback<Req, Res, T> = (request: Req, response: Res) => Awaitable<T>;

/** Returns a request's key. A missing or invalid key answers 400. */
export type KeyFunction<Req, Res> = RequestCallback<Req, Res, Key | null | undefined>;

/** The number of proxies in front of the app, or their addresses and ranges. */
export type TrustedProxies = number | readonly string[];

/** A version of the IETF `RateLimit` fields. */
export type Draft = `draft-${6 | 7 | 8 | 9 | 10 | 11 | 12}`;

/** The options that determine a client's default key. */
export interface ClientKeyOptions {
  /** The proxies whose `X-Forwarded-For` is trusted. */
  trustedProxies?: TrustedProxies;
  /** The prefix length that identifies an IPv6 client, or false for all 128 bits. Default: 56. */
  ipv6Subnet?: number | false;
}

/** The options that select the response headers. */
export interface HeaderOptions {
  /** Whether to send the `X-RateLimit-*` headers. Default: true. */
  legacyHeaders?: boolean;
  /** Also sends the IETF `RateLimit` fields of this draft. */
  ietf?: Draft;
}

/** The options of every web adapter. A limiter's options apply unless `limit` is a `Limiter`. */
export interface HttpOptions<Req, Res> extends LimiterOptions, ClientKeyOptions, HeaderOptions {
  /** Limit text, a function of the request that returns it, or a limiter. */
  limit?: string | Limiter | RequestCallback<Req, Res, string | null | undefined>;
  /** Instead of `limit`: limiters that are charged all or none, each with its key function. */
  limits?: readonly (readonly [limiter: Limiter, key?: KeyFunction<Req, Res> | null])[];
  /** Default: the client's address. */
  key?: KeyFunction<Req, Res>;
  /** The number of permits that a request takes. Default: 1. */
  cost?: number | RequestCallback<Req, Res, number>;
  /** Returns true for a request that is forwarded without being counted. */
  skip?: RequestCallback<Req, Res, boolean>;
  /** Whole paths that are never counted, such as `"/health"`. */
  exempt?: readonly string[];
  /** Which requests stay charged. The others are refunded when they end. Default: `"all"`. */
  count?: "all" | "failures" | "successes";
  /**
   * Classifies a response for `count`. By default a status of 400 or above is a failure, and an
   * HTML page or a redirect in answer to a POST is never refunded.
   */
  isSuccess?: RequestCallback<Req, Res, boolean>;
  /** Counts requests and sets headers, but forwards every request. */
  dryRun?: boolean;
  /** Sends the response to a refused request. Its status and headers are already set. */
  refusal?: (request: Req, response: Res, decision: Decision) => unknown;
}

/** The limiters of a web adapter. */
export interface AdapterLimiters {
  /** The limiter that requests are charged to; with `limits`, the first. */
  readonly limiter: Limiter;
  /** All limiters that requests are charged to. */
  readonly limiters: readonly Limiter[];
}

const isLimiterAndKey: Check = [
  (pair) =>
    Array.isArray(pair) &&
    pair.length <= 2 &&
    pair[0] instanceof Limiter &&
    (pair[1] == null || typeof pair[1] === "function"),
  "[limiter, key function]",
];
const isAtMost128: Check = [
  (value) => isNonNegativeInteger[0](value) && (value as number) <= 128,
  "an integer from 0 to 128",
];

/** @internal */
export const CLIENT_KEY_CHECKS: Record<keyof ClientKeyOptions, Check> = {
  trustedProxies: isAnyOf(isAtMost128, isListOf(isString)),
  ipv6Subnet: isAnyOf(isAtMost128, isOneOf(false)),
};

/** @internal */
export const HEADER_CHECKS: Record<keyof HeaderOptions, Check> = {
  legacyHeaders: isBoolean,
  ietf: isString,
};

/** @internal */
export const HTTP_CHECKS: Record<keyof HttpOptions<unknown, unknown>, Check> = {
  ...LIMITER_CHECKS,
  limit: isAnyOf(isString, isFunction, isLimiter),
  limits: isListOf(isLimiterAndKey),
  key: isFunction,
  cost: isAnyOf(isNonNegativeInteger, isFunction),
  skip: isFunction,
  exempt: isListOf(isString),
  count: isOneOf("all", "failures", "successes"),
  isSuccess: isFunction,
  dryRun: isBoolean,
  refusal: isFunction,
  ...HEADER_CHECKS,
  ...CLIENT_KEY_CHECKS,
};

/**
 * Merges a route's options over its parent's. The route does not inherit `name`, since it has its
 * own budget, nor an option that conflicts with one of its own.
 * @internal
 */
export function mergeRouteOptions<Options extends HttpOptions<never, never>>(
  parent: Options,
  route: Options,
): Options {
  const routeLimit = route.limits ?? route.limit;
  const limit = routeLimit ?? parent.limits ?? parent.limit;
  const excluded = new Set(["name"]);
  if (routeLimit !== undefined) excluded.add("limit").add("limits").add("limitFor");
  if (route.limits !== undefined) excluded.add("key");
  if (route.count === "all") excluded.add("isSuccess");
  if (Array.isArray(limit) || limit instanceof Limiter) {
    for (const name in LIMITER_CHECKS) excluded.add(name);
  }
  const inherited = Object.entries(parent).filter(([name]) => !excluded.has(name));
  return { ...Object.fromEntries(inherited), ...route };
}
