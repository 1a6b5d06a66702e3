// Helpers for frameworks that have no adapter.

import { Decision } from "../decision.js";
import { checkOptions, checkValue, isString } from "../validation.js";
import { ClientKeyResolver } from "./client-key.js";
import {
  CLIENT_KEY_CHECKS,
  type ClientKeyOptions,
  HEADER_CHECKS,
  type HeaderOptions,
} from "./options.js";
import { HttpPolicy } from "./policy.js";

export type { ClientKeyOptions, Draft, TrustedProxies } from "./options.js";

/** The options of {@link buildHeaders}. */
export interface BuildHeadersOptions extends HeaderOptions {
  /** The policy's name in draft 8 and later. Default: `"default"`. */
  name?: string;
}

const BUILD_HEADERS_CHECKS = { ...HEADER_CHECKS, name: isString };
const MAX_CACHED_RESOLVERS = 100;

const resolvers = new Map<string, ClientKeyResolver>();
const policies = new Map<string, HttpPolicy>();

/**
 * Returns the default key of a request: the client's IPv4 address or IPv6 subnet, or `"unknown"`.
 * `peer` is the socket's remote address, and `forwardedFor` the `X-Forwarded-For` header.
 */
export function getClientKey(
  peer: string | null | undefined,
  forwardedFor?: string | readonly string[] | null,
  options: ClientKeyOptions = {},
): string {
  checkOptions(options, CLIENT_KEY_CHECKS);
  checkValue("peer", peer ?? "", isString);
  const header = Array.isArray(forwardedFor) ? forwardedFor.join() : (forwardedFor ?? undefined);
  checkValue("forwardedFor", header ?? "", [(value) => typeof value === "string", "a string"]);
  const cacheKey = JSON.stringify([options.trustedProxies, options.ipv6Subnet]);
  let resolver = resolvers.get(cacheKey);
  if (resolver === undefined) {
    if (resolvers.size === MAX_CACHED_RESOLVERS) resolvers.clear();
    resolver = new ClientKeyResolver(options);
    resolvers.set(cacheKey, resolver);
  }
  return resolver.getKey(peer ?? undefined, header as string | undefined);
}

/** Returns the response headers for `decision`, including `Retry-After` if it is a refusal. */
export function buildHeaders(
  decision: Decision,
  options: BuildHeadersOptions = {},
): Record<string, string> {
  checkValue("decision", decision, [(value) => value instanceof Decision, "a Decision"]);
  checkOptions(options, BUILD_HEADERS_CHECKS);
  const { legacyHeaders, ietf, name } = options;
  const cacheKey = `${legacyHeaders} ${ietf}`;
  const policy =
    policies.get(cacheKey) ?? new HttpPolicy({ legacyHeaders, ietf }, undefined, false);
  policies.set(cacheKey, policy);
  const headers: Record<string, string> = {};
  policy.applyDecision(decision, "", name, headers, Reflect.set);
  return headers;
}
