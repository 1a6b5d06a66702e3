import { type NativeItem, Slot, settle } from "../native/index.js";
import { ConfigError, PacelineError, translateErrors } from "./errors.js";
import { numericSlots as importedSlots } from "./runtime/call-buffer.js";
import { engine, readError, readReply } from "./runtime/engine.js";
import { noop, toPromise } from "./runtime/promises.js";
import { checkCost, type Key, normalizeKey } from "./validation.js";

// A local constant lets V8 compile the array's address into the hot path.
const numericSlots = importedSlots;

/**
 * The JavaScript owner of a native limiter, which is freed when the owner is garbage collected.
 * @internal
 */
export interface LimiterHandle {
  readonly handle: number;
}

const MAX_CACHED_LIMITS = 10_000;
const limitTexts = new Map<number, string>();

/** Returns the text of the limit that overrode the limiter's own in the latest reply. */
function readChargedLimit(id: number): string {
  let text = limitTexts.get(id);
  if (text === undefined) {
    if (limitTexts.size === MAX_CACHED_LIMITS) limitTexts.clear();
    text = engine.getChargedLimit();
    limitTexts.set(id, text);
  }
  return text;
}

function readReceiptTail(length: number): number[] {
  const list: number[] = [];
  for (let index = 3; index < length; index++) list.push(numericSlots[Slot.List + index]);
  return list;
}

/**
 * The result of one call. With several rules it describes the refusing rule with the longest wait, or
 * else the rule with the least remaining.
 */
export class Decision {
  /** Whether the call was admitted (from `peek`: whether it would be). */
  readonly allowed: boolean = numericSlots[Slot.RetryAfterMs] === 0;
  /** The rule's count, or a bucket's burst. `Infinity` for `unlimited`. */
  readonly limit: number = numericSlots[Slot.Limit];
  /** Permits in use. */
  readonly used: number = numericSlots[Slot.Used];
  /** Permits that could be taken now. */
  readonly remaining: number = numericSlots[Slot.Remaining];
  /** How long until the same call passes: 0 if allowed, `Infinity` if it never can. */
  readonly retryAfterMs: number = numericSlots[Slot.RetryAfterMs];
  /** How long until nothing is used. */
  readonly resetAfterMs: number = numericSlots[Slot.ResetAfterMs];
  /** Whether the store failed and `onStoreError` made this decision. */
  readonly degraded: boolean = numericSlots[Slot.Degraded] !== 0;
  /** The length of the rule's window. A calendar month counts as 30 days and a year as 365. */
  readonly periodMs: number = numericSlots[Slot.PeriodMs];

  #receipt: Receipt | undefined;

  /**
   * Reads the latest reply. With `limiter`, `key` and `cost`, the decision can be settled.
   * @internal
   */
  constructor(limiter?: LimiterHandle, key: Key = "", cost = 0) {
    const length = numericSlots[Slot.ListLength];
    if (limiter === undefined || length === 0) return;
    const limitId = numericSlots[Slot.LimitId];
    this.#receipt = {
      limiter,
      key,
      cost,
      limit: limitId === 0 ? undefined : readChargedLimit(limitId),
      first: numericSlots[Slot.List],
      second: numericSlots[Slot.List + 1],
      third: numericSlots[Slot.List + 2],
      rest: length > 3 ? readReceiptTail(length) : undefined,
    };
  }

  /** Refunds the charge. It does nothing on a refusal, or after a `refund` or `settle`. */
  refund(): Promise<void> {
    return this.settle(0);
  }

  /** Corrects the charge to its `actual` cost. Any excess over the limit is carried forward as debt. */
  settle(actual: number): Promise<void> {
    return toPromise(() => {
      checkCost(actual);
      if (this.#receipt === undefined) return;
      const { limiter, key, cost, limit, first, second, third, rest = [] } = this.#receipt;
      const list = [first, second, third, ...rest];
      translateErrors(() =>
        settle(engine, limiter.handle, normalizeKey(key), cost, limit, list, actual),
      );
      this.#receipt = undefined;
      return readReply(noop);
    });
  }
}

/** Identifies a charge to the core. The three numbers of a single rule need no array. */
interface Receipt {
  limiter: LimiterHandle;
  key: Key;
  cost: number;
  limit: string | undefined;
  first: number;
  second: number;
  third: number;
  rest: number[] | undefined;
}

/**
 * One validated charge of a call on several limiters.
 * @internal
 */
export type CheckedItem = readonly [
  limiter: LimiterHandle,
  key: string,
  cost: number,
  limit?: string,
];

/** @internal */
export function toNativeItems(items: readonly CheckedItem[]): NativeItem[] {
  return items.map(([{ handle }, key, cost, limit]) => ({ handle, key, cost, limit }));
}

/**
 * Reads the decision of the next item of the latest reply.
 * @internal
 */
export function readNextPart([limiter, key, cost]: CheckedItem): Decision {
  engine.loadNextPart();
  return new Decision(limiter, key, cost);
}

/** The result of several items. Its own fields are those of the most restrictive item. */
export class Decisions extends Decision {
  /** One decision per item, each settled separately. */
  readonly parts: readonly Decision[];

  /** @internal */
  constructor(items: readonly CheckedItem[]) {
    super();
    this.parts = items.map(readNextPart);
  }

  /** Refunds every part that has not been refunded or settled. */
  override async refund(): Promise<void> {
    await Promise.all(this.parts.map((part) => part.refund()));
  }

  /** Always rejects, since items have costs of their own: settle one of {@link parts}. */
  override async settle(_actual: number): Promise<void> {
    throw new ConfigError("cannot settle several items with one cost: settle an element of parts");
  }
}

/** A waiting or wrapped call was refused. */
export class RateLimited extends PacelineError {
  override readonly name: string = "RateLimited";
  /** The refusal. */
  readonly decision: Decision;

  constructor(decision: Decision, message: string = describeRefusal(decision)) {
    super("PACELINE_RATE_LIMITED", message);
    this.decision = decision;
  }
}

function describeRefusal({ retryAfterMs, limit }: Decision): string {
  return retryAfterMs === Infinity
    ? `rate limited: cost exceeds the limit of ${limit}`
    : `rate limited: retry after ${retryAfterMs / 1000} s`;
}

/**
 * Returns the error of the latest reply to a waiting call, which can be a refusal.
 * @internal
 */
export function readWaitError(): unknown {
  const error = readError();
  const isRefusal = error instanceof PacelineError && error.code === "PACELINE_RATE_LIMITED";
  return isRefusal ? new RateLimited(new Decision(), error.message) : error;
}
