import type { IncomingMessage, ServerResponse } from "node:http";
import type { Context, MiddlewareHandler, Next } from "hono";
import type { Decision } from "../decision.js";
import { ConfigError } from "../errors.js";
import type { Adapter, Rejection } from "../http/adapter.js";
import { resolveClientKey } from "../http/callback-scope.js";
import {
  FETCH_CALL_ADAPTER,
  FetchCall,
  FetchExchange,
  ForwardedKeyResolver,
  getBunPeer,
  isResponse,
} from "../http/fetch-call.js";
import { RequestHandler } from "../http/handler.js";
import { describeLimit } from "../http/limiter-set.js";
import { type AdapterLimiters, HTTP_CHECKS, type HttpOptions } from "../http/options.js";
import type { RateLimitInfo } from "../http/request-state.js";
import { deriveAdapterIdentity } from "../pool.js";
import { type Awaitable, isPromise } from "../runtime/promises.js";
import { checkOptions, checkValue } from "../validation.js";

export type { RateLimitInfo } from "../http/request-state.js";

declare module "hono" {
  interface ContextVariableMap {
    /** The request's usage, once a limiter has counted it. */
    rateLimit: RateLimitInfo | undefined;
  }
}

/** The options of {@link rateLimit}. Callbacks receive Hono's context. */
export interface Options extends Omit<HttpOptions<Context, void>, "refusal"> {
  /** Returns the response to a refused request. The context's status is already 429. */
  refusal?: (context: Context, decision: Decision) => Awaitable<Response>;
}

const EXCHANGE = Symbol("paceline.exchange");
type LimitedContext = Context & { [EXCHANGE]?: FetchExchange };

/**
 * Returns the response of `@hono/node-server`, which merges its headers with the handler's. Setting
 * them there avoids building a `Headers` object, which costs more than the rest of the middleware.
 */
function getNodeResponse(call: FetchCall): ServerResponse | undefined {
  return (call.context as { outgoing?: ServerResponse } | undefined)?.outgoing;
}

function createAdapter(options: Options): Adapter<Context, FetchCall> {
  const resolver = new ForwardedKeyResolver(options);
  return {
    ...FETCH_CALL_ADAPTER,
    getClientKey(context) {
      const server = context.env?.server ?? context.env;
      const incoming: IncomingMessage | undefined = server?.incoming;
      if (incoming?.socket !== undefined) {
        const { socket, headers } = incoming;
        return resolver.getSocketKey(socket.remoteAddress, headers["x-forwarded-for"]);
      }
      const forwardedFor = context.req.header("x-forwarded-for");
      const peer = getBunPeer(server, context.req.raw);
      if (peer !== undefined) return resolver.getKey(peer, forwardedFor);
      if (resolver.trustsProxies) return resolver.getForwardedKey(forwardedFor);
      throw new ConfigError(
        "this server does not give Hono the client's address: set key or trustedProxies. " +
          'In a test, pass { incoming: { socket: { remoteAddress: "127.0.0.1" }, headers: {} } } ' +
          "as the third argument of app.request",
      );
    },
    getPath: (context) => context.req.path,
    getMethod: (context) => context.req.method,
    getRequestHeaderNames: (context) => Object.keys(context.req.header()),
    hasUniqueIdentity: () => true,
    getResponseHeader: (call, name) =>
      getNodeResponse(call)?.getHeader(name) ?? call.exchange.headers.get(name),
    setResponseHeader(call, name, value) {
      const response = getNodeResponse(call);
      if (response === undefined) call.exchange.headers.set(name, value);
      else if (!response.headersSent) response.setHeader(name, value);
    },
    getCallbackArgument: () => undefined,
    setState(context, call, state) {
      call.exchange.state = state;
      context.set("rateLimit", state.info);
    },
  };
}

function replaceResponse(context: Context, response: Response): void {
  if (response === context.res) return;
  // Assigning over an existing response would copy the new one again.
  context.res = undefined;
  context.res = response;
}

/** Creates middleware that limits requests, by default for each client address. */
export function rateLimit(options: Options): MiddlewareHandler & AdapterLimiters {
  checkOptions(options, HTTP_CHECKS);
  const { refusal } = options;
  const identity = deriveAdapterIdentity(`hono ${describeLimit(options)}`);
  const handler = new RequestHandler({ ...options, refusal: undefined }, createAdapter(options), {
    identity,
  });

  async function rejectRequest(
    context: Context,
    call: FetchCall,
    rejection: Rejection,
  ): Promise<void> {
    context.status(rejection.status as 429);
    if (rejection.decision === undefined || refusal === undefined) {
      context.res = context.text(rejection.body);
      return;
    }
    try {
      const response = await refusal(context, rejection.decision);
      checkValue("the result of refusal", response, isResponse);
      context.res = response;
    } catch (error) {
      // Hono copies the headers of `context.res` to the response of its error handler.
      call.copyHeaders(context.res.headers);
      throw error;
    }
  }

  async function rateLimit(context: LimitedContext, next: Next): Promise<void> {
    const outerExchange = context[EXCHANGE];
    const exchange = outerExchange ?? new FetchExchange();
    context[EXCHANGE] = exchange;
    const call = new FetchCall(exchange, context.env);
    try {
      const pending = handler.checkRequest(context, call);
      const rejection = isPromise(pending) ? await pending : pending;
      await (rejection === undefined ? next() : rejectRequest(context, call, rejection));
      if (exchange.headers.size > 0 && context.finalized && outerExchange === undefined) {
        replaceResponse(context, call.applyHeaders(context.res));
      }
      if (call.observer === undefined) return;
      if (context.error !== undefined || !context.finalized) await call.finalizeRequest(undefined);
      else replaceResponse(context, await call.observeBody(context.req.raw, context.res));
    } catch (error) {
      await call.finalizeRequest(undefined);
      throw error;
    }
  }

  const { limiters } = handler;
  return Object.assign(rateLimit, { limiter: limiters[0], limiters });
}

/** Returns the default key of a request, for use in a `key` function. */
export function getClientKey(context: Context): string | undefined {
  return resolveClientKey(context, (context as LimitedContext)[EXCHANGE]?.state, undefined);
}

export default rateLimit;
