// Charges several limiters all together or not at all.

import { decideAll } from "../native/index.js";
import { type CheckedItem, Decisions, readWaitError, toNativeItems } from "./decision.js";
import { Limiter } from "./limiter.js";
import { type Permit, requestBatchPermit } from "./permit.js";
import { runCallbacks } from "./runtime/callbacks.js";
import { engine, readReply } from "./runtime/engine.js";
import { toPromise } from "./runtime/promises.js";
import {
  type Check,
  checkCost,
  checkOptions,
  checkValue,
  isListOf,
  type Key,
  normalizeKey,
} from "./validation.js";
import { WAIT_CHECKS, type WaitOptions } from "./wait-options.js";

/** One charge among several. The cost defaults to 1. */
export type Item = readonly [limiter: Limiter, key: Key, cost?: number];

const isItems: Check = isListOf([
  (item) => Array.isArray(item) && item[0] instanceof Limiter && item.length <= 3,
  "[limiter, key, cost]",
]);

function checkItems(items: readonly Item[]): CheckedItem[] {
  checkValue("items", items, isItems);
  return items.map(([limiter, key, cost = 1]) => [limiter, normalizeKey(key), checkCost(cost)]);
}

function checkWaitOptions(options: WaitOptions): WaitOptions {
  checkOptions(options, WAIT_CHECKS);
  options.signal?.throwIfAborted();
  return options;
}

/** @internal */
export function decideBatch(
  items: readonly Item[],
  wait?: WaitOptions,
): Decisions | Promise<Decisions> {
  const checked = checkItems(items);
  const timeoutMs = wait && (wait.timeoutMs ?? Infinity);
  decideAll(engine, toNativeItems(checked), timeoutMs, wait?.priority ?? 0);
  try {
    return readReply(() => new Decisions(checked), wait?.signal, readWaitError);
  } finally {
    runCallbacks();
  }
}

/** Charges all items or none, without waiting for permits. They must be on one store. */
export function attemptAll(items: readonly Item[]): Promise<Decisions> {
  return toPromise(() => decideBatch(items));
}

/** Like {@link attemptAll}, but returns only whether the items were admitted. */
export async function tryAcquireAll(items: readonly Item[]): Promise<boolean> {
  return (await decideBatch(items)).allowed;
}

/** Waits in the queue of every key, until all items are admitted together. */
export function acquireAll(items: readonly Item[], options: WaitOptions = {}): Promise<Decisions> {
  return toPromise(() => decideBatch(items, checkWaitOptions(options)));
}

/** Like {@link acquireAll}, and holds a slot of each item's `concurrent` rule until released. */
export function acquirePermitAll(
  items: readonly Item[],
  options: WaitOptions = {},
): Promise<Permit<Decisions>> {
  return toPromise(() => requestBatchPermit(checkItems(items), checkWaitOptions(options)));
}
