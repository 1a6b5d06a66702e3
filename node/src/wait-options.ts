import { type Check, isDuration, isPriority } from "./validation.js";

/** The options of a call that waits. */
export interface WaitOptions {
  /** The longest wait. The call fails at once if it cannot be met. Default: no limit. */
  timeoutMs?: number;
  /** Cancels the wait. The call then rejects with the signal's reason and is charged nothing. */
  signal?: AbortSignal;
  /** Among the waiters on a key, a higher priority is admitted first. Default: 0. */
  priority?: number;
}

/** @internal */
export const WAIT_CHECKS: Record<keyof WaitOptions, Check> = {
  timeoutMs: isDuration,
  priority: isPriority,
  signal: [(value) => value instanceof AbortSignal, "an AbortSignal"],
};
