import { type IncomingMessage, ServerResponse } from "node:http";
import type { Duplex } from "node:stream";
import type { RequestHandler as Middleware, NextFunction, Request, Response } from "express";
import type { Decision } from "../decision.js";
import type { Rejection } from "../http/adapter.js";
import { resolveClientKey } from "../http/callback-scope.js";
import { type CheckResult, RequestHandler, toError } from "../http/handler.js";
import { describeLimit } from "../http/limiter-set.js";
import type { AdapterLimiters } from "../http/options.js";
import { describeError, INTERNAL_ERROR, REJECTION_CONTENT_TYPE } from "../http/policy.js";
import type { RateLimitInfo } from "../http/request-state.js";
import { deriveAdapterIdentity } from "../pool.js";
import { logWarning } from "../runtime/log.js";
import { type Awaitable, andThen, isPromise, noop } from "../runtime/promises.js";
import type { Key } from "../validation.js";
import { createExpressAdapter } from "./adapter.js";
import { createHeaderStyleGetter } from "./headers.js";
import {
  applyDefaults,
  formatFixedWindow,
  type Options,
  type OptionsUsed,
  toHttpOptions,
} from "./options.js";
import { getProperty, getRequestState } from "./property.js";
import { checkUpgrade } from "./upgrade.js";

export type { RateLimitInfo } from "../http/request-state.js";
export { ipKeyGenerator } from "./address.js";
export type {
  Options,
  OptionsUsed,
  RateLimitExceededEventHandler,
  ValueDeterminingMiddleware,
} from "./options.js";

declare global {
  namespace Express {
    interface Request {
      /** The request's usage, once a limiter has counted it. */
      rateLimit?: RateLimitInfo;
    }
  }
}

/** A second, for `windowMs`. */
export const SECOND = 1000;
/** A minute, for `windowMs`. */
export const MINUTE = 60 * SECOND;
/** An hour, for `windowMs`. */
export const HOUR = 60 * MINUTE;
/** A day, for `windowMs`. */
export const DAY = 24 * HOUR;

/** A request whose usage can be read under any `requestPropertyName`. */
export type AugmentedRequest = Request & { [propertyName: string]: RateLimitInfo };

/** A key's usage, as {@link RateLimitRequestHandler.getKey} returns it. */
export interface ClientRateLimitInfo {
  /** The permits in use. */
  totalHits: number;
  /** When the usage returns to zero. */
  resetTime: Date;
}

/**
 * The middleware. All routes that use one instance share its budget. When its result has been
 * awaited, the request has been passed to `next` or answered.
 */
export interface RateLimitRequestHandler extends Middleware, AdapterLimiters {
  (
    request: IncomingMessage,
    response: ServerResponse,
    next: (error?: unknown) => unknown,
  ): void | Promise<void>;
  /** Deletes a key's usage from every limiter. */
  resetKey(key: Key): Promise<void>;
  /** Returns a key's usage in the first limiter that has any. */
  getKey(key: Key): Promise<ClientRateLimitInfo | undefined>;
  /** Limits an `upgrade` event. Resolves to false if the socket was answered and closed. */
  handleUpgrade(request: IncomingMessage, socket: Duplex): Promise<boolean>;
}

/** Creates middleware that limits requests, by default for each client address. */
export function rateLimit(options: Options = {}): RateLimitRequestHandler {
  const resolvedOptions = applyDefaults(options);
  const httpOptions = toHttpOptions(resolvedOptions);
  const { logger, limit, legacyHeaders } = resolvedOptions;
  const adapter = {
    ...createExpressAdapter(resolvedOptions),
    overwritesHeaders:
      typeof limit === "number" || options.windowMs !== undefined || options.max !== undefined,
    // With every header family disabled, express-rate-limit also omits Retry-After.
    ...(!legacyHeaders && httpOptions.ietf === undefined && { setResponseHeader: noop }),
    getHeaderStyle: createHeaderStyleGetter(resolvedOptions),
    logError:
      logger && ((error: unknown) => logger.error(error, "paceline: a request stays charged")),
  };
  const identity = deriveAdapterIdentity(`express ${describeLimit(httpOptions)}`);
  const handler = new RequestHandler(httpOptions, adapter, {
    identity,
    initialLimit: formatFixedWindow(1, resolvedOptions.windowMs),
  });
  const { limiters } = handler;

  function applyResult(
    result: CheckResult,
    request: Request,
    response: Response,
    next: NextFunction,
  ): void | Promise<void> {
    if (result === undefined) return void next();
    try {
      const sent = sendRejection(resolvedOptions, result, request, response, next);
      if (!isPromise(sent)) return;
      return Promise.resolve(sent).then(noop, (error) => forwardError(error, response, next));
    } catch (error) {
      forwardError(error, response, next);
    }
  }

  function rateLimit(
    request: Request,
    response: Response,
    next: NextFunction,
  ): void | Promise<void> {
    let result: CheckResult | Promise<CheckResult>;
    try {
      result = handler.checkRequest(request, response);
    } catch (error) {
      return forwardError(error, response, next);
    }
    if (!(result instanceof Promise)) return applyResult(result, request, response, next);
    return result.then(
      (resolved) => applyResult(resolved, request, response, next),
      (error) => forwardError(error, response, next),
    );
  }

  return Object.assign(rateLimit, {
    limiter: limiters[0],
    limiters,
    async resetKey(key: Key) {
      await Promise.all(limiters.map((limiter) => limiter.reset(key)));
    },
    async getKey(key: Key) {
      const decisions = await Promise.all(limiters.map((each) => each.peek(key, { cost: 0 })));
      const usage = decisions.find(({ used }) => used > 0);
      return (
        usage && { totalHits: usage.used, resetTime: new Date(Date.now() + usage.resetAfterMs) }
      );
    },
    handleUpgrade: (request: IncomingMessage, socket: Duplex) =>
      checkUpgrade(request, socket, async (response) => {
        try {
          const rejection = await handler.checkRequest(request as Request, response as Response);
          if (rejection === undefined) return true;
          sendText(response, rejection);
        } catch (error) {
          sendInternalError(error, response);
        }
        return false;
      }),
  }) as RateLimitRequestHandler;
}

export default rateLimit;

/** Returns the default key of a request, for use in a `key` function. */
export function getClientKey(request: IncomingMessage): string {
  return resolveClientKey(request, getRequestState(request), (request as Request).res) as string;
}

function sendText(response: ServerResponse, { status, body }: Rejection): void {
  if (!response.headersSent) {
    response.statusCode = status;
    response.setHeader("Content-Type", REJECTION_CONTENT_TYPE);
    response.end(body);
  } else if (!response.writableEnded) {
    response.end();
  }
}

function sendInternalError(error: unknown, response: ServerResponse): void {
  logWarning(`responding with 500 after an error: ${JSON.stringify(describeError(error))}`);
  sendText(response, INTERNAL_ERROR);
}

/** A `next` that cannot receive the error would run the handler, so the request is answered here. */
function forwardError(error: unknown, response: Response, next: NextFunction): void {
  const ignoresArguments =
    next.length === 0 && !/^[^)]*\.\.\.|\barguments\b|\[native code\]/.test(String(next));
  if (ignoresArguments && response instanceof ServerResponse) sendInternalError(error, response);
  else next(toError(error));
}

function sendRejection(
  options: OptionsUsed,
  rejection: Rejection,
  request: Request,
  response: Response,
  next: NextFunction,
): Awaitable<unknown> {
  const { decision } = rejection;
  if (decision === undefined) return sendText(response, rejection);
  const { retryAfter } = options;
  const pendingSeconds =
    typeof retryAfter === "function" ? retryAfter(request, response) : retryAfter;
  return andThen(pendingSeconds, (seconds) => {
    if (seconds !== undefined && !response.headersSent) {
      response.setHeader("Retry-After", String(seconds));
    }
    return sendRefusal(options, decision, request, response, next);
  });
}

function sendRefusal(
  options: OptionsUsed,
  decision: Decision,
  request: Request,
  response: Response,
  next: NextFunction,
): Awaitable<unknown> {
  const { handler, refusal, message, statusCode: status } = options;
  if (handler !== undefined) return handler(request, response, next, options);
  const isExpressResponse = getProperty(response, "send") !== undefined;
  if (isExpressResponse) response.status(status);
  else response.statusCode = status;
  if (refusal !== undefined) return refusal(request, response, decision);
  return andThen(typeof message === "function" ? message(request, response) : message, (body) => {
    if (response.writableEnded) return;
    if (isExpressResponse) response.send(body);
    else if (typeof body === "string") sendText(response, { status, body });
    else response.setHeader("Content-Type", "application/json").end(JSON.stringify(body));
  });
}
