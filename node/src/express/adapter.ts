// Uses only `node:http` members unless Express's are present, so it also serves plain servers.

import type { Request, Response } from "express";
import type { Adapter } from "../http/adapter.js";
import { ResponseTracker } from "../http/node-response.js";
import { createClientKeyFunction } from "./address.js";
import { trackRouteHandlers } from "./handler-tracking.js";
import type { Options } from "./options.js";
import { createStateSetter, getProperty, getRequestState } from "./property.js";

function setResponseHeader(response: Response, name: string, value: string): void {
  try {
    getProperty(response, "setHeader").call(response, name, value);
  } catch (error) {
    if (!response.headersSent) throw error;
  }
}

/** @internal */
export function createExpressAdapter(
  options: Pick<Options, "trustedProxies" | "ipv6Subnet" | "requestPropertyName">,
): Adapter<Request, Response> {
  return {
    usesLowerCaseHeaders: false,
    getClientKey: createClientKeyFunction(options),
    getPath: (request) => getProperty(request, "originalUrl") ?? request.url ?? "",
    getMethod: (request) => request.method ?? "GET",
    getRequestHeaderNames: (request) => Object.keys(request.headers ?? {}),
    // Express's router sets `next` on the requests that it dispatches.
    hasUniqueIdentity: (request) => request.next !== undefined,
    getState: getRequestState,
    setState: createStateSetter(options.requestPropertyName ?? "rateLimit"),
    getResponseHeader: (response, name) => response.getHeader?.(name),
    setResponseHeader,
    observeResponse(request, response, observer) {
      ResponseTracker.observe(response, observer);
      if (observer.releasePermit !== undefined) trackRouteHandlers(request);
    },
  };
}
