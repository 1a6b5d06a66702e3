// Runs the users' functions that the core has scheduled.

import { type CallbackRequest, takeCallbackRequest } from "../../native/index.js";
import { engine, notifyListeners } from "./engine.js";

/** Handles one request. It must not throw. */
export type Callback = (request: CallbackRequest) => void;

const callbacks = new Map<number, { deref(): Callback | undefined }>();
let lastId = 0;

/**
 * Returns the id under which the core can schedule `callback`. A weak callback lives only as long
 * as the caller retains it, so that it can refer to the owner of its native object.
 */
export function registerCallback(callback: Callback, { isWeak }: { isWeak: boolean }): number {
  callbacks.set(++lastId, isWeak ? new WeakRef(callback) : { deref: () => callback });
  notifyListeners.add(runCallbacks);
  return lastId;
}

/** Runs the callbacks that are due. They can overwrite the call buffer. */
export function runCallbacks(): void {
  while (callbacks.size > 0) {
    const request = takeCallbackRequest(engine);
    if (request === null) return;
    if (request.isDropped) callbacks.delete(request.id);
    else callbacks.get(request.id)?.deref()?.(request);
  }
}
