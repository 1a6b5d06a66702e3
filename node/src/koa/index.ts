import type { Context, Middleware, Next } from "koa";
import type { Decision } from "../decision.js";
import type { Adapter, Rejection } from "../http/adapter.js";
import { resolveClientKey } from "../http/callback-scope.js";
import { ClientKeyResolver } from "../http/client-key.js";
import { RequestHandler } from "../http/handler.js";
import { describeLimit } from "../http/limiter-set.js";
import { ResponseTracker } from "../http/node-response.js";
import { type AdapterLimiters, HTTP_CHECKS, type HttpOptions } from "../http/options.js";
import { HEADER_NAMES, REJECTION_CONTENT_TYPE } from "../http/policy.js";
import type { RateLimitInfo, RequestState } from "../http/request-state.js";
import { deriveAdapterIdentity } from "../pool.js";
import { checkOptions } from "../validation.js";

export type { RateLimitInfo } from "../http/request-state.js";

declare module "koa" {
  interface DefaultState {
    /** The request's usage, once a limiter has counted it. */
    rateLimit?: RateLimitInfo;
  }
}

/** The options of {@link rateLimit}. Callbacks receive Koa's context. */
export interface Options extends Omit<HttpOptions<Context, void>, "refusal"> {
  /** Sets the response to a refused request. Its status and headers are already set. */
  refusal?: (context: Context, decision: Decision) => unknown;
}

const STATE = Symbol("paceline.state");
type LimitedContext = Context & { [STATE]?: RequestState };

function createAdapter(options: Options): Adapter<LimitedContext, Context> {
  const resolver = new ClientKeyResolver(options);
  return {
    usesLowerCaseHeaders: false,
    getClientKey: ({ req: { socket, headers } }) =>
      resolver.getSocketKey(socket.remoteAddress, headers["x-forwarded-for"]),
    getPath: (context) => context.originalUrl,
    getMethod: (context) => context.method,
    getRequestHeaderNames: (context) => Object.keys(context.headers),
    hasUniqueIdentity: () => true,
    getState: (context) => context[STATE],
    setState(context, _response, state) {
      context[STATE] = state;
      context.state.rateLimit = state.info;
    },
    getResponseHeader: ({ res }, name) => res.getHeader(name),
    setResponseHeader({ res }, name, value) {
      if (!res.headersSent) res.setHeader(name, value);
    },
    observeResponse(context, _response, observer) {
      ResponseTracker.observe(context.res, observer);
    },
    getCallbackArgument: () => undefined,
  };
}

/** Koa's error handler removes every response header but those in `error.headers`. */
function attachHeaders(context: Context, error: unknown): void {
  if (typeof error !== "object" || error === null) return;
  const names = HEADER_NAMES.filter((name) => context.res.hasHeader(name));
  const headers = Object.fromEntries(names.map((name) => [name, context.res.getHeader(name)]));
  Reflect.set(error, "headers", { ...Reflect.get(error, "headers"), ...headers });
}

/** Creates middleware that limits requests, by default for each client address. */
export function rateLimit(options: Options): Middleware & AdapterLimiters {
  checkOptions(options, HTTP_CHECKS);
  const { refusal } = options;
  const identity = deriveAdapterIdentity(`koa ${describeLimit(options)}`);
  const handler = new RequestHandler({ ...options, refusal: undefined }, createAdapter(options), {
    identity,
  });

  async function rejectRequest(context: Context, rejection: Rejection): Promise<void> {
    context.status = rejection.status;
    if (rejection.decision !== undefined && refusal !== undefined) {
      await refusal(context, rejection.decision);
    } else {
      context.set("Content-Type", REJECTION_CONTENT_TYPE);
      context.body = rejection.body;
    }
  }

  async function continueRequest(context: Context, next: Next, rejection?: Rejection) {
    const tracker = ResponseTracker.find(context.res);
    try {
      if (rejection !== undefined) await rejectRequest(context, rejection);
      else await (tracker === undefined ? next() : tracker.runHandler(next));
    } catch (error) {
      tracker?.reportException();
      attachHeaders(context, error);
      throw error;
    }
  }

  function rateLimit(context: Context, next: Next): Promise<void> {
    const result = handler.checkRequest(context, context);
    return result instanceof Promise
      ? result.then((rejection) => continueRequest(context, next, rejection))
      : continueRequest(context, next, result);
  }

  const { limiters } = handler;
  return Object.assign(rateLimit, { limiter: limiters[0], limiters });
}

/** Returns the default key of a request, for use in a `key` function. */
export function getClientKey(context: Context): string {
  return resolveClientKey(context, (context as LimitedContext)[STATE], context) as string;
}

export default rateLimit;
