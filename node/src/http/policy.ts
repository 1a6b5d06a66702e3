// The core's HTTP policy: which requests are forwarded, rejected and refunded, and their headers.

import {
  getHeaderNames,
  getRejection,
  getRejectionContentType,
  NativeHttpPolicy,
  type PermitHolder,
  Slot,
} from "../../native/index.js";
import type { Decision } from "../decision.js";
import { PacelineError, translateErrors } from "../errors.js";
import type { Limiter } from "../limiter.js";
import { numericSlots as importedSlots, readAscii } from "../runtime/call-buffer.js";
import { engine } from "../runtime/engine.js";
import type { Rejection, ResponseHead } from "./adapter.js";
import type { HttpOptions } from "./options.js";

// A local constant lets V8 compile the array's address into the hot path.
const numericSlots = importedSlots;

/** @internal */
export const HEADER_NAMES: readonly string[] = getHeaderNames();
const LOWER_CASE_HEADER_NAMES = HEADER_NAMES.map((name) => name.toLowerCase());

/** @internal */
export const REFUSAL: Rejection = getRejection("PACELINE_RATE_LIMITED");
/** @internal */
export const INTERNAL_ERROR: Rejection = getRejection();
/** @internal */
export const REJECTION_CONTENT_TYPE: string = getRejectionContentType();

/** @internal */
export type HeaderSetter<Target> = (target: Target, name: string, value: string) => void;

/** @internal */
export class HttpPolicy {
  readonly #native: NativeHttpPolicy;
  readonly #selectAction: (key: string, policyName?: string) => void;
  readonly #headerNames: readonly string[];

  constructor(
    options: HttpOptions<never, never>,
    policyName: string | undefined,
    usesLowerCaseHeaders: boolean,
  ) {
    const { exempt = [], count, isSuccess, dryRun = false, legacyHeaders = true, ietf } = options;
    const settings = {
      exempt: [...exempt],
      count,
      hasSuccessPredicate: isSuccess !== undefined,
      dryRun,
      legacyHeaders,
      ietf,
      policyName,
    };
    this.#native = translateErrors(() => new NativeHttpPolicy(settings));
    this.#selectAction = this.#native.createActionFunction(engine);
    this.#headerNames = usesLowerCaseHeaders ? LOWER_CASE_HEADER_NAMES : HEADER_NAMES;
  }

  isExempt(path: string): boolean {
    return this.#native.isExempt(path);
  }

  /** Whether `limiter` may start a block only on charges that were kept. */
  defersBlock(limiter: Limiter): boolean {
    return this.#native.defersBlock(engine, limiter.handle);
  }

  /** Whether a request must use {@link startCharge}, because it may take a permit or defer a block. */
  needsFullCharge(limiter: Limiter, limit?: string): boolean {
    return translateErrors(() => this.#native.needsChargeRequest(engine, limiter.handle, limit));
  }

  /** Starts charging a request to limiters given as handle and key. Read it with `readReply`. */
  startCharge(
    items: [number, string][],
    cost: number,
    limit: string | undefined,
    holder: PermitHolder,
  ): void {
    translateErrors(() => this.#native.chargeRequest(engine, items, cost, limit, holder));
  }

  /**
   * Sets the headers for `decision` on `target`, and returns whether the request is forwarded.
   * `policyName` overrides the name in the IETF fields.
   */
  applyDecision<Target>(
    decision: Decision,
    key: string,
    policyName: string | undefined,
    target: Target,
    setHeader: HeaderSetter<Target>,
  ): boolean {
    numericSlots[Slot.Limit] = decision.limit;
    numericSlots[Slot.Remaining] = decision.remaining;
    numericSlots[Slot.RetryAfterMs] = decision.retryAfterMs;
    numericSlots[Slot.ResetAfterMs] = decision.resetAfterMs;
    numericSlots[Slot.PeriodMs] = decision.periodMs;
    this.#selectAction(key, policyName);
    const isForwarded = numericSlots[Slot.Flag] === 1;
    const listEnd = Slot.List + numericSlots[Slot.ListLength];
    const byteCount = numericSlots[Slot.StringLength];
    const strings = byteCount === 0 ? "" : readAscii(byteCount);
    for (let index: number = Slot.List, start = 0; index < listEnd; index += 2) {
      // A negative number is the end offset of a string value.
      const number = numericSlots[index + 1];
      const value = number >= 0 ? `${number}` : strings.slice(start, -number);
      if (number < 0) start = -number;
      setHeader(target, this.#headerNames[numericSlots[index]], value);
    }
    return isForwarded;
  }

  /** Returns the response for `error`, or `undefined` to forward the request, or throws `error`. */
  applyError(error: Error): Rejection | undefined {
    const code = error instanceof PacelineError ? error.code : undefined;
    const { isForwarded, rejection } = this.#native.selectErrorAction(code, describeError(error));
    if (!isForwarded && rejection === undefined) throw error;
    return rejection;
  }

  /** `head` is absent for an aborted request. `isSuccess` is the result of the app's predicate. */
  shouldRefund(method: string, head: ResponseHead | undefined, isSuccess?: boolean): boolean {
    return this.#native.shouldRefund(method, head?.status, head?.contentType, isSuccess);
  }
}

/** @internal */
export function describeError(error: unknown): string {
  const message = (error as Error | null | undefined)?.message;
  return typeof message === "string" ? message : "a rate limit callback threw a non-Error value";
}
