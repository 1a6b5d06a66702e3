import { type Check, checkValue, isObject, isString } from "./validation.js";

/** HTTP headers as `fetch`, `node:http` or another client presents them. */
export type HeaderSource =
  Iterable<readonly [name: string, value: unknown]> | { readonly [name: string]: unknown };

/** @internal */
export const isStatus: Check = [
  (value) => typeof value === "number" && /^[1-9]\d\d$/.test(String(value)),
  "an HTTP status from 100 to 999",
];

/**
 * Converts headers for the core. It omits missing values, and those too long to be valid.
 * @internal
 */
export function toHeaderList(headers: HeaderSource): [string, string][] {
  checkValue("headers", headers, isObject);
  const entries =
    Symbol.iterator in headers
      ? [...(headers as Iterable<[string, unknown]>)]
      : Object.entries(headers);
  return entries
    .filter(([, value]) => value != null)
    .map(([name, value]): [string, string] => [name, String(value)])
    .filter((entry) => entry.every(isString[0]));
}
