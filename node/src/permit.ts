import * as native from "../native/index.js";
import {
  type CheckedItem,
  type Decision,
  Decisions,
  readNextPart,
  readWaitError,
  toNativeItems,
} from "./decision.js";
import { StoreError } from "./errors.js";
import { runCallbacks } from "./runtime/callbacks.js";
import { engine, readBackgroundReply, readFlag, readReply } from "./runtime/engine.js";
import { andThen } from "./runtime/promises.js";
import type { WaitOptions } from "./wait-options.js";

/**
 * Holds a slot of each `concurrent` rule until it is released. Declare it with `await using`, or
 * call {@link release} in a `finally` block.
 */
export class Permit<D extends Decision = Decision> implements Disposable, AsyncDisposable {
  /** The decision on the rate rules, which can be refunded or settled. */
  readonly decision: D;
  readonly #native: native.NativePermit;
  #signal: AbortSignal | undefined;

  /** @internal */
  constructor(decision: D) {
    this.decision = decision;
    this.#native = native.takePermit(engine);
  }

  /** Whether a slot expired before it could be renewed, so that another call may hold it. */
  get lost(): boolean {
    return this.#native.isLost();
  }

  /** Aborts, with a `StoreError`, when the permit is {@link lost}. */
  get signal(): AbortSignal {
    this.#signal ??= createLossSignal(this.#native);
    return this.#signal;
  }

  /** Frees the slots. It is idempotent, never throws, and leaves the rate charge in place. */
  release(): void {
    this.#native.release();
  }

  [Symbol.dispose](): void {
    this.release();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.release();
  }
}

function abortIfLost(controller: AbortController): (isLost: boolean) => void {
  return (isLost) => {
    if (!isLost) return;
    controller.abort(new StoreError("the permit is lost: it was not renewed within permitTtlMs"));
  };
}

/** The pending call does not refer to `permit`, so garbage collection can still release it. */
function createLossSignal(permit: native.NativePermit): AbortSignal {
  const controller = new AbortController();
  permit.waitUntilLost(engine);
  andThen(readBackgroundReply(readFlag), abortIfLost(controller));
  return controller.signal;
}

function startRequest<D extends Decision>(
  items: readonly CheckedItem[],
  wait: WaitOptions | undefined,
  readDecision: () => D,
): Permit<D> | Promise<Permit<D>> {
  const timeoutMs = wait && (wait.timeoutMs ?? Infinity);
  native.requestPermit(engine, toNativeItems(items), timeoutMs, wait?.priority ?? 0);
  try {
    return readReply(() => new Permit(readDecision()), wait?.signal, readWaitError);
  } finally {
    runCallbacks();
  }
}

/**
 * Requests a permit, synchronously if possible. Without `wait`, a refusal is not an error: it is a
 * permit that holds nothing, whose decision is not `allowed`.
 * @internal
 */
export function requestPermit(item: CheckedItem, wait?: WaitOptions): Permit | Promise<Permit> {
  return startRequest([item], wait, () => readNextPart(item));
}

/**
 * {@link requestPermit} for several items.
 * @internal
 */
export function requestBatchPermit(
  items: readonly CheckedItem[],
  wait?: WaitOptions,
): Permit<Decisions> | Promise<Permit<Decisions>> {
  return startRequest(items, wait, () => new Decisions(items));
}
