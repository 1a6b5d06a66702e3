// Converts native replies to values and promises. Replies that are ready arrive in one batch.

import timers from "node:timers";
import { Engine, installLogSink, Slot, Status } from "../../native/index.js";
import { translateErrors } from "../errors.js";
import { numericSlots, stringBytes } from "./call-buffer.js";

// Captured now, so that fake timers in a test cannot stall the dispatch.
const { setImmediate } = timers;

interface PendingCall<T> {
  keepsLoopAlive: boolean;
  readValue: () => T;
  readFailure: () => unknown;
  resolve: (value: T) => void;
  reject: (error: unknown) => void;
}

// Indexed by call id. A Map's discarded tables retain finished calls, which costs 30% throughput.
const pendingCalls: (PendingCall<never> | undefined)[] = [];
/** The pending calls that keep the event loop alive. */
let pendingCount = 0;
let isDispatching = false;

/** Called after each batch of replies. */
export const notifyListeners = new Set<() => void>();

// Bun and Deno export libuv's symbols but implement only some, so they use the core's I/O thread.
const hasLibuv = !("bun" in process.versions || "deno" in process.versions);
const asyncResource = { hasRef: () => pendingCount > 0 };

export const engine = new Engine(
  numericSlots,
  stringBytes,
  dispatchReplies,
  asyncResource,
  hasLibuv,
);
installLogSink();
const loadNextReply = engine.createNextReplyFunction();

function takePendingCall(callId: number): PendingCall<never> {
  const call = pendingCalls[callId] as PendingCall<never>;
  pendingCalls[callId] = undefined;
  if (call.keepsLoopAlive) pendingCount--;
  return call;
}

function dispatchReplies(): void {
  isDispatching = true;
  if (engine.pollTasks()) setImmediate(dispatchReplies);
  for (loadNextReply(); numericSlots[Slot.Status] !== Status.Empty; loadNextReply()) {
    const call = takePendingCall(numericSlots[Slot.CallId]);
    if (numericSlots[Slot.Status] === Status.Done) call.resolve(call.readValue());
    else call.reject(call.readFailure());
  }
  isDispatching = false;
  if (pendingCount === 0) engine.unrefEventLoop();
  for (const listener of notifyListeners) listener();
}

/** Returns the error of the latest reply. */
export function readError(): unknown {
  try {
    return translateErrors(() => engine.throwError());
  } catch (error) {
    return error;
  }
}

/**
 * Returns the result of the preceding native call. `readValue` or `readFailure` reads it from the
 * call buffer, now or when it completes. A pending call retains whatever `readValue` refers to.
 */
export function readReply<T>(
  readValue: () => T,
  signal?: AbortSignal,
  readFailure: () => unknown = readError,
): T | Promise<T> {
  const status = numericSlots[Slot.Status];
  if (status === Status.Done) return readValue();
  if (status === Status.Failed) throw readFailure();
  const callId = numericSlots[Slot.CallId];
  return new Promise<T>((resolve, reject) => {
    const call = { keepsLoopAlive: true, readValue, readFailure, resolve, reject };
    pendingCalls[callId] = call as unknown as PendingCall<never>;
    pendingCount++;
    if (signal !== undefined) cancelOnAbort(callId, call, signal);
  });
}

/** Like {@link readReply}, but the process can exit while the call is pending. */
export function readBackgroundReply<T>(readValue: () => T): T | Promise<T> {
  const result = readReply(readValue);
  if (numericSlots[Slot.Status] === Status.Pending) {
    (pendingCalls[numericSlots[Slot.CallId]] as PendingCall<never>).keepsLoopAlive = false;
    if (--pendingCount === 0) engine.unrefEventLoop();
  }
  return result;
}

/** Returns the boolean of the latest reply. */
export function readFlag(): boolean {
  return numericSlots[Slot.Flag] !== 0;
}

// One listener per signal: Node warns above ten listeners, and removes each in linear time.
const callIdsBySignal = new WeakMap<AbortSignal, Set<number>>();

function cancelOnAbort<T>(callId: number, call: PendingCall<T>, signal: AbortSignal): void {
  const callIds = callIdsBySignal.get(signal) ?? listenForAbort(signal);
  callIds.add(callId);
  const withCleanup =
    <V>(settle: (value: V) => void) =>
    (value: V): void => {
      callIds.delete(callId);
      settle(value);
    };
  call.resolve = withCleanup(call.resolve);
  call.reject = withCleanup(call.reject);
  if (signal.aborted) cancelCalls(callIds, signal.reason);
}

function listenForAbort(signal: AbortSignal): Set<number> {
  const callIds = new Set<number>();
  callIdsBySignal.set(signal, callIds);
  signal.addEventListener("abort", () => cancelCalls(callIds, signal.reason), { once: true });
  return callIds;
}

function cancelCalls(callIds: Set<number>, reason: unknown): void {
  // A user callback can abort during a batch in which one of these calls has already completed.
  if (isDispatching) {
    queueMicrotask(() => cancelCalls(callIds, reason));
    return;
  }
  // Last first: cancelling the head of a wait queue would wake each of its successors in turn.
  for (const callId of [...callIds].reverse()) {
    engine.cancelCall(callId);
    takePendingCall(callId).reject(reason);
  }
  if (pendingCount === 0) engine.unrefEventLoop();
}
