import { LIMITER_CHECKS, Limiter, type LimiterOptions } from "../limiter.js";
import type { Awaitable } from "../runtime/promises.js";
import {
  type Check,
  isAnyOf,
  isDuration,
  isFunction,
  isListOf,
  isNonNegativeInteger,
  isPriority,
  type Key,
} from "../validation.js";

/** A constant, or a function that computes it. The function gets its own copy of the request. */
export type FromRequest<T> = T | ((request: Request) => Awaitable<T>);

/** One of several limits. The key defaults to the `key` option, and the cost to 1. */
export type ClientLimit = readonly [
  limiter: Limiter,
  key?: FromRequest<Key>,
  cost?: FromRequest<number>,
];

/** The options of `rateLimitFetch`. Those of a limiter apply when it is given limit text. */
export interface ClientOptions extends LimiterOptions {
  /** Limiters that are charged all together or not at all, in place of one limit. */
  limits?: readonly ClientLimit[];
  /** Default: the URL's host and port. */
  key?: FromRequest<Key>;
  /** The cost, or an estimate that `actualCost` corrects. Default: 1. */
  cost?: FromRequest<number>;
  /** Among waiting requests, a higher priority is sent first. Default: 0. */
  priority?: FromRequest<number>;
  /** The longest that a request waits to be sent, before it rejects with `RateLimited`. */
  timeoutMs?: number;
  /** Computes the cost from a copy of the response. `undefined` or `null` keeps the estimate. */
  actualCost?: (response: Response) => Awaitable<number | null | undefined>;
  /** How often a request that the upstream refused is repeated. Default: 0. */
  maxRetries?: number;
  /** The longest pause that the upstream can request. Default: one hour. */
  maxPauseMs?: number;
  /** The longest that a request takes to reach the upstream. Default: 1000. */
  maxRequestDelayMs?: number;
  /** Sends the requests. Default: the global `fetch`. */
  fetch?: typeof fetch;
}

const isKey: Check = [
  (value) => ["string", "number", "bigint", "function"].includes(typeof value),
  "a key or a function",
];
const isCost = isAnyOf(isNonNegativeInteger, isFunction);
const isClientLimit: Check = [
  (value) =>
    Array.isArray(value) &&
    value.length <= 3 &&
    value[0] instanceof Limiter &&
    (value[1] === undefined || isKey[0](value[1])) &&
    (value[2] === undefined || isCost[0](value[2])),
  "[limiter, key, cost]",
];

/** @internal */
export const CLIENT_CHECKS: Record<keyof ClientOptions, Check> = {
  ...LIMITER_CHECKS,
  limits: isListOf(isClientLimit),
  key: isKey,
  cost: isCost,
  priority: isAnyOf(isPriority, isFunction),
  timeoutMs: isDuration,
  actualCost: isFunction,
  maxRetries: isNonNegativeInteger,
  maxPauseMs: isDuration,
  maxRequestDelayMs: isDuration,
  fetch: isFunction,
};
