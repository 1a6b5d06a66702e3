// express-rate-limit's options, and their translation to Paceline's.

import type { NextFunction, Request, Response } from "express";
import { ConfigError } from "../errors.js";
import {
  HTTP_CHECKS,
  type HttpOptions,
  type KeyFunction,
  type RequestCallback,
} from "../http/options.js";
import type { Limiter } from "../limiter.js";
import { andThen } from "../runtime/promises.js";
import {
  type Check,
  checkOptions,
  describeValue,
  isAnyOf,
  isBoolean,
  isCheckedLater,
  isFunction,
  isNonNegativeInteger,
  isObject,
  isOneOf,
  isString,
} from "../validation.js";

/** Computes an option's value for a request, synchronously or as a promise. */
export type ValueDeterminingMiddleware<T> = RequestCallback<Request, Response, T>;

/** Sends the response to a refused request. */
export type RateLimitExceededEventHandler = (
  request: Request,
  response: Response,
  next: NextFunction,
  options: OptionsUsed,
) => unknown;

type ExpressHttpOptions = HttpOptions<Request, Response>;

/** The options of `rateLimit`: Paceline's own, and those of express-rate-limit. */
export interface Options extends Omit<ExpressHttpOptions, "limit" | "ipv6Subnet"> {
  /** Limit text, a limiter, or a count in a fixed window of `windowMs`. Default: 5. */
  limit?: string | number | Limiter | ValueDeterminingMiddleware<string | number>;
  /** A former name for `limit`. */
  max?: number | ValueDeterminingMiddleware<number>;
  /** The window of a numeric `limit`. Default: 60000. */
  windowMs?: number;
  /** The body of a refusal, or a function that returns it. */
  message?: string | number | boolean | object | null | ValueDeterminingMiddleware<unknown>;
  /** The status of a refusal. Default: 429. */
  statusCode?: number;
  /** Sends the response to a refused request. */
  handler?: RateLimitExceededEventHandler;
  /** A former name for `legacyHeaders`. */
  headers?: boolean;
  /** Sends the IETF fields as express-rate-limit writes them. `true` means `"draft-6"`. */
  standardHeaders?: boolean | "draft-6" | "draft-7" | "draft-8";
  /** The policy's name in draft 8 and later. */
  identifier?: string | ValueDeterminingMiddleware<string>;
  /** Replaces the seconds in `Retry-After`. */
  retryAfter?: number | ValueDeterminingMiddleware<number>;
  /** The request property that exposes the usage. Default: `"rateLimit"`. */
  requestPropertyName?: string;
  /** `count: "successes"`, where any status below 400 is a success. */
  skipFailedRequests?: boolean;
  /** `count: "failures"`, where any status below 400 is a success. */
  skipSuccessfulRequests?: boolean;
  /** The same as `isSuccess`. */
  requestWasSuccessful?: ValueDeterminingMiddleware<boolean>;
  /** The same as `key`. */
  keyGenerator?: KeyFunction<Request, Response>;
  /** The prefix length that identifies an IPv6 client, or false for all 128 bits. Default: 56. */
  ipv6Subnet?: number | false | ValueDeterminingMiddleware<number | false>;
  /** The same as `onStoreError: "allow"`. */
  passOnStoreError?: boolean;
  /** Accepted and unused: options are always checked. */
  validate?: boolean | Record<string, boolean>;
  /** Receives errors that occur after the response has ended. */
  logger?: Record<"warn" | "error", (error: unknown, message?: string) => void>;
}

/** The options with their defaults, as `handler` receives them. */
export type OptionsUsed = Options &
  Required<
    Pick<Options, "windowMs" | "message" | "statusCode" | "legacyHeaders" | "requestPropertyName">
  >;

const DEFAULT_MESSAGE = "Too many requests, please try again later.";

const isCount: Check = isAnyOf(isNonNegativeInteger, isOneOf(Infinity));

const CHECKS: Record<keyof Options, Check> = {
  ...HTTP_CHECKS,
  limit: isAnyOf(HTTP_CHECKS.limit, isCount),
  max: isAnyOf(isCount, isFunction),
  windowMs: isNonNegativeInteger,
  message: isCheckedLater,
  statusCode: [
    (n) => isNonNegativeInteger[0](n) && /^[1-9]\d\d$/.test(String(n)),
    "an HTTP status",
  ],
  handler: isFunction,
  headers: isBoolean,
  standardHeaders: isOneOf(true, false, "draft-6", "draft-7", "draft-8"),
  identifier: isAnyOf(isString, isFunction),
  retryAfter: isAnyOf(isNonNegativeInteger, isFunction),
  requestPropertyName: isString,
  skipFailedRequests: isBoolean,
  skipSuccessfulRequests: isBoolean,
  requestWasSuccessful: isFunction,
  keyGenerator: isFunction,
  ipv6Subnet: isAnyOf(HTTP_CHECKS.ipv6Subnet, isFunction),
  passOnStoreError: isBoolean,
  validate: isAnyOf(isBoolean, isObject),
  logger: [(v) => typeof (v as Options["logger"])?.error === "function", "an object with error()"],
};

const EXCLUSIVE_OPTIONS: [keyof Options, keyof Options][] = [
  ["key", "keyGenerator"],
  ["limits", "keyGenerator"],
  ["limits", "max"],
  ["refusal", "handler"],
  ["ietf", "standardHeaders"],
  ["count", "skipFailedRequests"],
  ["count", "skipSuccessfulRequests"],
  ["isSuccess", "requestWasSuccessful"],
  ["onStoreError", "passOnStoreError"],
];

/** @internal */
export function applyDefaults(options: Options): OptionsUsed {
  checkOptions(options, CHECKS);
  for (const [name, compatName] of EXCLUSIVE_OPTIONS) {
    if (options[name] && options[compatName]) {
      throw new ConfigError(`${name} cannot be combined with ${compatName}`);
    }
  }
  const limit = options.limit ?? options.max ?? (options.limits ? undefined : 5);
  if (options.windowMs !== undefined && typeof limit !== "number" && typeof limit !== "function") {
    throw new ConfigError(`windowMs requires a numeric limit, got ${describeValue(limit)}`);
  }
  return {
    ...options,
    limit,
    windowMs: options.windowMs ?? 60_000,
    message: options.message === undefined ? DEFAULT_MESSAGE : options.message,
    statusCode: options.statusCode ?? 429,
    legacyHeaders: options.legacyHeaders ?? options.headers ?? true,
    standardHeaders:
      options.standardHeaders === true ? "draft-6" : (options.standardHeaders ?? false),
    requestPropertyName: options.requestPropertyName ?? "rateLimit",
  };
}

/** @internal */
export function formatFixedWindow(count: number, windowMs: number): string {
  return count === Infinity ? "unlimited" : `${count}/${windowMs}ms fixed`;
}

/** Returns `isSuccess`, or the predicate that express-rate-limit's options imply. */
function getSuccessPredicate(options: OptionsUsed): ExpressHttpOptions["isSuccess"] {
  const { skipFailedRequests, skipSuccessfulRequests, requestWasSuccessful, isSuccess } = options;
  if (skipFailedRequests && skipSuccessfulRequests) return () => true;
  if (isSuccess !== undefined) return isSuccess;
  const hasSkipOption = skipFailedRequests || skipSuccessfulRequests;
  if (!hasSkipOption && (options.count ?? "all") === "all") return undefined;
  if (requestWasSuccessful !== undefined) {
    // express-rate-limit calls it after the response has ended, not during `response.end()`.
    return (request, response) =>
      Promise.resolve().then(() => requestWasSuccessful(request, response));
  }
  return hasSkipOption ? (_request, response) => response.statusCode < 400 : undefined;
}

/** @internal */
export function toHttpOptions(options: OptionsUsed): ExpressHttpOptions {
  const { limit, standardHeaders, skipFailedRequests, skipSuccessfulRequests } = options;
  const toLimitText = <T>(value: T | number): T | string =>
    typeof value === "number" ? formatFixedWindow(value, options.windowMs) : value;
  return {
    ...options,
    limit:
      typeof limit === "function"
        ? (request, response) => andThen(limit(request, response), toLimitText)
        : toLimitText(limit),
    key: options.key ?? options.keyGenerator,
    count:
      options.count ??
      (skipSuccessfulRequests ? "failures" : skipFailedRequests ? "successes" : "all"),
    isSuccess: getSuccessPredicate(options),
    onStoreError: options.passOnStoreError ? "allow" : options.onStoreError,
    ietf: options.ietf ?? (typeof standardHeaders === "string" ? standardHeaders : undefined),
    ipv6Subnet: undefined,
  };
}
