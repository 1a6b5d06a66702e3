// The request path that every adapter shares. It creates no promise unless a step is asynchronous.

import { isCorsPreflight, shouldReplaceHeaders } from "../../native/index.js";
import { Decision, Decisions } from "../decision.js";
import { isLimitText, type Limiter } from "../limiter.js";
import { logWarning } from "../runtime/log.js";
import { type Awaitable, andThen, isPromise } from "../runtime/promises.js";
import { checkCost, checkValue, describeValue, normalizeKey } from "../validation.js";
import type { Adapter, HeaderStyle, Rejection, ResponseHead } from "./adapter.js";
import { callWithOwner } from "./callback-scope.js";
import { UNKNOWN_CLIENT } from "./client-key.js";
import {
  createLimiters,
  type LimiterDefaults,
  LimiterSet,
  type RequestClaim,
} from "./limiter-set.js";
import type { HttpOptions, RequestCallback } from "./options.js";
import { describeError, type HeaderSetter, HttpPolicy, REFUSAL } from "./policy.js";
import { RequestState, type StateOwner } from "./request-state.js";

/**
 * `undefined` if the request is forwarded.
 * @internal
 */
export type CheckResult = Rejection | undefined;
type PendingResult = CheckResult | Promise<CheckResult>;
type Step<Req, Res> = RequestCallback<Req, Res, unknown>;

/** @internal */
export interface HandlerDefaults extends LimiterDefaults {
  /** Handlers with an equal value charge a request's key once between them. */
  counterId?: string;
}

/** @internal */
export class RequestHandler<Req, Res> implements StateOwner {
  readonly counterId: unknown;
  readonly #adapter: Adapter<Req, Res>;
  readonly #limiterSet: LimiterSet;
  readonly #policy: HttpPolicy;
  readonly #hasExemptPaths: boolean;
  readonly #tracksOutcome: boolean;
  readonly #skip: Step<Req, Res> | undefined;
  readonly #isSuccess: Step<Req, Res> | undefined;
  readonly #defaultCost: number;
  /** Computes a key for each limiter, then the cost and the limit where those are functions. */
  readonly #steps: readonly Step<Req, Res>[];
  readonly #costIndex: number;
  readonly #limitIndex: number;

  constructor(
    options: HttpOptions<Req, never>,
    adapter: Adapter<Req, Res>,
    defaults: HandlerDefaults,
  ) {
    const { limit, limits, key, cost = 1, skip, isSuccess, exempt = [], count = "all" } = options;
    this.counterId = defaults.counterId ?? this;
    this.#adapter = adapter;
    const limiters = createLimiters(options, defaults);
    this.#policy = new HttpPolicy(options, limiters[0].name, adapter.usesLowerCaseHeaders);
    this.#limiterSet = new LimiterSet(limiters, this.#policy, typeof limit === "function");
    this.#hasExemptPaths = exempt.length > 0;
    this.#tracksOutcome = count !== "all";
    this.#skip = skip && this.#bindCallback(skip);
    this.#isSuccess = isSuccess && this.#bindCallback(isSuccess);
    this.#defaultCost = typeof cost === "number" ? cost : 1;

    const keyFunctions = limits?.map((pair) => pair[1]) ?? [key];
    const steps = keyFunctions.map((keyFunction) => this.#createKeyStep(keyFunction));
    const addStep = (callback: unknown, validate: (value: unknown) => unknown): number => {
      if (typeof callback !== "function") return -1;
      const step = this.#bindCallback(callback as Step<Req, never>);
      return steps.push((request, response) => andThen(step(request, response), validate)) - 1;
    };
    this.#costIndex = addStep(cost, checkCost);
    this.#limitIndex = addStep(limit, (text) => {
      if (text == null && defaults.baseLimit !== undefined) return undefined;
      checkValue("the result of the limit function", text, isLimitText);
      return text;
    });
    this.#steps = steps;
  }

  get limiters(): readonly Limiter[] {
    return [...this.#limiterSet.limiters];
  }

  get mayHoldPermits(): boolean {
    return this.#limiterSet.mayHoldPermits;
  }

  getClientKey(request: Req, response: Res): Awaitable<string | undefined> {
    return this.#adapter.getClientKey(request, response);
  }

  /** Charges the request and sets its headers. It throws what the framework must answer with 500. */
  checkRequest(request: Req, response: Res): PendingResult {
    try {
      const result = this.#checkExemptions(request, response);
      return result instanceof Promise ? result.catch((error) => this.#applyError(error)) : result;
    } catch (error) {
      return this.#applyError(error);
    }
  }

  #applyError(error: unknown): CheckResult {
    return this.#policy.applyError(toError(error));
  }

  #bindCallback(callback: Step<Req, never>): Step<Req, Res> {
    const { getCallbackArgument = (response: Res): unknown => response } = this.#adapter;
    return (request, response) =>
      callWithOwner(this, callback, request, response, getCallbackArgument(response));
  }

  #createKeyStep(keyFunction: Step<Req, never> | null | undefined): Step<Req, Res> {
    const adapter = this.#adapter;
    const getKey = keyFunction ? this.#bindCallback(keyFunction) : adapter.getClientKey;
    const validateKey = (key: unknown, request: Req, response: Res): Awaitable<string> => {
      const isPreflightWithoutKey =
        key == null &&
        isCorsPreflight(adapter.getMethod(request), adapter.getRequestHeaderNames(request));
      if (!isPreflightWithoutKey) return normalizeKey(key);
      return andThen(adapter.getClientKey(request, response), (found) => found ?? UNKNOWN_CLIENT);
    };
    return (request, response) => {
      const key = getKey(request, response);
      return isPromise(key)
        ? Promise.resolve(key).then((resolved) => validateKey(resolved, request, response))
        : validateKey(key, request, response);
    };
  }

  #checkExemptions(request: Req, response: Res): PendingResult {
    if (this.#hasExemptPaths && this.#policy.isExempt(this.#adapter.getPath(request))) return;
    const isSkipped = this.#skip?.(request, response);
    if (isPromise(isSkipped)) {
      return Promise.resolve(isSkipped).then((resolved) =>
        resolved ? undefined : this.#resolveClaim(request, response, 0, this.#createValues()),
      );
    }
    return isSkipped ? undefined : this.#resolveClaim(request, response, 0, this.#createValues());
  }

  #createValues(): unknown[] {
    return new Array(this.#steps.length);
  }

  /** Runs the steps from index `start`, storing their results in `values`. */
  #resolveClaim(request: Req, response: Res, start: number, values: unknown[]): PendingResult {
    const steps = this.#steps;
    for (let index = start; index < steps.length; index++) {
      const value = steps[index](request, response);
      if (isPromise(value)) {
        return Promise.resolve(value).then((resolved) => {
          values[index] = resolved;
          return this.#resolveClaim(request, response, index + 1, values);
        });
      }
      values[index] = value;
    }
    const keyCount = this.#limiterSet.limiters.length;
    return this.#chargeRequest(request, response, {
      keys: (keyCount === values.length ? values : values.slice(0, keyCount)) as string[],
      cost: this.#costIndex < 0 ? this.#defaultCost : (values[this.#costIndex] as number),
      limit: this.#limitIndex < 0 ? undefined : (values[this.#limitIndex] as string | undefined),
      permit: undefined,
    });
  }

  #chargeRequest(request: Req, response: Res, claim: RequestClaim): PendingResult {
    let previous = this.#adapter.getState(request, response);
    for (let state = previous; state !== undefined; state = state.previous) {
      if (state.owner.counterId !== this.counterId) continue;
      // The request has reached this counter before, or its object is being reused.
      if (!this.#adapter.hasUniqueIdentity(request)) previous = undefined;
      else if (state.decision.allowed && hasSameKeys(state, claim)) return;
    }
    const decision = this.#limiterSet.chargeRequest(claim);
    return decision instanceof Decision
      ? this.#finalizeRequest(request, response, claim, decision, previous)
      : decision.then((ready) => this.#finalizeRequest(request, response, claim, ready, previous));
  }

  #finalizeRequest(
    request: Req,
    response: Res,
    claim: RequestClaim,
    decision: Decision,
    previous: RequestState | undefined,
  ): PendingResult {
    const adapter = this.#adapter;
    const { keys, permit } = claim;
    const key = keys[keys.length === 1 ? 0 : findReportedIndex(decision)];
    const state = new RequestState(this, decision, key, keys, previous);
    adapter.setState(request, response, state);
    if (decision.allowed && (this.#tracksOutcome || permit !== undefined)) {
      adapter.observeResponse(request, response, {
        recordOutcome: this.#tracksOutcome
          ? (head) => this.#recordOutcome(request, response, claim, decision, head)
          : undefined,
        releasePermit: permit && (() => permit.release()),
      });
    }
    const style = adapter.getHeaderStyle?.(request, response, state);
    return isPromise(style)
      ? Promise.resolve(style).then((resolved) => this.#applyDecision(response, state, resolved))
      : this.#applyDecision(response, state, style);
  }

  #applyDecision(response: Res, state: RequestState, style: HeaderStyle | undefined): CheckResult {
    const { decision, key, previous } = state;
    const setHeader =
      previous === undefined && style?.formatValue === undefined
        ? this.#adapter.setResponseHeader
        : this.#createMergingSetter(state, style);
    const isForwarded = this.#policy.applyDecision(
      decision,
      key,
      style?.policyName,
      response,
      setHeader,
    );
    return isForwarded ? undefined : { status: REFUSAL.status, body: REFUSAL.body, decision };
  }

  /** Returns a setter that combines this limiter's headers with those of earlier limiters. */
  #createMergingSetter(state: RequestState, style: HeaderStyle | undefined): HeaderSetter<Res> {
    const adapter = this.#adapter;
    const earlierDecision = state.previous?.headerDecision;
    const replacesEarlier =
      earlierDecision === undefined ||
      adapter.overwritesHeaders ||
      shouldReplaceHeaders(state.decision, earlierDecision);
    if (!replacesEarlier) state.headerDecision = earlierDecision;
    return (response, name, rawValue) => {
      const value = style?.formatValue?.(name, rawValue) ?? rawValue;
      const earlier = earlierDecision && adapter.getResponseHeader(response, name)?.toString();
      if (earlier && isPolicyList(earlier) && isPolicyList(value)) {
        adapter.setResponseHeader(response, name, `${earlier}, ${value}`);
      } else if (replacesEarlier || !earlier) {
        adapter.setResponseHeader(response, name, value);
      }
    };
  }

  /** Starts the refund or confirmation synchronously, unless `isSuccess` is asynchronous. */
  async #recordOutcome(
    request: Req,
    response: Res,
    claim: RequestClaim,
    decision: Decision,
    head: ResponseHead | undefined,
  ): Promise<void> {
    const { logError = logLateError } = this.#adapter;
    let isRefunded = false;
    try {
      let isSuccess: boolean | undefined;
      if (head !== undefined && this.#isSuccess !== undefined) {
        const result = this.#isSuccess(request, response);
        isSuccess = Boolean(isPromise(result) ? await result : result);
      }
      isRefunded = this.#policy.shouldRefund(this.#adapter.getMethod(request), head, isSuccess);
    } catch (error) {
      logError(error);
    }
    await (isRefunded ? decision.refund() : this.#limiterSet.confirmCharge(claim)).catch(logError);
  }
}

function hasSameKeys(state: RequestState, claim: RequestClaim): boolean {
  return state.keys.every((key, index) => key === claim.keys[index]);
}

/** Returns the index of the part whose values `decision` reports. */
function findReportedIndex(decision: Decision): number {
  if (!(decision instanceof Decisions)) return 0;
  const fields = ["allowed", "limit", "remaining", "periodMs"] as const;
  const index = decision.parts.findIndex((part) => fields.every((f) => part[f] === decision[f]));
  return Math.max(index, 0);
}

/** From draft 8, a field lists policies by their quoted names. */
function isPolicyList(value: string): boolean {
  return value.startsWith('"');
}

function logLateError(error: unknown): void {
  logWarning(`a request stays charged after an error: ${JSON.stringify(describeError(error))}`);
}

/**
 * `next(value)` continues routing if `value` is falsy, `"route"` or `"router"`, so this wraps a
 * thrown non-object in an error.
 * @internal
 */
export function toError(thrown: unknown): Error {
  if (typeof thrown === "object" && thrown !== null) return thrown as Error;
  return new Error(`a rate limit callback threw ${describeValue(thrown)}`);
}
