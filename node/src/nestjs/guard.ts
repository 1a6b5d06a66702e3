import {
  type CanActivate,
  type ExecutionContext,
  HttpException,
  Inject,
  Injectable,
} from "@nestjs/common";
import { ConfigError } from "../errors.js";
import type { Rejection } from "../http/adapter.js";
import { type Awaitable, andThen } from "../runtime/promises.js";
import { PacelineService, type RouteLimit } from "./service.js";

/**
 * Applies the module's and the decorators' limits. `PacelineModule` registers it for all routes
 * unless `globalGuard` is false. A rejection is an `HttpException` with status 429, 400 or 503.
 */
export class RateLimitGuard implements CanActivate {
  /** Injected as a property, so that a subclass may have its own constructor. */
  declare protected readonly pacelineService: PacelineService;

  canActivate(context: ExecutionContext): boolean | Promise<boolean> {
    const route = this.pacelineService.resolveRoute(context.getClass(), context.getHandler());
    if (route.limits.length === 0) return true;
    const type = context.getType();
    // The module's limit is for HTTP requests, not for gateway or microservice messages.
    if ((type === "ws" || type === "rpc") && !route.isDecorated) return true;
    const { req: request, res: response } = this.getRequestResponse(context);
    return applyLimits(route.limits, 0, request, response) as boolean | Promise<boolean>;
  }

  /** Returns the platform's request and response. Override it for GraphQL resolvers. */
  protected getRequestResponse(context: ExecutionContext): { req: object; res: object } {
    const type = context.getType();
    if (type === "http") return { req: context.getArgByIndex(0), res: context.getArgByIndex(1) };
    throw new ConfigError(
      `${context.getClass().name}.${context.getHandler().name} has a rate limit, but its ` +
        `"${type}" context has no HTTP request: override RateLimitGuard.getRequestResponse, ` +
        "or add @SkipRateLimit()",
    );
  }
}

Injectable()(RateLimitGuard);
Inject(PacelineService)(RateLimitGuard.prototype, "pacelineService");

function applyLimits(
  limits: readonly RouteLimit[],
  index: number,
  request: object,
  response: object,
): Awaitable<boolean> {
  if (index === limits.length) return true;
  return andThen(limits[index].handler.checkRequest(request, response), (rejection) =>
    rejection === undefined
      ? applyLimits(limits, index + 1, request, response)
      : rejectRequest(limits[index], rejection, request, response),
  );
}

/** Always throws. Nest's exception filter leaves a response that `refusal` sent as it is. */
function rejectRequest(
  { refusal }: RouteLimit,
  { status, body, decision }: Rejection,
  request: object,
  response: object,
): PromiseLike<never> {
  const throwException = (): never => {
    throw new HttpException(body, status);
  };
  if (decision === undefined || refusal === undefined) return throwException();
  Reflect.set(response, "statusCode", status);
  return andThen(refusal(request, response, decision), throwException);
}
