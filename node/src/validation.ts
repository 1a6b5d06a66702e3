// Validates JavaScript types. The core validates values.

import { MAX_KEY_BYTES } from "../native/index.js";
import { ConfigError, PacelineError } from "./errors.js";

/** Identifies the usage that a call is charged to. `7`, `7n` and `"7"` are the same key. */
export type Key = string | number | bigint;

/** A predicate for a value, and the description of valid values for error messages. */
export type Check = readonly [test: (value: unknown) => boolean, expected: string];

/** The core accepts no string longer than a key, so a longer one is rejected before it is copied. */
export const isString: Check = [
  (v) => typeof v === "string" && v.length <= MAX_KEY_BYTES && v.isWellFormed(),
  `a string of at most ${MAX_KEY_BYTES} characters`,
];
export const isBoolean: Check = [(v) => typeof v === "boolean", "true or false"];
export const isFunction: Check = [(v) => typeof v === "function", "a function"];
export const isObject: Check = [(v) => typeof v === "object" && v !== null, "an object"];
export const isNonNegativeInteger: Check = [isCount, "a non-negative integer"];
export const isPriority: Check = [
  (v) => typeof v === "number" && (v | 0) === v,
  "a 32-bit integer",
];
export const isDuration: Check = [
  (v) => typeof v === "number" && v >= 0,
  "at least 0 milliseconds",
];
export const isTime: Check = [
  (v) => (typeof v === "number" || v instanceof Date) && +v >= 0 && +new Date(v) >= 0,
  "a Date or Unix milliseconds",
];
/** For an option that is validated where it is used. */
export const isCheckedLater: Check = [() => true, ""];

export function isOneOf(...choices: unknown[]): Check {
  return [(value) => choices.includes(value), choices.map(describeValue).join(" or ")];
}

export function isListOf([test, expected]: Check): Check {
  return [(value) => Array.isArray(value) && value.every(test), `an array, each ${expected}`];
}

export function isAnyOf(...checks: Check[]): Check {
  return [(value) => checks.some(([test]) => test(value)), checks.map((c) => c[1]).join(", or ")];
}

/** Describes a value briefly. Object contents are omitted because they can contain passwords. */
export function describeValue(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value.slice(0, 40));
  if (typeof value === "function") return "a function";
  if (Array.isArray(value)) return "an array";
  return typeof value === "object" && value !== null ? "an object" : String(value);
}

/** Describes a thrown value. */
export function describeError(error: unknown): string {
  return error instanceof Error ? String(error) : describeValue(error);
}

export function checkValue(name: string, value: unknown, [test, expected]: Check): void {
  if (!test(value))
    throw new ConfigError(`${name} must be ${expected}, got ${describeValue(value)}`);
}

/** Rejects unknown options and wrong types. `undefined` selects an option's default. */
export function checkOptions<T extends object>(options: T, checks: Record<keyof T, Check>): void {
  if (typeof options !== "object" || options === null || Array.isArray(options)) {
    const actual = typeof options === "string" ? "a string" : describeValue(options);
    throw new ConfigError(`options must be an object, got ${actual}`);
  }
  for (const name in options) {
    if (!Object.hasOwn(checks, name)) {
      const known = Object.keys(checks).join(", ");
      throw new ConfigError(`unknown option ${describeValue(name)}: the options are ${known}`);
    }
    if (options[name] !== undefined) checkValue(name, options[name], checks[name]);
  }
}

function isCount(value: unknown): boolean {
  return Number.isInteger(value) && (value as number) >= 0;
}

export function checkCost(cost: unknown): number {
  if (isCount(cost)) return cost as number;
  const message = `cost must be a non-negative integer, got ${describeValue(cost)}`;
  throw new PacelineError("PACELINE_COST", message);
}

/** Converts a key or an event id to its string form. */
export function normalizeKey(key: unknown, parameter = "key"): string {
  if (typeof key === "bigint" || Number.isSafeInteger(key)) {
    return normalizeKey(String(key), parameter);
  }
  let reason: string;
  if (typeof key !== "string") {
    reason = `must be a string or an integer, got ${describeValue(key)}`;
  } else if (key.length > MAX_KEY_BYTES) {
    reason = `must be at most ${MAX_KEY_BYTES} bytes, got ${key.length} characters`;
  } else if (!key.isWellFormed()) {
    // UTF-8 encoding maps every lone surrogate to U+FFFD, which would merge distinct keys.
    reason = "must be valid Unicode, got a string with a lone surrogate";
  } else {
    return key;
  }
  throw new PacelineError("PACELINE_KEY", `${parameter} ${reason}`);
}
