// Nest passes guards the request and response of its platform, so this reuses those adapters.

import type { ServerResponse } from "node:http";
import type { FastifyReply, FastifyRequest } from "fastify";
import { createExpressAdapter } from "../express/adapter.js";
import { createFastifyAdapter } from "../fastify/adapter.js";
import type { Adapter } from "../http/adapter.js";
import { ResponseTracker } from "../http/node-response.js";
import type { Options } from "./options.js";

/** @internal */
export type PlatformAdapter = Adapter<object, object>;

/** Nest does not register the plugin, so `request.rateLimit` is a plain property. */
function createUndecoratedFastifyAdapter(options: Options): Adapter<FastifyRequest, FastifyReply> {
  const adapter = createFastifyAdapter(options);
  return {
    ...adapter,
    setState(request, reply, state) {
      adapter.setState(request, reply, state);
      request.rateLimit = state.info;
    },
  };
}

/**
 * `isHttpRoute` is false for a GraphQL resolver, which one request may call many times.
 * @internal
 */
export function createPlatformAdapter(
  isFastify: boolean,
  isHttpRoute: boolean,
  options: Options,
): PlatformAdapter {
  const adapter = isFastify
    ? createUndecoratedFastifyAdapter(options)
    : createExpressAdapter(options);
  return {
    ...(adapter as PlatformAdapter),
    hasUniqueIdentity: () => isHttpRoute,
    observeResponse(_request, response, observer) {
      const raw = (isFastify ? (response as FastifyReply).raw : response) as ServerResponse;
      ResponseTracker.observe(raw, observer).isEndedByFramework = true;
    },
  };
}
