import { inspect } from "node:util";
import { NativeClock, NativeStore } from "../native/index.js";
import { type CredentialsProvider, registerCredentialsProvider } from "./credentials.js";
import { ConfigError, translateErrors } from "./errors.js";
import { engine } from "./runtime/engine.js";
import { jestSandboxId } from "./runtime/jest.js";
import {
  type Check,
  checkOptions,
  checkValue,
  isDuration,
  isFunction,
  isNonNegativeInteger,
  isString,
  isTime,
} from "./validation.js";

/** A clock for tests, which only `advance` moves. A waiting call advances it to its deadline. */
export class ManualClock {
  /** @internal */
  readonly native: NativeClock;

  /** Starts at a `Date`, or at Unix milliseconds. */
  constructor(start: Date | number = Date.now()) {
    checkValue("start", start, isTime);
    this.native = translateErrors(() => new NativeClock(+start));
  }

  /** Moves the clock. A negative step goes back. */
  advance(ms: number): void {
    checkValue("step", ms, [Number.isFinite, "a number of milliseconds"]);
    translateErrors(() => this.native.advance(ms));
  }

  /** The time in Unix milliseconds. */
  now(): number {
    return this.native.now();
  }
}

/** @internal */
export const isClock: Check = [(value) => value instanceof ManualClock, "a ManualClock"];

/** The options of a {@link Store}. */
export interface StoreOptions {
  /** The prefix of every stored key. Default: `"paceline"`. */
  prefix?: string;
  /** The longest that a call waits for the store. Default: 1000. */
  timeoutMs?: number;
  /** Replaces the real clock. */
  clock?: ManualClock;
  /** The maximum size of a memory, shared memory or file store. */
  maxBytes?: number;
  /** Called for each new Redis connection, for passwords that expire. It may be async. */
  credentials?: CredentialsProvider;
}

/** Where usage is kept. Every `store` option also accepts a URL. */
export class Store {
  /** @internal */
  readonly native: NativeStore;

  /** Takes `memory://`, `shm://`, `file://` or a Redis URL. It connects when first used. */
  constructor(url = "memory://", options: StoreOptions = {}) {
    // The message omits the value, which can contain a password.
    if (!isString[0](url)) throw new ConfigError(`url must be ${isString[1]}`);
    const checks = {
      prefix: isString,
      timeoutMs: isDuration,
      clock: isClock,
      maxBytes: isNonNegativeInteger,
      credentials: isFunction,
    };
    checkOptions(options, checks);
    const { timeoutMs, clock, maxBytes, credentials } = options;
    const callbackId = credentials && registerCredentialsProvider(credentials);
    const isSandboxed = jestSandboxId !== undefined && /^memory:/i.test(url);
    const prefix = isSandboxed ? `${jestSandboxId}${options.prefix ?? ""}` : options.prefix;
    this.native = translateErrors(
      () => new NativeStore(engine, url, prefix, timeoutMs, clock?.native, maxBytes, callbackId),
    );
  }

  /**
   * Whether other processes can use the store, so that its limiters require a `name`.
   * @internal
   */
  get isShared(): boolean {
    return this.native.isShared();
  }

  /** The URL, with any password redacted. */
  toString(): string {
    return this.native.getUrl();
  }

  /** @internal */
  [inspect.custom](): string {
    return `Store(${this})`;
  }
}

/** @internal */
export const isStore: Check = [
  (value) => typeof value === "string" || value instanceof Store,
  'a URL such as "redis://localhost:6379" or a paceline Store',
];

/** @internal */
export function openStore(store: Store | string | undefined): Store | undefined {
  return typeof store === "string" ? new Store(store) : store;
}

/**
 * Returns the native store for a `store` option, or `undefined` for the core's default.
 * @internal
 */
export function resolveStore(store: Store | string | undefined): NativeStore | undefined {
  return openStore(store ?? (jestSandboxId && "memory://"))?.native;
}
