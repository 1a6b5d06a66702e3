import type { FastifyInstance, FastifyReply, FastifyRequest } from "fastify";
import type { Adapter } from "../http/adapter.js";
import { ClientKeyResolver } from "../http/client-key.js";
import { ResponseTracker } from "../http/node-response.js";
import type { ClientKeyOptions } from "../http/options.js";
import type { RateLimitInfo, RequestState } from "../http/request-state.js";

const STATE = Symbol("paceline.state");
const ASSIGNED_INFO = Symbol("paceline.assignedInfo");

type DecoratedRequest = FastifyRequest & {
  [STATE]?: RequestState;
  [ASSIGNED_INFO]?: RateLimitInfo | null;
};

/** @internal */
export function getRequestState(request: object): RequestState | undefined {
  return (request as DecoratedRequest)[STATE];
}

/** @internal */
export function decorateRequests(app: FastifyInstance): void {
  if (app.hasRequestDecorator("rateLimit")) return;
  app.decorateRequest(STATE, undefined);
  app.decorateRequest(ASSIGNED_INFO, undefined);
  app.decorateRequest("rateLimit", {
    getter() {
      const assigned = (this as DecoratedRequest)[ASSIGNED_INFO];
      return assigned !== undefined ? assigned : (getRequestState(this)?.info ?? null);
    },
    setter(value) {
      (this as DecoratedRequest)[ASSIGNED_INFO] = value;
    },
  });
}

/** @internal */
export function createFastifyAdapter(
  options: ClientKeyOptions,
): Adapter<FastifyRequest, FastifyReply> {
  const resolver = new ClientKeyResolver(options);
  return {
    usesLowerCaseHeaders: true,
    getClientKey: ({ raw }) =>
      resolver.getSocketKey(raw.socket.remoteAddress, raw.headers["x-forwarded-for"]),
    getPath: (request) => request.url,
    getMethod: (request) => request.method,
    getRequestHeaderNames: (request) => Object.keys(request.headers),
    hasUniqueIdentity: () => true,
    getState: getRequestState,
    setState(request: DecoratedRequest, _reply, state) {
      request[STATE] = state;
      request[ASSIGNED_INFO] = undefined;
    },
    getResponseHeader: (reply, name) => reply.getHeader(name),
    setResponseHeader(reply, name, value) {
      reply.header(name, value);
    },
    observeResponse(_request, reply, observer) {
      const tracker = ResponseTracker.observe(reply.raw, observer);
      if (observer.releasePermit === undefined) return;
      // A handler that returns or awaits `reply` never resumes if the client disconnects first.
      const { then } = reply;
      // biome-ignore lint/suspicious/noThenProperty: `reply` is already thenable.
      reply.then = (onFulfilled, onRejected) => {
        tracker.detachHandlers();
        then.call(reply, onFulfilled, onRejected);
      };
    },
  };
}
