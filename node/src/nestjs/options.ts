import { type CustomDecorator, SetMetadata } from "@nestjs/common";
import { HTTP_CHECKS, type HttpOptions } from "../http/options.js";
import { checkOptions, checkValue, isBoolean } from "../validation.js";

/**
 * The options of the module and of `@RateLimit()`. Callbacks receive the request and the response
 * of Express or Fastify; annotate their parameters with the platform's types.
 */
// biome-ignore lint/suspicious/noExplicitAny: as in Nest, the platform determines these types.
export type Options = HttpOptions<any, any>;

/** @internal */
export const LIMIT_METADATA = "paceline:limit";
/** @internal */
export const SKIP_METADATA = "paceline:skip";

/**
 * Overrides the module's options for a route, or for each route of a controller.
 * Several on one route apply in order. `@RateLimit("5/minute")` is short for `@RateLimit({ limit: "5/minute" })`.
 */
export function RateLimit(limitOrOptions: string | Options): ClassDecorator & MethodDecorator {
  const options = typeof limitOrOptions === "string" ? { limit: limitOrOptions } : limitOrOptions;
  checkOptions(options, HTTP_CHECKS);
  return (target: object, _key?: unknown, descriptor?: PropertyDescriptor): void => {
    const owner = descriptor?.value ?? target;
    // Decorators are applied from the bottom up.
    const below: Options[] = Reflect.getOwnMetadata(LIMIT_METADATA, owner) ?? [];
    Reflect.defineMetadata(LIMIT_METADATA, [options, ...below], owner);
  };
}

/** Exempts a route or a controller. With `false`, limits one route of an exempt controller. */
export function SkipRateLimit(skip = true): CustomDecorator {
  checkValue("skip", skip, isBoolean);
  return SetMetadata(SKIP_METADATA, skip);
}
