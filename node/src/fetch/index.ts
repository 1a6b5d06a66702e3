import type { Decision } from "../decision.js";
import { ConfigError } from "../errors.js";
import type { Adapter } from "../http/adapter.js";
import { resolveClientKey } from "../http/callback-scope.js";
import {
  createRejectionResponse,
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
import { checkOptions, checkValue, isFunction } from "../validation.js";

export type { RateLimitInfo } from "../http/request-state.js";

/** The options of {@link withRateLimit}. Callbacks receive the handler's first two arguments. */
export interface Options<Req extends Request = Request, Context = unknown>
  extends Omit<HttpOptions<Req, Context>, "isSuccess" | "refusal"> {
  /** Classifies a response for `count`. It must not read the body. */
  isSuccess?: (request: Req, response: Response) => Awaitable<boolean>;
  /** Returns the response to a refused request. The rate limit headers are added to it. */
  refusal?: (request: Req, decision: Decision) => Awaitable<Response>;
}

/** The latest call of each request. */
const callsByRequest = new WeakMap<Request, FetchCall>();

function createAdapter(resolver: ForwardedKeyResolver): Adapter<Request, FetchCall> {
  return {
    ...FETCH_CALL_ADAPTER,
    getClientKey(request, call) {
      const forwardedFor = request.headers.get("x-forwarded-for") ?? undefined;
      const peer = getBunPeer(call.context, request);
      return peer ? resolver.getKey(peer, forwardedFor) : resolver.getForwardedKey(forwardedFor);
    },
    getPath: (request) => new URL(request.url).pathname,
    getMethod: (request) => request.method,
    getRequestHeaderNames: (request) => [...request.headers.keys()],
    hasUniqueIdentity: () => false,
    setState(_request, call, state) {
      call.exchange.state = state;
    },
  };
}

/**
 * Limits a function from `Request` to `Response`, such as a Next.js route handler or the `fetch` of
 * `Bun.serve`. A `Request` has no socket, so `options` must have `key` or `trustedProxies`.
 */
export function withRateLimit<
  Req extends Request,
  Rest extends unknown[],
  Result extends Response | undefined,
>(
  handler: (request: Req, ...rest: Rest) => Awaitable<Result>,
  options: Options<Req, Rest[0]>,
): ((request: Req, ...rest: Rest) => Promise<Result | Response>) & AdapterLimiters {
  checkValue("handler", handler, isFunction);
  checkOptions(options, HTTP_CHECKS);
  const { refusal, limits, key } = options;
  const resolver = new ForwardedKeyResolver(options);
  if (!resolver.trustsProxies && !(limits?.every((pair) => pair[1]) ?? key)) {
    throw new ConfigError(
      "a Fetch handler cannot see the client's address: set key to a function of the request, " +
        "or trustedProxies to the number of proxies that append to X-Forwarded-For",
    );
  }
  const identity = deriveAdapterIdentity(`fetch ${handler.name} ${describeLimit(options)}`);
  const requestHandler = new RequestHandler<Req, FetchCall>(
    { ...options, refusal: undefined },
    createAdapter(resolver),
    { identity },
  );

  async function handleRequest(this: unknown, request: Req, ...rest: Rest) {
    const outerExchange = callsByRequest.get(request)?.exchange;
    const outerHandlers = outerExchange?.activeHandlers;
    const isNested = outerHandlers?.length && !outerHandlers.includes(requestHandler);
    const exchange = isNested ? (outerExchange as FetchExchange) : new FetchExchange();
    const call = new FetchCall(exchange, rest[0]);
    callsByRequest.set(request, call);
    exchange.activeHandlers.push(requestHandler);
    try {
      const pending = requestHandler.checkRequest(request, call);
      const rejection = isPromise(pending) ? await pending : pending;
      if (rejection?.decision !== undefined && refusal !== undefined) {
        const response = await refusal(request, rejection.decision);
        checkValue("the result of refusal", response, isResponse);
        return call.applyHeaders(response);
      }
      if (rejection !== undefined) return call.applyHeaders(createRejectionResponse(rejection));
      const result = handler.call(this, request, ...rest);
      const response = isPromise(result) ? await result : result;
      if (response === undefined) {
        // Bun's handlers return nothing after a WebSocket upgrade.
        call.response = new Response();
        await call.finalizeRequest({ status: 101, contentType: undefined });
        return response;
      }
      const finalResponse = call.applyHeaders(response);
      if (call.observer === undefined) return finalResponse;
      call.response = finalResponse;
      return await call.observeBody(request, finalResponse);
    } catch (error) {
      await call.finalizeRequest(undefined);
      throw error;
    } finally {
      exchange.activeHandlers.pop();
    }
  }

  const { limiters } = requestHandler;
  return Object.assign(handleRequest, { limiter: limiters[0], limiters });
}

/** Returns the usage of the innermost limiter that counted `request`. */
export function getRateLimit(request: Request): RateLimitInfo | undefined {
  return callsByRequest.get(request)?.exchange.state?.info;
}

/** Returns the default key of `request`, or `undefined` if no trusted proxy forwarded an address. */
export function getClientKey(request: Request): string | undefined {
  const call = callsByRequest.get(request);
  return resolveClientKey(request, call?.exchange.state, call);
}
