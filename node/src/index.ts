export { acquireAll, acquirePermitAll, attemptAll, type Item, tryAcquireAll } from "./batch.js";
export type { Credentials, CredentialsProvider } from "./credentials.js";
export { Decision, Decisions, RateLimited } from "./decision.js";
export { ConfigError, type ErrorCode, PacelineError, StoreError } from "./errors.js";
export { Added, type AddOptions, type Event, EventLog, type EventLogOptions } from "./event-log.js";
export type { HeaderSource } from "./header-list.js";
export type { LimitFor } from "./limit-lookup.js";
export {
  type CallOptions,
  Limiter,
  type LimiterOptions,
  listLimiters,
  type PaceOptions,
  type RunOptions,
  type Stats,
} from "./limiter.js";
export { Permit } from "./permit.js";
export { Policy, type PolicyOptions } from "./policy.js";
export { type Logger, setLogger } from "./runtime/log.js";
export { ManualClock, Store, type StoreOptions } from "./store.js";
export type { ListKeysOptions, RuleUsage, Usage } from "./usage.js";
export type { Key } from "./validation.js";
export type { WaitOptions } from "./wait-options.js";
export { type Limited, rateLimit, type WrapOptions } from "./wrap.js";
