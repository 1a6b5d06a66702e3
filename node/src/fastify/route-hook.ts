import type { FastifyReply, FastifyRequest } from "fastify";
import type { Rejection } from "../http/adapter.js";
import {
  type CheckResult,
  type HandlerDefaults,
  RequestHandler,
  toError,
} from "../http/handler.js";
import type { KeyFunction } from "../http/options.js";
import { REJECTION_CONTENT_TYPE } from "../http/policy.js";
import type { Limiter } from "../limiter.js";
import { isPromise, toPromise } from "../runtime/promises.js";
import { normalizeKey } from "../validation.js";
import { createFastifyAdapter } from "./adapter.js";
import type { HookName, Options } from "./options.js";

/** @internal */
export type Done = (error?: Error) => void;

/**
 * Applies one set of options to requests.
 * @internal
 */
export class RouteHook {
  readonly hookName: HookName;
  readonly #options: Options;
  readonly #handler: RequestHandler<FastifyRequest, FastifyReply>;
  /** With `hook: "preHandler"`: the requests that have reached the hook. */
  readonly #checkedRequests: WeakSet<FastifyRequest> | undefined;
  /** With `hook: "preHandler"`: the requests that Fastify rejected before the hook. */
  readonly #unparsedRequests = new WeakSet<FastifyRequest>();

  constructor(options: Options, defaults: HandlerDefaults) {
    this.hookName = options.hook ?? "onRequest";
    this.#options = options;
    const isDeferred = this.hookName === "preHandler";
    this.#checkedRequests = isDeferred ? new WeakSet() : undefined;
    const handlerOptions = isDeferred ? this.#addKeyFallbacks(options) : options;
    this.#handler = new RequestHandler(handlerOptions, createFastifyAdapter(options), defaults);
  }

  get limiters(): readonly Limiter[] {
    return this.#handler.limiters;
  }

  get mayHoldPermits(): boolean {
    return this.#handler.mayHoldPermits;
  }

  /** Calls `done` to forward the request or to report an error, or else answers the request. */
  handleRequest(request: FastifyRequest, reply: FastifyReply, done: Done): void {
    this.#checkedRequests?.add(request);
    let result: CheckResult | Promise<CheckResult>;
    try {
      result = this.#handler.checkRequest(request, reply);
    } catch (error) {
      done(toError(error));
      return;
    }
    if (result === undefined) done();
    else if (!(result instanceof Promise)) this.#sendRejection(request, reply, result, done);
    else {
      result.then(
        (resolved) => (resolved ? this.#sendRejection(request, reply, resolved, done) : done()),
        (error) => done(toError(error)),
      );
    }
  }

  /** For `onError`. Marks a request that failed parsing or validation before reaching the hook. */
  recordError(request: FastifyRequest, error: { statusCode?: number }): void {
    if (this.#checkedRequests?.has(request) !== false) return;
    const { code, validationContext } = error as { code?: unknown; validationContext?: unknown };
    const isInvalidRequest =
      String(code).startsWith("FST_ERR_CTP_") ||
      validationContext !== undefined ||
      error.statusCode === 400;
    if (isInvalidRequest) this.#unparsedRequests.add(request);
  }

  /** For `onSend`. Charges a request that {@link recordError} marked, and returns the payload. */
  chargeUnparsedRequest(request: FastifyRequest, reply: FastifyReply, payload: unknown): unknown {
    if (!this.#unparsedRequests.has(request) || this.#checkedRequests?.has(request)) return payload;
    this.#checkedRequests?.add(request);
    return toPromise(() => this.#handler.checkRequest(request, reply)).then(
      (rejection) => {
        if (rejection === undefined) return payload;
        reply.code(rejection.status).type(REJECTION_CONTENT_TYPE).removeHeader("content-length");
        return rejection.body;
      },
      // `skip`, `cost` and `limit` may throw on a missing body. Fastify's own error then stands.
      () => payload,
    );
  }

  /** An unparsed request has no body to take a key from, so its key defaults to the address. */
  #addKeyFallbacks(options: Options): Options {
    type FastifyKeyFunction = KeyFunction<FastifyRequest, FastifyReply>;
    const addFallback =
      (getKey: FastifyKeyFunction): FastifyKeyFunction =>
      (request, reply) => {
        if (!this.#unparsedRequests.has(request)) return getKey(request, reply);
        return toPromise(() => getKey(request, reply))
          .then(normalizeKey)
          .catch(() => this.#handler.getClientKey(request, reply));
      };
    return {
      ...options,
      key: options.key && addFallback(options.key),
      limits: options.limits?.map(([limiter, getKey]) => [limiter, getKey && addFallback(getKey)]),
    };
  }

  #sendRejection(
    request: FastifyRequest,
    reply: FastifyReply,
    { status, body, decision }: Rejection,
    done: Done,
  ): void {
    const { refusal } = this.#options;
    try {
      reply.code(status);
      if (decision === undefined || refusal === undefined) {
        reply.send(body);
        return;
      }
      const sent = refusal(request, reply, decision);
      if (isPromise(sent)) Promise.resolve(sent).catch((error) => done(toError(error)));
    } catch (error) {
      done(toError(error));
    }
  }
}
