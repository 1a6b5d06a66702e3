import { types } from "node:util";
import { Operation } from "../native/index.js";
import { type Decision, RateLimited } from "./decision.js";
import { ConfigError } from "./errors.js";
import {
  createLimiter,
  LIMITER_CHECKS,
  Limiter,
  type LimiterOptions,
  pickLimiterOptions,
} from "./limiter.js";
import { type Permit, requestPermit } from "./permit.js";
import { deriveIdentity } from "./pool.js";
import { type Awaitable, andThen, isPromise, toPromise } from "./runtime/promises.js";
import { openStore } from "./store.js";
import {
  checkCost,
  checkOptions,
  checkValue,
  isAnyOf,
  isDuration,
  isFunction,
  isNonNegativeInteger,
  isOneOf,
  isPriority,
  type Key,
  normalizeKey,
} from "./validation.js";

/** The options of {@link rateLimit}. Those of a limiter apply when it is given limit text. */
export interface WrapOptions<Args extends unknown[], OnLimit> extends LimiterOptions {
  /** Computes the key from the call's arguments. Default: one budget for all calls. */
  key?: (...args: Args) => Awaitable<Key>;
  /** The cost, or a function that computes it from the call's arguments. Default: 1. */
  cost?: number | ((...args: Args) => Awaitable<number>);
  /**
   * What a refused call does: `"raise"` (the default) rejects with `RateLimited`, `"wait"` waits
   * in the queue, `"drop"` returns `undefined`, and a function is called instead.
   */
  onLimit?: OnLimit;
  /** The longest that `"wait"` waits. */
  timeoutMs?: number;
  /** The priority with which `"wait"` waits. Default: 0. */
  priority?: number;
}

/** A rate-limited function. */
export type Limited<This, Args extends unknown[], Result> = ((
  this: This,
  ...args: Args
) => Promise<Awaited<Result>>) & {
  /** The limiter that counts its calls. */
  readonly limiter: Limiter;
};

type Callable = (...args: unknown[]) => unknown;

const WRAP_CHECKS = {
  ...LIMITER_CHECKS,
  key: isFunction,
  cost: isAnyOf(isNonNegativeInteger, isFunction),
  onLimit: isAnyOf(isOneOf("raise", "wait", "drop"), isFunction),
  timeoutMs: isDuration,
  priority: isPriority,
};

/** Rate-limits `fn`. The result takes the same arguments and always returns a promise. */
export function rateLimit<This, Args extends unknown[], Result>(
  limit: string | Limiter,
  fn: (this: This, ...args: Args) => Result,
  options?: WrapOptions<NoInfer<Args>, "raise" | "wait">,
): Limited<This, Args, Result>;
/** Rate-limits `fn`. Refused calls return `undefined`. */
export function rateLimit<This, Args extends unknown[], Result>(
  limit: string | Limiter,
  fn: (this: This, ...args: Args) => Result,
  options: WrapOptions<NoInfer<Args>, "drop">,
): Limited<This, Args, Result | undefined>;
/** Rate-limits `fn`. Refused calls go to the `onLimit` function. */
export function rateLimit<This, Args extends unknown[], Result, Fallback>(
  limit: string | Limiter,
  fn: (this: This, ...args: Args) => Result,
  options: WrapOptions<NoInfer<Args>, (this: NoInfer<This>, ...args: NoInfer<Args>) => Fallback>,
): Limited<This, Args, Result | Fallback>;
export function rateLimit(
  limit: string | Limiter,
  fn: Callable,
  options: WrapOptions<unknown[], string | Callable> = {},
): Limited<unknown, unknown[], unknown> {
  checkValue("fn", fn, isFunction);
  checkOptions(options, WRAP_CHECKS);
  const { key, cost = 1, onLimit = "raise", timeoutMs, priority } = options;
  for (const [name, value] of Object.entries({ timeoutMs, priority })) {
    if (value !== undefined && onLimit !== "wait") {
      throw new ConfigError(`${name} applies only with onLimit: "wait"`);
    }
  }
  const limiter = resolveLimiter(limit, fn, options);
  const wait = onLimit === "wait" ? { timeoutMs, priority } : undefined;
  const operation = wait ? Operation.Acquire : Operation.Attempt;

  function handleRefusal(self: unknown, args: unknown[], decision: Decision): unknown {
    if (typeof onLimit === "function") return onLimit.apply(self, args);
    if (onLimit === "drop") return undefined;
    throw new RateLimited(decision);
  }

  function callIfAdmitted(self: unknown, args: unknown[], key: string, cost: number): unknown {
    if (limiter.hasConcurrencyRule) {
      return andThen(requestPermit([limiter, key, cost], wait), (permit) =>
        permit.decision.allowed
          ? callWithPermit(() => fn.apply(self, args), permit)
          : handleRefusal(self, args, permit.decision),
      );
    }
    return andThen(limiter.decide(operation, key, cost, wait), (decision) =>
      decision.allowed ? fn.apply(self, args) : handleRefusal(self, args, decision),
    );
  }

  function limited(this: unknown, ...args: unknown[]): Promise<unknown> {
    return toPromise(() =>
      andThen(key ? key.apply(this, args) : "", (resolvedKey) =>
        andThen(typeof cost === "number" ? cost : cost.apply(this, args), (resolvedCost) =>
          callIfAdmitted(this, args, normalizeKey(resolvedKey), checkCost(resolvedCost)),
        ),
      ),
    );
  }

  const properties = { name: { value: fn.name }, length: { value: fn.length } };
  return Object.assign(Object.defineProperties(limited, properties), { limiter });
}

/** Holds `permit` until the result of `call` settles or, if it is a generator, until that ends. */
async function callWithPermit(call: () => unknown, permit: Permit): Promise<unknown> {
  let result: unknown;
  try {
    result = await call();
    return result;
  } finally {
    if (types.isGeneratorObject(result)) releaseWhenDone(result, permit);
    else permit.release();
  }
}

/** Replaces the methods, since a delegating generator never runs `finally` if it is not started. */
function releaseWhenDone(generator: Generator, permit: Permit): void {
  const onResult = (result: IteratorResult<unknown>): IteratorResult<unknown> => {
    if (result.done) permit.release();
    return result;
  };
  const onError = (error: unknown): never => {
    permit.release();
    throw error;
  };
  for (const name of ["next", "return", "throw"] as const) {
    const resume = (generator[name] as (value: unknown) => Awaitable<IteratorResult<unknown>>).bind(
      generator,
    );
    const value = (argument: unknown): unknown => {
      try {
        const result = resume(argument);
        return isPromise(result) ? result.then(onResult, onError) : onResult(result);
      } catch (error) {
        return onError(error);
      }
    };
    Object.defineProperty(generator, name, { value, configurable: true, writable: true });
  }
}

function resolveLimiter(limit: string | Limiter, fn: Callable, options: LimiterOptions): Limiter {
  const limiterOptions = pickLimiterOptions(options, limit instanceof Limiter);
  if (limit instanceof Limiter) return limit;
  const store = openStore(limiterOptions.store);
  if (store?.isShared && limiterOptions.name === undefined) {
    // A function does not know its module, so its own name is not unique on the store.
    const example = JSON.stringify(fn.name || "send-email");
    throw new ConfigError(
      `name is required on the shared store ${store}: pass one that no other limiter on it ` +
        `uses, such as name: ${example}`,
    );
  }
  const limiter = createLimiter(limit, limiterOptions, (description, owner) =>
    deriveIdentity(owner, `${description} of ${fn.name || "a function"}`, rateLimit),
  );
  limiter.label = fn.name || undefined;
  return limiter;
}
