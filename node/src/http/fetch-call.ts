// Shared by the adapters whose handlers return a Fetch `Response`: its headers can be set, and its
// body observed, only after the handler has run.

import { noop } from "../runtime/promises.js";
import type { Check } from "../validation.js";
import type { Rejection, ResponseHead, ResponseObserver } from "./adapter.js";
import { ClientKeyResolver, UNKNOWN_CLIENT } from "./client-key.js";
import type { ClientKeyOptions } from "./options.js";
import { REJECTION_CONTENT_TYPE } from "./policy.js";
import type { RequestState } from "./request-state.js";

/** A body of one chunk completes even if nothing reads it, as in a test that checks only a status. */
const READ_AHEAD_CHUNKS = 2;

/**
 * The data that stacked limiters share for one request.
 * @internal
 */
export class FetchExchange {
  state: RequestState | undefined = undefined;
  readonly headers = new Map<string, string>();
  /** The request handlers that are running. Calling one of them again starts a new exchange. */
  readonly activeHandlers: object[] = [];
}

/**
 * One limiter's handling of one request.
 * @internal
 */
export class FetchCall {
  observer: ResponseObserver | undefined = undefined;
  /** Once set, the second argument of the app's callbacks. */
  response: Response | undefined = undefined;

  constructor(
    readonly exchange: FetchExchange,
    /** The handler's second argument. */
    readonly context: unknown,
  ) {}

  /** Copies the pending headers to `headers`. A `Retry-After` that the app set is kept. */
  copyHeaders(headers: Headers): void {
    for (const [name, value] of this.exchange.headers) {
      if (name !== "retry-after" || !headers.has(name)) headers.set(name, value);
    }
  }

  /** Returns `response` with the pending headers, copying it if its headers are immutable. */
  applyHeaders(response: Response): Response {
    // Neither an upgrade nor a network error can be copied.
    if (response.status < 200) return response;
    try {
      this.copyHeaders(response.headers);
      return response;
    } catch {
      const copy = new Response(response.body, response);
      this.copyHeaders(copy.headers);
      return copy;
    }
  }

  /** Reports the end of the request. `head` is absent after an exception or a disconnect. */
  async finalizeRequest(head: ResponseHead | undefined): Promise<void> {
    const { observer } = this;
    this.observer = undefined;
    observer?.releasePermit?.();
    await observer?.recordOutcome?.(head);
  }

  /** Returns a response that calls {@link finalizeRequest} before its body ends. */
  async observeBody(request: Request, response: Response): Promise<Response> {
    const { signal } = request;
    const contentType = response.headers.get("content-type") ?? undefined;
    const head = { status: response.status, contentType };
    if (response.body === null || request.method === "HEAD" || signal.aborted) {
      await this.finalizeRequest(signal.aborted ? undefined : head);
      return response;
    }
    const reader = response.body.getReader();
    const finalize = (result?: ResponseHead): Promise<void> => {
      signal.removeEventListener("abort", onAbort);
      return this.finalizeRequest(result);
    };
    const cancel = (reason: unknown): Promise<void> => {
      // An async generator completes its cancellation only at its next `yield`, which may not come.
      void finalize();
      return reader.cancel(reason);
    };
    // A server that drops the response of a disconnected client does not cancel its body.
    const onAbort = (): void => void cancel(signal.reason).catch(noop);
    signal.addEventListener("abort", onAbort);
    const pull = async (controller: ReadableStreamDefaultController): Promise<void> => {
      const { done, value } = await reader.read().catch(async (error) => {
        await finalize();
        throw error;
      });
      if (!done) return controller.enqueue(value);
      await finalize(head);
      controller.close();
    };
    const body = new ReadableStream({ pull, cancel }, { highWaterMark: READ_AHEAD_CHUNKS });
    return new Response(body, response);
  }
}

/**
 * The members of an adapter that depend only on a {@link FetchCall}.
 * @internal
 */
export const FETCH_CALL_ADAPTER = {
  usesLowerCaseHeaders: true,
  getState: (_request: unknown, call: FetchCall): RequestState | undefined => call.exchange.state,
  getResponseHeader: (call: FetchCall, name: string): unknown => call.exchange.headers.get(name),
  setResponseHeader(call: FetchCall, name: string, value: string): void {
    call.exchange.headers.set(name, value);
  },
  observeResponse(_request: unknown, call: FetchCall, observer: ResponseObserver): void {
    call.observer = observer;
  },
  getCallbackArgument: (call: FetchCall): unknown => call.response ?? call.context,
};

/**
 * Servers replace the global `Response` class, so this does not use `instanceof`.
 * @internal
 */
export const isResponse: Check = [
  (value) => typeof (value as Response | null | undefined)?.arrayBuffer === "function",
  "a Response",
];

/** @internal */
export function createRejectionResponse({ status, body }: Rejection): Response {
  return new Response(body, { status, headers: { "content-type": REJECTION_CONTENT_TYPE } });
}

/**
 * Returns the peer's address if `server` is the argument that `Bun.serve` passes to its handler.
 * @internal
 */
export function getBunPeer(server: unknown, request: Request): string | undefined {
  type BunServer = { requestIP?(request: Request): { address: string } | null };
  return (server as BunServer | undefined)?.requestIP?.(request)?.address;
}

/**
 * Computes default keys where the peer's address may be unavailable.
 * @internal
 */
export class ForwardedKeyResolver extends ClientKeyResolver {
  /** Whether `X-Forwarded-For` can identify a client without the peer's address. */
  readonly trustsProxies: boolean;
  readonly #trustsRanges: boolean;

  constructor(options: ClientKeyOptions) {
    super(options);
    const { trustedProxies = 0 } = options;
    this.#trustsRanges = typeof trustedProxies !== "number";
    this.trustsProxies =
      (typeof trustedProxies === "number" ? trustedProxies : trustedProxies.length) > 0;
  }

  /** Returns `undefined` instead of a key that unidentified clients would share. */
  getForwardedKey(forwardedFor: string | null | undefined): string | undefined {
    if (!this.trustsProxies || !forwardedFor) return undefined;
    // Ranges are matched from the peer, so the nearest entry is used as the peer.
    const start = forwardedFor.lastIndexOf(",") + 1;
    const key = this.#trustsRanges
      ? this.getKey(
          forwardedFor.slice(start),
          start === 0 ? undefined : forwardedFor.slice(0, start - 1),
        )
      : this.getKey(undefined, forwardedFor);
    return key === UNKNOWN_CLIENT ? undefined : key;
  }
}
