import { getRequestState as getExpressState } from "../express/property.js";
import { getRequestState as getFastifyState } from "../fastify/adapter.js";
import { resolveClientKey } from "../http/callback-scope.js";

export type { RateLimitInfo } from "../http/request-state.js";
export { RateLimitGuard } from "./guard.js";
export { type AsyncOptions, type GuardOptions, PacelineModule } from "./module.js";
export { type Options, RateLimit, SkipRateLimit } from "./options.js";
export { PacelineService } from "./service.js";

/** Returns the default key of an Express or Fastify request, for use in a `key` function. */
export function getClientKey(request: object): string {
  const state = getExpressState(request) ?? getFastifyState(request);
  return resolveClientKey(request, state, undefined) as string;
}
