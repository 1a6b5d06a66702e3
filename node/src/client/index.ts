// A `fetch` that keeps within an upstream's limits.

import * as native from "../../native/index.js";
import { type CheckedItem, readWaitError, toNativeItems } from "../decision.js";
import { ConfigError, translateErrors } from "../errors.js";
import { toHeaderList } from "../header-list.js";
import { createLimiter, Limiter, pickLimiterOptions } from "../limiter.js";
import { deriveIdentity } from "../pool.js";
import { runCallbacks } from "../runtime/callbacks.js";
import { engine, readFlag, readReply } from "../runtime/engine.js";
import { logCallbackError } from "../runtime/log.js";
import { type Awaitable, noop } from "../runtime/promises.js";
import { checkCost, checkOptions, checkValue, isPriority, normalizeKey } from "../validation.js";
import { FetchArguments } from "./fetch-arguments.js";
import {
  CLIENT_CHECKS,
  type ClientLimit,
  type ClientOptions,
  type FromRequest,
} from "./options.js";
import { closeWithBody } from "./response.js";

export type { ClientLimit, ClientOptions, FromRequest };

/** A function with the signature of `fetch`. */
export type LimitedFetch = typeof fetch & {
  /** The first of {@link limiters}. */
  readonly limiter: Limiter;
  /** The limiters that each request is charged to. */
  readonly limiters: readonly Limiter[];
};

/**
 * Returns a `fetch` whose requests wait until `limit` admits them, hold their `concurrent` slot
 * until the response body ends, and pause when the upstream says so.
 */
export function rateLimitFetch(limit: string | Limiter, options?: ClientOptions): LimitedFetch;
/** The same for several limiters, such as one for requests and one for tokens. */
export function rateLimitFetch(
  options: ClientOptions & { limits: readonly ClientLimit[] },
): LimitedFetch;
export function rateLimitFetch(
  limit: string | Limiter | ClientOptions | undefined,
  givenOptions?: ClientOptions,
): LimitedFetch {
  const hasLimit = typeof limit !== "object" || limit instanceof Limiter;
  const options = (hasLimit ? givenOptions : limit) ?? {};
  checkOptions(options, CLIENT_CHECKS);
  const limits = resolveLimits(hasLimit ? limit : undefined, options);
  const { actualCost, maxRetries = 0 } = options;
  const settledIndices = [...limits.keys()].filter(
    (index) => limits.length === 1 || limits[index][2] !== undefined,
  );
  if (actualCost !== undefined && settledIndices.length === 0) {
    throw new ConfigError("actualCost requires an element of limits that has a cost");
  }
  const policy = translateErrors(() => new native.NativeClientPolicy(options));
  // Captured now, so that the result can replace the global function.
  const fetchFunction = options.fetch ?? globalThis.fetch;

  async function limitedFetch(
    input: string | URL | Request,
    init?: RequestInit,
  ): Promise<Response> {
    const call = new FetchArguments(input, init);
    const items = await resolveItems(limits, options, call);
    const priority = await resolveValue(options.priority ?? 0, call);
    checkValue("priority", priority, isPriority);
    const { signal, headers } = call;
    for (let attempt = 0; ; attempt++) {
      signal?.throwIfAborted();
      policy.startRequest(engine, toNativeItems(items), headers, priority, attempt);
      const request = await readOutgoingRequest(signal);
      try {
        const response = await call.send(fetchFunction, attempt < maxRetries);
        request.recordResponse(engine, response.status, toHeaderList(response.headers));
        if ((await readReply(readFlag)) && !call.hasStreamBody) {
          await response.body?.cancel().catch(noop);
          request.close();
          continue;
        }
        const result = closeWithBody(response, request);
        if (actualCost !== undefined) await settleCost(request, settledIndices, actualCost, result);
        return result;
      } catch (error) {
        request.close();
        throw error;
      }
    }
  }

  const limiters = limits.map(([limiter]) => limiter);
  return Object.assign(limitedFetch, { limiter: limiters[0], limiters });
}

function resolveLimits(
  limit: string | Limiter | undefined,
  options: ClientOptions,
): readonly ClientLimit[] {
  const { limits, cost } = options;
  const limiterOptions = pickLimiterOptions(
    options,
    limit instanceof Limiter || limits !== undefined,
  );
  if (limits !== undefined) {
    if (limit !== undefined) throw new ConfigError("pass either a limit or limits, got both");
    if (limits.length === 0) throw new ConfigError("limits must not be empty");
    if (cost !== undefined) {
      throw new ConfigError("cost cannot be combined with limits: use [limiter, key, cost]");
    }
    return limits;
  }
  if (limit instanceof Limiter) return [[limit, undefined, cost]];
  const limiter = createLimiter(limit as string, limiterOptions, (description, owner) =>
    deriveIdentity(owner, `${description} of rateLimitFetch`, rateLimitFetch),
  );
  return [[limiter, undefined, cost]];
}

function resolveValue<T extends string | number | bigint>(
  source: FromRequest<T>,
  call: FetchArguments,
): Awaitable<T> {
  return typeof source === "function" ? source(call.copyRequest()) : source;
}

async function resolveItems(
  limits: readonly ClientLimit[],
  options: ClientOptions,
  call: FetchArguments,
): Promise<CheckedItem[]> {
  const items: CheckedItem[] = [];
  for (const [limiter, keySource = options.key, costSource = 1] of limits) {
    const key =
      keySource === undefined
        ? translateErrors(() => native.formatHostKey(new URL(call.url).origin))
        : normalizeKey(await resolveValue(keySource, call));
    items.push([limiter, key, checkCost(await resolveValue(costSource, call))]);
  }
  return items;
}

function readOutgoingRequest(
  signal: AbortSignal | undefined,
): Awaitable<native.NativeOutgoingRequest> {
  try {
    return readReply(() => native.takeOutgoingRequest(engine), signal, readWaitError);
  } finally {
    runCallbacks();
  }
}

/** A failure keeps the estimate and is logged, because the caller has paid for the response. */
async function settleCost(
  request: native.NativeOutgoingRequest,
  itemIndices: number[],
  actualCost: NonNullable<ClientOptions["actualCost"]>,
  response: Response,
): Promise<void> {
  const copy = response.clone();
  try {
    const actual = await actualCost(copy);
    if (actual == null) return;
    for (const index of itemIndices) {
      request.settle(engine, index, checkCost(actual));
      await readReply(noop);
    }
  } catch (error) {
    logCallbackError("actualCost", error);
  } finally {
    // An open copy would buffer the whole body, and keep a cancellation from reaching the socket.
    copy.body?.cancel().catch(noop);
  }
}
