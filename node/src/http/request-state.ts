import type { Decision } from "../decision.js";

/** A request's usage of its limit. */
export class RateLimitInfo {
  /** See {@link Decision.limit}. */
  limit: number;
  /** See {@link Decision.used}. */
  used: number;
  /** See {@link Decision.remaining}. */
  remaining: number;
  /** When the usage returns to zero. */
  resetTime: Date;
  /** The request's key; with `limits`, the key of the limiter that the other fields describe. */
  key: string;
  readonly #decision: Decision;

  /** @internal */
  constructor(decision: Decision, key: string, decidedAtMs: number) {
    this.limit = decision.limit;
    this.used = decision.used;
    this.remaining = decision.remaining;
    this.resetTime = new Date(decidedAtMs + decision.resetAfterMs);
    this.key = key;
    this.#decision = decision;
  }

  /** The whole decision, which a handler can settle or refund. */
  get decision(): Decision {
    return this.#decision;
  }

  /** express-rate-limit's former name for `used`. */
  get current(): number {
    return this.used;
  }
}

/**
 * The request handler that made a decision.
 * @internal
 */
export interface StateOwner {
  /** Equal for handlers that charge the same counter. */
  readonly counterId: unknown;
  getClientKey(request: never, response: never): unknown;
}

/**
 * One limiter's decision on a request. Stacked limiters form a list through `previous`.
 * @internal
 */
export class RequestState {
  /** The decision that the response headers describe: this one, or an earlier one. */
  headerDecision: Decision;
  /** Express: the request property that exposes this state. */
  propertyName: string | undefined = undefined;
  readonly #decidedAtMs = Date.now();
  #info: RateLimitInfo | undefined;

  constructor(
    readonly owner: StateOwner,
    readonly decision: Decision,
    /** The key of the limiter that `decision` describes. */
    readonly key: string,
    /** The key of each of the owner's limiters. */
    readonly keys: readonly string[],
    readonly previous: RequestState | undefined,
  ) {
    this.headerDecision = decision;
  }

  /** Built on first access, because most handlers never read it. */
  get info(): RateLimitInfo {
    this.#info ??= new RateLimitInfo(this.decision, this.key, this.#decidedAtMs);
    return this.#info;
  }
}
