// Calls users' `limitFor` functions for the core, which handles caching, timeouts and fallback.

import { types } from "node:util";
import { LookupDispatcher } from "../native/index.js";
import { type Awaitable, isPromise, noop } from "./runtime/promises.js";
import { describeError, describeValue, isString } from "./validation.js";

/** Returns a key's limit text, or `null` or `undefined` for the limiter's own limit. */
export type LimitFor = (key: string) => Awaitable<string | null | undefined>;

// Weak, because `limitFor` often refers to its limiter, which could then never be collected.
const lookupsByHandle = new Map<number, WeakRef<LimitLookup>>();

/** @internal */
export const lookupDispatcher = new LookupDispatcher((handle, key, lookupId) => {
  lookupsByHandle.get(handle)?.deref()?.runLookup(key, lookupId);
});

/**
 * One limiter's `limitFor`.
 * @internal
 */
export class LimitLookup {
  readonly #limitFor: LimitFor;
  /** Whether `limitFor` is known to return promises. */
  isAsync: boolean;
  /** Whether the current call blocks the thread, and so cannot await a promise. */
  isBlocking = false;

  constructor(handle: number, limitFor: LimitFor) {
    this.#limitFor = limitFor;
    this.isAsync = types.isAsyncFunction(limitFor);
    lookupsByHandle.set(handle, new WeakRef(this));
  }

  runLookup(key: string, lookupId: number): void {
    const sendError = (error: unknown): void =>
      lookupDispatcher.sendResponse(lookupId, undefined, describeError(error));
    const sendLimit = (limit: unknown): void => {
      if (limit == null || isString[0](limit)) {
        lookupDispatcher.sendResponse(lookupId, limit as string | null);
      } else {
        const actual = describeValue(limit);
        sendError(new TypeError(`limitFor must return limit text or null, got ${actual}`));
      }
    };
    try {
      const limit = this.#limitFor.call(undefined, key);
      if (!isPromise(limit)) {
        sendLimit(limit);
        return;
      }
      this.isAsync = true;
      if (!this.isBlocking) {
        limit.then(sendLimit, sendError);
        return;
      }
      // The lookup fails below, so a later rejection must not count as unhandled.
      limit.then(undefined, noop);
      throw new TypeError("a Sync method cannot wait for the promise that limitFor returned");
    } catch (error) {
      sendError(error);
    }
  }
}
