// The client's address, according to Express's `trust proxy` setting.

import type { Request, Response } from "express";
import { ClientKeyResolver, UNKNOWN_CLIENT } from "../http/client-key.js";
import { CLIENT_KEY_CHECKS, type RequestCallback, type TrustedProxies } from "../http/options.js";
import { andThen } from "../runtime/promises.js";
import { checkValue, isString } from "../validation.js";
import type { Options } from "./options.js";
import { getProperty } from "./property.js";

type Subnet = number | false;

const DEFAULT_SUBNET = 56;

/** Caches the result of `create` for each of the 129 subnet sizes. */
function memoizeBySubnet<T>(create: (subnet: Subnet) => T): (subnet: Subnet) => T {
  const cache = new Map<Subnet, T>();
  return (subnet) => {
    if (!cache.has(subnet)) {
      checkValue("ipv6Subnet", subnet, CLIENT_KEY_CHECKS.ipv6Subnet);
      cache.set(subnet, create(subnet));
    }
    return cache.get(subnet) as T;
  };
}

function createKeyGetter(
  trustedProxies: TrustedProxies | undefined,
  ipv6Subnet: Subnet,
): (request: Request) => string {
  const resolver = new ClientKeyResolver({ trustedProxies, ipv6Subnet });
  const oneHopResolver = new ClientKeyResolver({ trustedProxies: 1, ipv6Subnet });
  return (request) => {
    // A mock may have only `ip`, and a plain `node:http` request has no `app`.
    const socket = getProperty(request, "socket");
    const peer = socket ? (socket.remoteAddress ?? getMockAddress(request)) : request.ip;
    const forwardedFor = getProperty(request, "headers")?.["x-forwarded-for"]?.toString();
    if (forwardedFor === undefined || trustedProxies !== undefined) {
      return resolver.getSocketKey(peer, forwardedFor);
    }
    // To Express, `true` means the leftmost address, which the client writes.
    const trustProxy = getProperty(request, "app")?.get("trust proxy");
    if (trustProxy === true || trustProxy === 1) return oneHopResolver.getKey(peer, forwardedFor);
    if (request.ips?.length > 0) return oneHopResolver.getKey(peer, request.ip);
    resolver.reportIgnoredForwarding();
    return resolver.getKey(peer);
  };
}

/** Express's inherited `ip` getter may return an address that the client wrote. */
function getMockAddress(request: Request): string | undefined {
  return Object.hasOwn(request, "ip") ? request.ip : undefined;
}

/** @internal */
export function createClientKeyFunction(
  options: Pick<Options, "trustedProxies" | "ipv6Subnet">,
): RequestCallback<Request, Response, string> {
  const { trustedProxies, ipv6Subnet = DEFAULT_SUBNET } = options;
  const getKeyGetter = memoizeBySubnet((subnet) => createKeyGetter(trustedProxies, subnet));
  if (typeof ipv6Subnet !== "function") return getKeyGetter(ipv6Subnet);
  const getDefaultKey = getKeyGetter(DEFAULT_SUBNET);
  return (request, response) => {
    const key = getDefaultKey(request);
    if (!key.includes(":")) return key;
    return andThen(ipv6Subnet(request, response), (subnet) => getKeyGetter(subnet)(request));
  };
}

const getDirectResolver = memoizeBySubnet((ipv6Subnet) => new ClientKeyResolver({ ipv6Subnet }));

/** Returns an IPv4 address as it is, and an IPv6 address as its subnet. Other text is unchanged. */
export function ipKeyGenerator(ip: string, ipv6Subnet: number | false = DEFAULT_SUBNET): string {
  checkValue("ip", ip, isString);
  const key = getDirectResolver(ipv6Subnet).getKey(ip);
  return key === UNKNOWN_CLIENT ? ip : key;
}
