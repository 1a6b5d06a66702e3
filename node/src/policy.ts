import { fileURLToPath } from "node:url";
import { NativePolicy } from "../native/index.js";
import { translateErrors } from "./errors.js";
import { Limiter, LimiterFactory, type LimiterOptions } from "./limiter.js";
import { engine } from "./runtime/engine.js";
import { jestSandboxId } from "./runtime/jest.js";
import { isStore, openStore, resolveStore, type Store } from "./store.js";
import { checkOptions, checkValue, isString } from "./validation.js";

/** The options of {@link Policy.load}. */
export interface PolicyOptions {
  /** Replaces the store that the file names. */
  store?: Store | string;
}

/** Named limiters that are read from a TOML file and follow its edits. */
export class Policy {
  readonly #native: NativePolicy;
  readonly #limiters = new Map<string, Limiter>();

  private constructor(native: NativePolicy) {
    this.#native = native;
  }

  /** Reads the file. Throws if it is invalid; an invalid edit is logged and ignored later. */
  static load(path: string | URL, options: PolicyOptions = {}): Policy {
    const file = path instanceof URL ? fileURLToPath(path) : path;
    checkValue("path", file, isString);
    checkOptions(options, { store: isStore });
    const store = openStore(options.store)?.native;
    return translateErrors(() => {
      const policy = new NativePolicy(engine, file, store);
      const needsSandbox = jestSandboxId !== undefined && store === undefined && !policy.isShared();
      return new Policy(
        needsSandbox ? new NativePolicy(engine, file, resolveStore(undefined)) : policy,
      );
    });
  }

  /**
   * Returns the limiter of the table `[limiters.<name>]`. `options` override the file's and create
   * a new limiter object, which shares the usage.
   */
  limiter(name: string, options?: LimiterOptions): Limiter {
    checkValue("name", name, isString);
    if (options !== undefined) return this.#createLimiter(name, options);
    const limiter = this.#limiters.get(name) ?? this.#createLimiter(name, {});
    this.#limiters.set(name, limiter);
    return limiter;
  }

  #createLimiter(name: string, options: LimiterOptions): Limiter {
    const factory = new LimiterFactory((owner, settings, store, dispatcher) => {
      return this.#native.createLimiter(engine, owner, name, settings, store, dispatcher);
    });
    return new Limiter(factory, options);
  }
}
