import type { FastifyReply, FastifyRequest } from "fastify";
import { HTTP_CHECKS, type HttpOptions } from "../http/options.js";
import { type Check, isOneOf } from "../validation.js";

/** The hook in which requests are decided. */
export type HookName = "onRequest" | "preHandler";

/** The options of the plugin, and of a route's `config.rateLimit`. */
export interface Options extends HttpOptions<FastifyRequest, FastifyReply> {
  /** When to decide. `"preHandler"` runs after the body is parsed. Default: `"onRequest"`. */
  hook?: HookName;
}

/** @internal */
export const FASTIFY_CHECKS: Record<keyof Options, Check> = {
  ...HTTP_CHECKS,
  hook: isOneOf("onRequest", "preHandler"),
};
