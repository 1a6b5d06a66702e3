// Observes the end of a `node:http` or `node:http2` response, for `count` and for permits.

import type { ServerResponse } from "node:http";
import type { ResponseHead, ResponseObserver } from "./adapter.js";

// A callback-style handler does not signal that it has finished unless it ends the response. After
// a disconnect it is presumed finished when it has written nothing for one of these durations.
const STREAMING_IDLE_TIMEOUT_MS = 1000;
const UNANSWERED_TIMEOUT_MS = 60_000;

const trackers = new WeakMap<ServerResponse, ResponseTracker>();

function isClosed(response: ServerResponse): boolean {
  const { stream } = response as { stream?: { destroyed: boolean } };
  return response.destroyed || stream?.destroyed === true;
}

/** @internal */
export class ResponseTracker {
  /** Set if the framework ends the response after every handler, so that no timeout is needed. */
  isEndedByFramework = false;
  readonly #response: ServerResponse;
  readonly #outcomeCallbacks: NonNullable<ResponseObserver["recordOutcome"]>[] = [];
  readonly #releaseCallbacks: NonNullable<ResponseObserver["releasePermit"]>[] = [];
  readonly #pendingHandlers = new Set<Promise<unknown>>();
  #handlerCount = 0;
  #isLastHandlerAsync = false;
  #isEndCalled: boolean;
  #isClosed: boolean;
  #isPiped = false;
  #idleTimer: NodeJS.Timeout | undefined;

  /** Returns the tracker of `response`, if a limiter observes it. */
  static find(response: ServerResponse): ResponseTracker | undefined {
    return trackers.get(response);
  }

  static observe(response: ServerResponse, observer: ResponseObserver): ResponseTracker {
    const tracker = trackers.get(response) ?? new ResponseTracker(response);
    tracker.#addObserver(observer);
    return tracker;
  }

  private constructor(response: ServerResponse) {
    trackers.set(response, this);
    this.#response = response;
    this.#isEndCalled = response.writableEnded;
    this.#isClosed = isClosed(response);
    const { end, write } = response;
    response.end = ((...args: unknown[]) => {
      this.#isEndCalled = true;
      this.#reportOutcome();
      const result = Reflect.apply(end, response, args);
      this.#releaseIfComplete();
      return result;
    }) as ServerResponse["end"];
    response.write = (...args: unknown[]) => {
      this.#idleTimer?.refresh();
      return Reflect.apply(write, response, args);
    };
    const onClose = (): void => {
      this.#isClosed = true;
      this.#reportOutcome();
      this.#releaseIfComplete();
    };
    response.once("close", onClose).once("pipe", () => {
      this.#isPiped = true;
      this.#releaseIfComplete();
    });
    // A pipelined response that is still queued emits no event when the connection closes.
    if (response.socket === null && !this.#isClosed) {
      const { socket } = response.req;
      socket.once("close", onClose);
      response.once("socket", () => socket.off("close", onClose));
    }
    // `writeHead` makes its headers visible to `getHeader` only if `setHeader` was called before.
    if (!response.headersSent && response.getHeaderNames().length === 0) {
      response.setHeader("Retry-After", "");
      response.removeHeader("Retry-After");
    }
  }

  /** Calls a handler of the request. Permits are held until the promise that it returns settles. */
  runHandler<Result>(callHandler: () => Result): Result {
    const handlerIndex = ++this.#handlerCount;
    this.#isLastHandlerAsync = false;
    const result = callHandler();
    if (!(result instanceof Promise)) return result;
    if (handlerIndex === this.#handlerCount) this.#isLastHandlerAsync = true;
    this.#pendingHandlers.add(result);
    return result.finally(() => {
      this.#pendingHandlers.delete(result);
      this.#releaseIfComplete();
    }) as Result;
  }

  /** Stops waiting for handlers whose promises now only wait for the response. */
  detachHandlers(): void {
    this.#pendingHandlers.clear();
    this.#isLastHandlerAsync = false;
    this.#releaseIfComplete();
  }

  /** Reports a handler's exception, which is a failure whatever response follows it. */
  reportException(): void {
    for (const recordOutcome of this.#outcomeCallbacks.splice(0)) void recordOutcome(undefined);
  }

  #addObserver({ recordOutcome, releasePermit }: ResponseObserver): void {
    if (recordOutcome !== undefined) this.#outcomeCallbacks.push(recordOutcome);
    if (releasePermit !== undefined) this.#releaseCallbacks.push(releasePermit);
    if (!this.#isClosed && !this.#isEndCalled) return;
    this.#reportOutcome();
    // The request is still forwarded, and its handler has not started yet.
    setImmediate(() => this.#releaseIfComplete());
  }

  #reportOutcome(): void {
    const response = this.#response;
    const head: ResponseHead | undefined = this.#isClosed
      ? undefined
      : {
          status: response.statusCode,
          contentType: response.getHeader("content-type")?.toString(),
        };
    for (const recordOutcome of this.#outcomeCallbacks.splice(0)) void recordOutcome(head);
  }

  #releaseIfComplete(): void {
    if (this.#releaseCallbacks.length === 0) return;
    clearTimeout(this.#idleTimer);
    this.#idleTimer = undefined;
    if (!this.#isClosed || this.#pendingHandlers.size > 0) return;
    const { headersSent, req: request } = this.#response;
    const isUpgrade = (request as { upgrade?: boolean }).upgrade === true;
    if (this.#isEndCalled || this.#isPiped || this.#isLastHandlerAsync || isUpgrade) {
      this.#releasePermits();
    } else if (headersSent || !this.isEndedByFramework) {
      const timeoutMs = headersSent ? STREAMING_IDLE_TIMEOUT_MS : UNANSWERED_TIMEOUT_MS;
      this.#idleTimer = setTimeout(() => this.#releasePermits(), timeoutMs).unref();
    }
  }

  #releasePermits(): void {
    for (const releasePermit of this.#releaseCallbacks.splice(0)) releasePermit();
  }
}
