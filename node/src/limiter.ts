import { inspect } from "node:util";
import * as native from "../native/index.js";
import { Operation, Slot, Status } from "../native/index.js";
import { Decision, readWaitError } from "./decision.js";
import { ConfigError, translateErrors } from "./errors.js";
import { type HeaderSource, isStatus, toHeaderList } from "./header-list.js";
import { type LimitFor, LimitLookup, lookupDispatcher } from "./limit-lookup.js";
import { type Permit, requestPermit } from "./permit.js";
import { deriveIdentity, markAsShared } from "./pool.js";
import { numericSlots as importedSlots } from "./runtime/call-buffer.js";
import { type Callback, registerCallback, runCallbacks } from "./runtime/callbacks.js";
import { engine, readError, readFlag, readReply } from "./runtime/engine.js";
import { watchGarbageCollection } from "./runtime/garbage-collection.js";
import { logCallbackError } from "./runtime/log.js";
import { type Awaitable, noop, toPromise } from "./runtime/promises.js";
import { isStore, openStore, resolveStore, type Store } from "./store.js";
import type { ListKeysOptions, Usage } from "./usage.js";
import {
  type Check,
  checkCost,
  checkOptions,
  checkValue,
  isAnyOf,
  isBoolean,
  isCheckedLater,
  isDuration,
  isFunction,
  isNonNegativeInteger,
  isString,
  type Key,
  normalizeKey,
} from "./validation.js";
import { WAIT_CHECKS, type WaitOptions } from "./wait-options.js";

/** The options of a {@link Limiter}. */
export interface LimiterOptions {
  /** Limiters with one name share usage. Required on a shared memory, file or Redis store. */
  name?: string;
  /** Where usage is kept. Default: memory, shared among the workers of a pool. */
  store?: Store | string;
  /** Blocks a key for this long when it is first refused. */
  blockForMs?: number;
  /** What to do while the store is failing. Default: `"raise"`. */
  onStoreError?: "raise" | "local" | "allow" | "deny";
  /** Takes permits from Redis in blocks and spends them locally. */
  lease?: boolean;
  /** Looks up each key's own limit. */
  limitFor?: LimitFor;
  /** How long a result of `limitFor` is cached. Default: 60000. */
  limitTtlMs?: number;
  /** How long `limitFor` may take before the last valid result, or the default, is used. */
  limitTimeoutMs?: number;
  /** Refuses at once a call that would wait behind this many others on its key. */
  maxWaiting?: number;
  /** How soon the `concurrent` slots of a killed process are freed. Default: 10000. */
  permitTtlMs?: number;
  /** Called for each refusal. An exception in it is logged. */
  onRefusal?: (key: string, decision: Decision) => unknown;
}

/** The options of one call. */
export interface CallOptions {
  /** How many permits to take. Default: 1. */
  cost?: number;
  /** Limit text that replaces the limiter's for this call. */
  limit?: string;
}

/** The options of {@link Limiter.run}. */
export interface RunOptions extends CallOptions, WaitOptions {
  /** The key to charge. Default: `""`. */
  key?: Key;
}

/** The options of {@link Limiter.pace}. */
export interface PaceOptions<T> extends WaitOptions {
  /** The cost of each item, or a function that computes it. Default: 1. */
  cost?: number | ((item: T) => number);
}

/** One limiter's counters in this process. */
export interface Stats {
  /** Calls admitted. */
  allowed: number;
  /** Calls refused. */
  refused: number;
  /** Calls that `onStoreError` decided. */
  degraded: number;
  /** Calls that failed with a `StoreError`. */
  errors: number;
  /** Calls that are waiting now. */
  waiting: number;
}

/** @internal */
export const LIMITER_CHECKS: Record<keyof LimiterOptions, Check> = {
  name: isString,
  store: isStore,
  blockForMs: isDuration,
  onStoreError: isString,
  lease: isBoolean,
  limitFor: isFunction,
  limitTtlMs: isDuration,
  limitTimeoutMs: isDuration,
  maxWaiting: isNonNegativeInteger,
  permitTtlMs: isDuration,
  onRefusal: isFunction,
};
/** @internal */
export const isLimitText: Check = [isString[0], 'short text such as "100/minute"'];
const CALL_CHECKS = { cost: isCheckedLater, limit: isLimitText };
const ACQUIRE_CHECKS = { ...CALL_CHECKS, ...WAIT_CHECKS };
const RUN_CHECKS = { ...ACQUIRE_CHECKS, key: isCheckedLater };
const PACE_CHECKS = { ...WAIT_CHECKS, cost: isAnyOf(isNonNegativeInteger, isFunction) };
const isIterable: Check = [
  (value) => Symbol.iterator in Object(value) || Symbol.asyncIterator in Object(value),
  "an iterable or an async iterable",
];

// A local constant lets V8 compile the array's address into the hot path.
const numericSlots = importedSlots;
const { MAX_KEY_BYTES } = native;
const decide = native.createDecideFunction(engine);

/**
 * Creates a limiter's native half and returns its handle. The constructor takes one in place of
 * limit text from callers that choose the pool identity or use a policy.
 * @internal
 */
export class LimiterFactory {
  constructor(
    readonly create: (
      owner: Limiter,
      settings: native.LimiterSettings,
      store: native.NativeStore | undefined,
      dispatcher: native.LookupDispatcher | undefined,
    ) => number,
  ) {}

  /** `identify` returns the pool identity of an unnamed limiter on the default store. */
  static fromText(limit: string, identify: Identify): LimiterFactory {
    checkValue("limit", limit, isLimitText);
    return new LimiterFactory((owner, settings, givenStore, dispatcher) => {
      const store = givenStore ?? resolveStore(undefined);
      if (settings.name === undefined && store === undefined) {
        settings.poolIdentity = identify(`limiter "${limit}"`, owner);
      }
      return native.createLimiter(engine, owner, limit, settings, store, dispatcher);
    });
  }
}

type Identify = (description: string, owner: Limiter) => string | undefined;

function createRefusalCallback(onRefusal: NonNullable<LimiterOptions["onRefusal"]>): Callback {
  return ({ key = "" }) => {
    toPromise(() => onRefusal(key, new Decision())).catch((error) =>
      logCallbackError("onRefusal", error),
    );
  };
}

function getValidatedCost(
  options: CallOptions | undefined,
  checks: Record<keyof CallOptions, Check>,
): number {
  if (options === undefined) return 1;
  checkOptions(options, checks);
  return options.cost === undefined ? 1 : checkCost(options.cost);
}

/** Counts calls by key and keeps them within a limit. Most callers want {@link tryAcquire}. */
export class Limiter {
  /** The name under which usage is shared. */
  readonly name: string | undefined;
  /** @internal */
  readonly handle: number;
  /**
   * Whether calls must take a permit.
   * @internal
   */
  readonly hasConcurrencyRule: boolean;
  /**
   * Describes an unnamed limiter in metrics, such as its route.
   * @internal
   */
  label: string | undefined;
  readonly #isLocal: boolean;
  readonly #refusalCallback: Callback | undefined;
  readonly #lookup: LimitLookup | undefined;

  /** Takes limit text such as `"10/s; 1000/day"`. */
  constructor(limit: string, options?: LimiterOptions);
  /** @internal */
  constructor(factory: LimiterFactory, options?: LimiterOptions);
  constructor(limit: string | LimiterFactory, options: LimiterOptions = {}) {
    const factory =
      limit instanceof LimiterFactory
        ? limit
        : LimiterFactory.fromText(limit, (description) =>
            deriveIdentity(this, description, Limiter),
          );
    checkOptions(options, LIMITER_CHECKS);
    const store = openStore(options.store)?.native;
    const callback = options.onRefusal && createRefusalCallback(options.onRefusal);
    const refusalCallbackId = callback && registerCallback(callback, { isWeak: true });
    const dispatcher = options.limitFor && lookupDispatcher;
    this.handle = translateErrors(() =>
      factory.create(this, { ...options, refusalCallbackId }, store, dispatcher),
    );
    watchGarbageCollection();
    const { name, isLocal, hasConcurrencyRule } = native.describeLimiter(engine, this.handle);
    this.hasConcurrencyRule = hasConcurrencyRule;
    this.#refusalCallback = callback;
    this.name = name;
    this.#isLocal = isLocal;
    this.#lookup = options.limitFor && new LimitLookup(this.handle, options.limitFor);
  }

  /** The limit, as canonical text. */
  get limit(): string {
    return native.describeLimiter(engine, this.handle).limit;
  }

  /** Charges the key or refuses it, without waiting for permits. */
  attempt(key: Key = "", options?: CallOptions): Promise<Decision> {
    return toPromise(() =>
      this.decide(Operation.Attempt, key, getValidatedCost(options, CALL_CHECKS), options),
    );
  }

  /** Like {@link attempt}, but returns only whether the call was admitted. */
  tryAcquire(key: Key = "", options?: CallOptions): Promise<boolean> {
    return toPromise(() => {
      this.#startCall(
        Operation.Attempt,
        key,
        getValidatedCost(options, CALL_CHECKS),
        options?.limit,
      );
      return this.#finishCall(readReply(() => this.#wasAllowed()));
    });
  }

  /** {@link attempt} for memory and file stores, with no promise. */
  attemptSync(key: Key = "", options?: CallOptions): Decision {
    const cost = getValidatedCost(options, CALL_CHECKS);
    this.#decideSync(key, cost, options?.limit);
    return this.#finishCall(new Decision(this, key, cost));
  }

  /** {@link tryAcquire} for memory and file stores, with no promise. */
  tryAcquireSync(key: Key = "", options?: CallOptions): boolean {
    this.#decideSync(key, getValidatedCost(options, CALL_CHECKS), options?.limit);
    return this.#finishCall(this.#wasAllowed());
  }

  /** Waits in the key's queue until admitted. Rejects with `RateLimited` if that cannot happen in time. */
  acquire(key: Key = "", options?: CallOptions & WaitOptions): Promise<Decision> {
    return toPromise(() => {
      const cost = getValidatedCost(options, ACQUIRE_CHECKS);
      options?.signal?.throwIfAborted();
      return this.decide(Operation.Acquire, key, cost, options);
    });
  }

  /** Like {@link acquire}, and holds a slot of the `concurrent` rule, if any, until released. */
  acquirePermit(key: Key = "", options: CallOptions & WaitOptions = {}): Promise<Permit> {
    return toPromise(() => {
      const cost = getValidatedCost(options, ACQUIRE_CHECKS);
      options.signal?.throwIfAborted();
      return requestPermit([this, normalizeKey(key), cost, options.limit], options);
    });
  }

  /** Waits for a permit, calls `fn`, and releases the permit when its result settles. */
  async run<T>(fn: (permit: Permit) => Awaitable<T>, options: RunOptions = {}): Promise<T> {
    checkValue("fn", fn, isFunction);
    checkOptions(options, RUN_CHECKS);
    const { key, ...permitOptions } = options;
    const permit = await this.acquirePermit(key, permitOptions);
    try {
      return await fn(permit);
    } finally {
      permit.release();
    }
  }

  /** Yields each of `items` once {@link acquire} has admitted it. */
  async *pace<T>(
    items: Iterable<T> | AsyncIterable<T>,
    key: Key = "",
    options: PaceOptions<Awaited<T>> = {},
  ): AsyncGenerator<Awaited<T>, void, undefined> {
    checkValue("items", items, isIterable);
    checkOptions(options, PACE_CHECKS);
    const { cost = 1 } = options;
    for await (const item of items) {
      const itemCost = typeof cost === "number" ? cost : checkCost(cost(item));
      await this.acquire(key, { ...options, cost: itemCost });
      yield item;
    }
  }

  /** Returns whether the call would be admitted. Charges nothing. */
  peek(key: Key = "", options?: CallOptions): Promise<Decision> {
    return toPromise(() =>
      this.decide(Operation.Peek, key, getValidatedCost(options, CALL_CHECKS), options),
    );
  }

  /** Refuses the key in every process for `durationMs`. It never shortens a block. */
  block(key: Key | undefined, durationMs: number): Promise<void> {
    return toPromise(() => {
      checkValue("durationMs", durationMs, isDuration);
      native.block(engine, this.handle, normalizeKey(key === undefined ? "" : key), durationMs);
      return readReply(noop);
    });
  }

  /** Ends the key's block and keeps its usage. Returns whether it was blocked. */
  unblock(key: Key = ""): Promise<boolean> {
    return toPromise(() => {
      native.unblock(engine, this.handle, normalizeKey(key));
      return readReply(readFlag);
    });
  }

  /** Deletes the key's usage and any block. Returns whether it had either. */
  reset(key: Key = ""): Promise<boolean> {
    return toPromise(() => {
      native.reset(engine, this.handle, normalizeKey(key));
      return readReply(readFlag);
    });
  }

  /** Returns the key's usage of each rule, and its block. Charges nothing. */
  getUsage(key: Key = ""): Promise<Usage> {
    return toPromise(() => {
      native.getUsage(engine, this.handle, normalizeKey(key));
      return readReply(() => this.#readValue(native.takeUsage));
    });
  }

  /** Returns the keys that have usage or a block, the most used first. */
  listKeys(options: ListKeysOptions = {}): Promise<[key: string, usage: Usage][]> {
    return toPromise(() => {
      checkOptions(options, { limitedOnly: isBoolean, maxCount: isNonNegativeInteger });
      native.listKeys(engine, this.handle, options.limitedOnly ?? false, options.maxCount ?? 100);
      return readReply(() => this.#readValue(native.takeKeys));
    });
  }

  /**
   * Pauses the key as an upstream's response requests, by `Retry-After` or a remaining count of 0.
   * Returns the pause in milliseconds, or `undefined` if the response requests none.
   */
  applyResponse(key: Key, status: number, headers: HeaderSource): Promise<number | undefined> {
    return toPromise(() => {
      checkValue("status", status, isStatus);
      native.applyResponse(engine, this.handle, normalizeKey(key), status, toHeaderList(headers));
      return readReply(() => native.takePauseMs(engine) ?? undefined);
    });
  }

  /** Evicts the key's cached `limitFor` result, so that the next call looks it up again. */
  refresh(key: Key = ""): void {
    native.refresh(engine, this.handle, normalizeKey(key));
  }

  /** Returns this limiter's counters in this process. */
  stats(): Stats {
    return native.getStats(engine, this.handle);
  }

  /**
   * Returns synchronously if possible, so that adapters need no promise on a memory store.
   * @internal
   */
  decide(
    operation: Operation,
    key: Key,
    cost: number,
    options?: CallOptions & WaitOptions,
  ): Decision | Promise<Decision> {
    numericSlots[Slot.TimeoutMs] = options?.timeoutMs ?? Infinity;
    numericSlots[Slot.Priority] = options?.priority ?? 0;
    this.#startCall(operation, key, cost, options?.limit);
    if (numericSlots[Slot.Status] === Status.Done)
      return this.#finishCall(new Decision(this, key, cost));
    try {
      return readReply(() => new Decision(this, key, cost), options?.signal, readWaitError);
    } finally {
      this.#finishCall(undefined);
    }
  }

  /** @internal */
  [inspect.custom](): string {
    const { limit, name, store } = native.describeLimiter(engine, this.handle);
    return `Limiter ${inspect({ limit, name, store })}`;
  }

  #startCall(operation: Operation, key: Key, cost: number, limit: string | undefined): void {
    const keyString =
      typeof key === "string" && key.length <= MAX_KEY_BYTES ? key : normalizeKey(key);
    numericSlots[Slot.Operation] = operation;
    numericSlots[Slot.Limiter] = this.handle;
    numericSlots[Slot.Cost] = cost;
    numericSlots[Slot.HasLimit] = limit === undefined ? 0 : 1;
    decide(keyString, limit);
    // Throws the error that describes the key.
    if (numericSlots[Slot.Status] === Status.InvalidKey) normalizeKey(key);
  }

  /** Runs `onRefusal` once `result` has been read from the call buffer. */
  #finishCall<T>(result: T): T {
    if (this.#refusalCallback !== undefined) runCallbacks();
    return result;
  }

  /** A method, so that a pending call retains this limiter and its `limitFor`. */
  #readValue<T>(take: (engine: native.Engine) => T): T {
    return take(engine);
  }

  #wasAllowed(): boolean {
    return numericSlots[Slot.RetryAfterMs] === 0;
  }

  #decideSync(key: Key, cost: number, limit: string | undefined): void {
    const lookup = this.#lookup;
    if (!this.#isLocal || lookup?.isAsync) {
      const cause = this.#isLocal ? "an async limitFor" : "Redis";
      throw new ConfigError(`a Sync method cannot wait for ${cause}: await attempt or tryAcquire`);
    }
    if (lookup !== undefined) lookup.isBlocking = true;
    try {
      this.#startCall(Operation.AttemptSync, key, cost, limit);
    } finally {
      if (lookup !== undefined) lookup.isBlocking = false;
    }
    if (numericSlots[Slot.Status] !== Status.Done) throw readError();
  }
}

/** Returns every limiter of this thread that has not been garbage collected, adapters' too. */
export function listLimiters(): Limiter[] {
  return native.listLimiters(engine) as Limiter[];
}

/**
 * Creates a limiter whose pool identity, if it needs one, comes from `identify`.
 * @internal
 */
export function createLimiter(limit: string, options: LimiterOptions, identify: Identify): Limiter {
  return new Limiter(LimiterFactory.fromText(limit, identify), options);
}

/**
 * Returns a web adapter's limiter, which the workers of a pool share under `identity` unless it has
 * a name, a store or an identity already.
 * @internal
 */
export function createAdapterLimiter(
  limit: string | Limiter,
  options: LimiterOptions,
  identity: string | undefined,
): Limiter {
  if (!(limit instanceof Limiter)) return createLimiter(limit, options, () => identity);
  if (identity !== undefined) {
    native.setPoolIdentity(engine, limit.handle, identity);
    markAsShared(limit);
  }
  return limit;
}

/** @internal */
export const isLimiter: Check = [(value) => value instanceof Limiter, "a Limiter"];

/**
 * Picks a limiter's options from an adapter's. They are rejected if the user passed a `Limiter`.
 * @internal
 */
export function pickLimiterOptions(options: LimiterOptions, hasLimiter: boolean): LimiterOptions {
  const entries = Object.entries(options).filter(
    ([name, value]) => name in LIMITER_CHECKS && value !== undefined,
  );
  if (hasLimiter && entries.length > 0) {
    throw new ConfigError(
      `${entries[0][0]} cannot be combined with an existing Limiter: pass it to new Limiter`,
    );
  }
  return { ...Object.fromEntries(entries), store: openStore(options.store) };
}
