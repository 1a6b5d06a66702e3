// The interface between the shared request handler and a framework.

import type { Decision } from "../decision.js";
import type { Awaitable } from "../runtime/promises.js";
import type { RequestState } from "./request-state.js";

/**
 * The response to send instead of forwarding a request. Its headers are already set.
 * @internal
 */
export interface Rejection {
  readonly status: number;
  readonly body: string;
  /** Present if the limit refused the request. */
  readonly decision?: Decision;
}

/**
 * The fields of a completed response that determine its outcome.
 * @internal
 */
export interface ResponseHead {
  readonly status: number;
  readonly contentType: string | undefined;
}

/**
 * Receives the end of an admitted request. Each callback is called once and never rejects.
 * @internal
 */
export interface ResponseObserver {
  /** Call before the last chunk is sent. `head` is absent after an exception or a disconnect. */
  readonly recordOutcome: ((head: ResponseHead | undefined) => Promise<void>) | undefined;
  /** Call when the handler has finished and the body has ended or been abandoned. */
  readonly releasePermit: (() => void) | undefined;
}

/**
 * Overrides the IETF fields of one response.
 * @internal
 */
export interface HeaderStyle {
  readonly policyName: string | undefined;
  readonly formatValue?: (name: string, value: string) => string;
}

/**
 * Reads requests, writes response headers and reports completion for one framework.
 * @internal
 */
export interface Adapter<Req, Res> {
  /** Whether the framework stores header names in lower case. */
  readonly usesLowerCaseHeaders: boolean;
  /** Whether this limiter's headers always replace those of earlier limiters. */
  readonly overwritesHeaders?: boolean;

  /** Returns the default key, or `undefined` if the client's address is unavailable. */
  getClientKey(request: Req, response: Res): Awaitable<string | undefined>;
  /** Returns the whole path. A query string may follow it. */
  getPath(request: Req): string;
  getMethod(request: Req): string;
  /** Returns the names of the request's headers, in lower case. */
  getRequestHeaderNames(request: Req): string[];
  /**
   * Whether a second call with the same `request` object is the same HTTP request, which is then
   * not charged again. It is false where callers may reuse the object, as with mocks.
   */
  hasUniqueIdentity(request: Req): boolean;

  /** Returns the state of the latest limiter that decided `request`. */
  getState(request: Req, response: Res): RequestState | undefined;
  setState(request: Req, response: Res, state: RequestState): void;

  getResponseHeader(response: Res, name: string): unknown;
  setResponseHeader(response: Res, name: string, value: string): void;
  getHeaderStyle?(request: Req, response: Res, state: RequestState): Awaitable<HeaderStyle>;
  observeResponse(request: Req, response: Res, observer: ResponseObserver): void;

  /** Returns the second argument of the app's callbacks. Default: `response`. */
  getCallbackArgument?(response: Res): unknown;
  /** Receives errors that occur after the response has ended. Default: Paceline's log. */
  logError?(error: unknown): void;
}
