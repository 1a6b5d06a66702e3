import {
  type DynamicModule,
  type FactoryProvider,
  Inject,
  Module,
  type ModuleMetadata,
  type OnModuleInit,
  type Provider,
  type Type,
} from "@nestjs/common";
import { APP_GUARD, ApplicationConfig, Reflector } from "@nestjs/core";
import { ConfigError } from "../errors.js";
import { checkOptions, checkValue, isBoolean, isFunction, isObject } from "../validation.js";
import { RateLimitGuard } from "./guard.js";
import type { Options } from "./options.js";
import { type Method, OPTIONS_TOKEN, PacelineService } from "./service.js";

/** The option that `forRoot` and `forRootAsync` need before any provider exists. */
export interface GuardOptions {
  /**
   * Whether to register `RateLimitGuard` for all routes. Set it to false to bind the guard
   * yourself, for example after an authentication guard. Default: true.
   */
  globalGuard?: boolean;
}

/** The options of `PacelineModule.forRootAsync`. */
export interface AsyncOptions
  extends GuardOptions,
    Pick<ModuleMetadata, "imports">,
    Pick<FactoryProvider<Options>, "inject" | "useFactory"> {}

const ASYNC_CHECKS = {
  globalGuard: isBoolean,
  imports: isObject,
  inject: isObject,
  useFactory: isFunction,
};

function isRateLimitGuard(guard: unknown): boolean {
  const instance = typeof guard === "function" ? guard.prototype : guard;
  return guard === RateLimitGuard || instance instanceof RateLimitGuard;
}

/** Import it once. Its `limit`, if it has one, applies to each route separately. */
export class PacelineModule implements OnModuleInit {
  readonly #service: PacelineService;
  readonly #config: ApplicationConfig;

  /** @internal */
  constructor(service: PacelineService, config: ApplicationConfig) {
    this.#service = service;
    this.#config = config;
  }

  /** Registers the module with options that are known at import time. */
  static forRoot(options: Options & GuardOptions = {}): DynamicModule {
    checkValue("options", options, isObject);
    const { globalGuard = true, ...httpOptions } = options;
    checkValue("globalGuard", globalGuard, isBoolean);
    return PacelineModule.forRootAsync({ globalGuard, useFactory: () => httpOptions });
  }

  /** Registers the module with options from a factory, which can inject other providers. */
  static forRootAsync(options: AsyncOptions): DynamicModule {
    checkOptions(options, ASYNC_CHECKS);
    const { globalGuard = true, imports, inject, useFactory } = options;
    checkValue("useFactory", useFactory, isFunction);
    const providers: Provider[] = [{ provide: OPTIONS_TOKEN, inject, useFactory }, PacelineService];
    if (globalGuard) providers.push({ provide: APP_GUARD, useClass: RateLimitGuard });
    return { module: PacelineModule, global: true, imports, providers, exports: [PacelineService] };
  }

  /** Creates every route's limiter, so that a bad option fails at startup. */
  onModuleInit(): void {
    for (const [controller, method] of this.#service.listControllerRoutes()) {
      const route = this.#service.resolveRoute(controller, method);
      if (route.isDecorated && !this.#hasGuard(controller, method)) {
        throw new ConfigError(
          `${controller.name}.${method.name} has @RateLimit() but no guard applies it: ` +
            "add @UseGuards(RateLimitGuard), or remove globalGuard: false",
        );
      }
    }
  }

  #hasGuard(controller: Type, method: Method): boolean {
    return [
      ...this.#config.getGlobalGuards(),
      ...this.#config.getGlobalRequestGuards().map(({ metatype }) => metatype),
      ...new Reflector().getAll<unknown[]>("__guards__", [controller, method]).flat(),
    ].some(isRateLimitGuard);
  }
}

Module({})(PacelineModule);
for (const [index, token] of [PacelineService, ApplicationConfig].entries()) {
  Inject(token)(PacelineModule, undefined, index);
}
