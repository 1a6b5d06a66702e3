/** Identifies the kind of error. Unlike messages, codes are stable. */
export type ErrorCode =
  "PACELINE_CONFIG" | "PACELINE_KEY" | "PACELINE_COST" | "PACELINE_STORE" | "PACELINE_RATE_LIMITED";

/** The base class of Paceline's errors. An invalid key or cost uses this class directly. */
export class PacelineError extends Error {
  override readonly name: string = "PacelineError";
  /** The kind of error. */
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** Invalid limit text, an invalid URL or an invalid option. */
export class ConfigError extends PacelineError {
  override readonly name: string = "ConfigError";

  constructor(message: string, options?: ErrorOptions) {
    super("PACELINE_CONFIG", message, options);
  }
}

/** The store failed, timed out or is full. */
export class StoreError extends PacelineError {
  override readonly name: string = "StoreError";

  constructor(message: string) {
    super("PACELINE_STORE", message);
  }
}

/** The core's methods, and the duration options that start its messages. */
const CORE_NAMES =
  /\b(?:(?:try_)?acquire(?:_permit)?(?:_all)?)\b|^(block_for|limit_timeout|permit_ttl|max_pause|max_request_delay)\b/g;

function toJavaScriptNames(message: string): string {
  return message.replace(CORE_NAMES, (name, durationOption?: string) => {
    const camelCase = name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
    return durationOption === undefined ? camelCase : `${camelCase}Ms`;
  });
}

/**
 * Calls the native module, and rethrows its error as the class that matches the `code`.
 * @internal
 */
export function translateErrors<T>(call: () => T): T {
  try {
    return call();
  } catch (error) {
    const { code, message } = error as PacelineError;
    if (code === "PACELINE_CONFIG") throw new ConfigError(toJavaScriptNames(message));
    if (code === "PACELINE_STORE") throw new StoreError(message);
    throw code?.startsWith("PACELINE_") ? new PacelineError(code, message) : error;
  }
}
