import { confirmCharges, Operation, PermitHolder, rememberLimit } from "../../native/index.js";
import { type Decision, Decisions } from "../decision.js";
import { ConfigError, translateErrors } from "../errors.js";
import { createAdapterLimiter, Limiter, pickLimiterOptions } from "../limiter.js";
import { runCallbacks } from "../runtime/callbacks.js";
import { engine, readReply } from "../runtime/engine.js";
import { noop } from "../runtime/promises.js";
import type { HttpOptions } from "./options.js";
import type { HttpPolicy } from "./policy.js";

/**
 * How an adapter identifies the limiters that have no `name`.
 * @internal
 */
export interface LimiterDefaults {
  /** Identifies the adapter among the workers of a pool. */
  identity: string | undefined;
  /** The name on an explicit shared store. Without it, such a store requires the `name` option. */
  name?: string;
  /** The limit of a request for which the `limit` function returns nothing. */
  baseLimit?: string;
  /** Without `baseLimit`: the limit for inspecting a key whose requests this process has not seen. */
  initialLimit?: string;
}

/**
 * The arguments of one request's charge.
 * @internal
 */
export interface RequestClaim {
  /** One key for each limiter. */
  readonly keys: readonly string[];
  readonly cost: number;
  readonly limit: string | undefined;
  /** Set by {@link LimiterSet.chargeRequest} if the request holds a slot of a `concurrent` rule. */
  permit: PermitHolder | undefined;
}

/** A limiter needs a limit of its own even if every request overrides it. */
const PLACEHOLDER_LIMIT = "1/s";

/**
 * Describes the limit in `options` for a pool identity.
 * @internal
 */
export function describeLimit({ limit, limits }: HttpOptions<never, never>): string {
  if (limits !== undefined) return limits.map(([limiter]) => limiter.limit).join(" & ");
  if (limit instanceof Limiter) return limit.limit;
  return typeof limit === "string" ? limit : "dynamic";
}

/** @internal */
export function createLimiters(
  options: HttpOptions<never, never>,
  defaults: LimiterDefaults,
): Limiter[] {
  const { limit, limits, key } = options;
  if (limit === undefined && !limits?.length) {
    throw new ConfigError('limit is required, such as limit: "100/minute"');
  }
  if (limits !== undefined && (limit ?? key) !== undefined) {
    throw new ConfigError("limits cannot be combined with limit or key");
  }
  const { identity, baseLimit, initialLimit = PLACEHOLDER_LIMIT } = defaults;
  const existing = limits?.map(([limiter]) => limiter) ?? (limit instanceof Limiter && [limit]);
  const limiterOptions = pickLimiterOptions(options, existing !== false);
  if (existing !== false) {
    return existing.map((limiter, index) =>
      createAdapterLimiter(limiter, {}, identity && `${identity} [${index}]`),
    );
  }
  const { store } = limiterOptions;
  if (typeof store === "object" && store.isShared) {
    limiterOptions.name ??= defaults.name;
    if (limiterOptions.name === undefined) {
      throw new ConfigError(
        `name is required on the store ${store}, to identify this limiter's usage across ` +
          'processes and deployments: add an option such as name: "api"',
      );
    }
  }
  const text = typeof limit === "string" ? limit : (baseLimit ?? initialLimit);
  const limiter = createAdapterLimiter(text, limiterOptions, identity);
  limiter.label = defaults.name;
  return [limiter];
}

/**
 * The limiters of one adapter, which are charged all or none.
 * @internal
 */
export class LimiterSet {
  readonly limiters: readonly Limiter[];
  readonly #policy: HttpPolicy;
  /** Whether a block may start only on confirmed charges. See {@link confirmCharge}. */
  readonly #defersBlock: boolean;
  readonly #hasLimitFunction: boolean;
  readonly #needsFullCharge: boolean;

  constructor(limiters: readonly Limiter[], policy: HttpPolicy, hasLimitFunction: boolean) {
    this.limiters = limiters;
    this.#policy = policy;
    this.#defersBlock = limiters.some((limiter) => policy.defersBlock(limiter));
    this.#hasLimitFunction = hasLimitFunction;
    this.#needsFullCharge = limiters.length > 1 || policy.needsFullCharge(limiters[0]);
  }

  /** False if no request can hold a permit. */
  get mayHoldPermits(): boolean {
    return this.#needsFullCharge || this.#hasLimitFunction;
  }

  chargeRequest(claim: RequestClaim): Decision | Promise<Decision> {
    const { limiters } = this;
    const { keys, cost, limit } = claim;
    if (this.#hasLimitFunction) {
      translateErrors(() => rememberLimit(engine, limiters[0].handle, keys[0], limit));
    }
    const needsFullCharge =
      limit === undefined
        ? this.#needsFullCharge
        : this.#policy.needsFullCharge(limiters[0], limit);
    if (!needsFullCharge) {
      const options = limit === undefined ? undefined : { limit };
      return limiters[0].decide(Operation.Attempt, keys[0], cost, options);
    }
    const holder = new PermitHolder();
    this.#policy.startCharge(this.#listHandles(keys), cost, limit, holder);
    const readDecision = (): Decision => {
      if (holder.isHeld()) claim.permit = holder;
      const decisions = new Decisions(limiters.map((each, index) => [each, keys[index], cost]));
      return limiters.length === 1 ? decisions.parts[0] : decisions;
    };
    try {
      return readReply(readDecision);
    } finally {
      runCallbacks();
    }
  }

  /** Records that an admitted request has ended and stays charged. */
  async confirmCharge({ keys, cost, limit }: RequestClaim): Promise<void> {
    if (!this.#defersBlock) return;
    translateErrors(() => confirmCharges(engine, this.#listHandles(keys), cost, limit));
    await readReply(noop);
  }

  #listHandles(keys: readonly string[]): [number, string][] {
    return this.limiters.map(({ handle }, index) => [handle, keys[index]]);
  }
}
