// Lets `getClientKey(request)` use the proxy settings of the limiter that is calling back.

import { ConfigError } from "../errors.js";
import { isPromise } from "../runtime/promises.js";
import type { RequestState, StateOwner } from "./request-state.js";

let activeOwner: StateOwner | undefined;
let activeResponse: unknown;
/** For asynchronous callbacks, which outlive the two variables above. */
const scopesByRequest = new WeakMap<object, readonly [owner: StateOwner, response: unknown]>();

/**
 * Calls `callback(request, argument)` on behalf of `owner`.
 * @internal
 */
export function callWithOwner<Req>(
  owner: StateOwner,
  callback: (request: Req, argument: never) => unknown,
  request: Req,
  response: unknown,
  argument: unknown,
): unknown {
  const outerOwner = activeOwner;
  const outerResponse = activeResponse;
  activeOwner = owner;
  activeResponse = response;
  try {
    const result = callback(request, argument as never);
    if (isPromise(result)) scopesByRequest.set(request as object, [owner, response]);
    return result;
  } finally {
    activeOwner = outerOwner;
    activeResponse = outerResponse;
  }
}

/**
 * Returns the default key of `request` under the limiter that is calling back, or else under the
 * one that produced `state`.
 * @internal
 */
export function resolveClientKey(
  request: object,
  state: RequestState | undefined,
  stateResponse: unknown,
): string | undefined {
  const [owner, response] =
    activeOwner !== undefined
      ? [activeOwner, activeResponse]
      : (scopesByRequest.get(request) ?? [state?.owner, stateResponse]);
  if (owner === undefined) {
    throw new ConfigError(
      "getClientKey uses a limiter's trustedProxies: call it in one of the limiter's callbacks, " +
        "or after the limiter has run",
    );
  }
  const key = owner.getClientKey(request as never, response as never);
  if (isPromise(key)) throw new ConfigError("getClientKey requires a synchronous ipv6Subnet");
  return key as string | undefined;
}
