import { NativeEventLog, takeEvents } from "../native/index.js";
import { Decision } from "./decision.js";
import { PacelineError, translateErrors } from "./errors.js";
import { isLimitText } from "./limiter.js";
import { deriveIdentity } from "./pool.js";
import { engine, readFlag, readReply } from "./runtime/engine.js";
import { toPromise } from "./runtime/promises.js";
import { isStore, resolveStore, type Store } from "./store.js";
import {
  checkOptions,
  checkValue,
  describeValue,
  isObject,
  isString,
  isTime,
  type Key,
  normalizeKey,
} from "./validation.js";

/** The options of an {@link EventLog}. */
export interface EventLogOptions {
  /** The limit of each kind of event, which applies as well as the overall one. */
  kinds?: Record<string, string>;
  /** Logs with one name share their events. Required on a shared memory, file or Redis store. */
  name?: string;
  /** Where events are kept. Default: memory, shared among the workers of a pool. */
  store?: Store | string;
}

/** The options of {@link EventLog.add}. */
export interface AddOptions {
  /** One of the log's kinds. */
  kind?: string;
  /** When the event occurred, as a `Date` or Unix milliseconds. Default: now. */
  at?: Date | number;
}

/** An event that is still in its window. */
export interface Event {
  /** Its id, as a string. */
  id: string;
  /** Its kind, if it was given one. */
  kind: string | undefined;
  /** Its time, in Unix milliseconds. */
  at: number;
}

/** The result of {@link EventLog.add}. */
export class Added extends Decision {
  /** Whether the event was recorded: false for a refusal, and for an id that was already recorded. */
  readonly counted: boolean = readFlag();
  #remove: (() => Promise<unknown>) | undefined;

  /** @internal */
  constructor(remove: () => Promise<unknown>) {
    super();
    if (this.counted) this.#remove = remove;
  }

  /** With 0, removes a counted event. With 1, keeps it. An event has no other cost. */
  override async settle(actual: number): Promise<void> {
    if (actual !== 0 && actual !== 1) {
      throw new PacelineError(
        "PACELINE_COST",
        `actual must be 0 or 1 for an event, got ${describeValue(actual)}`,
      );
    }
    const remove = this.#remove;
    this.#remove = undefined;
    if (actual === 0) await remove?.();
  }
}

/** An exact sliding limit on events that have ids, which can be listed and removed. */
export class EventLog {
  readonly #native: NativeEventLog;

  /** Takes the overall limit, such as `"5/hour"` or `"unlimited"`. */
  constructor(limit: string, options: EventLogOptions = {}) {
    checkValue("limit", limit, isLimitText);
    checkOptions(options, { kinds: isObject, name: isString, store: isStore });
    const kinds = Object.entries(options.kinds ?? {});
    for (const [kind, text] of kinds) {
      checkValue("kind", kind, isString);
      checkValue(`kinds.${kind}`, text, isLimitText);
    }
    const { name } = options;
    const store = resolveStore(options.store);
    const description = `event log ${JSON.stringify(limit)}`;
    const isAnonymous = name === undefined && store === undefined;
    const identity = isAnonymous ? deriveIdentity(this, description, EventLog) : undefined;
    this.#native = translateErrors(
      () => new NativeEventLog(engine, limit, kinds, name, store, identity),
    );
  }

  /** Records an event if the limits allow. An id that is already recorded is allowed and not counted. */
  add(key: Key, id: Key, options: AddOptions = {}): Promise<Added> {
    return toPromise(() => {
      checkOptions(options, { kind: isString, at: isTime });
      const { kind, at } = options;
      this.#native.add(engine, normalizeKey(key), normalizeKey(id, "id"), kind, at?.valueOf());
      return readReply(() => new Added(() => this.remove(key, id)));
    });
  }

  /** The key's events that are still in their window, newest first. `kind` filters them. */
  recent(key: Key, options: { kind?: string } = {}): Promise<Event[]> {
    return toPromise(() => {
      checkOptions(options, { kind: isString });
      this.#native.recent(engine, normalizeKey(key), options.kind);
      return readReply(() =>
        takeEvents(engine).map(([id, kind, at]) => ({ id, kind: kind ?? undefined, at })),
      );
    });
  }

  /** Removes an event, and returns whether it was recorded. */
  remove(key: Key, id: Key): Promise<boolean> {
    return toPromise(() => {
      this.#native.remove(engine, normalizeKey(key), normalizeKey(id, "id"));
      return readReply(readFlag);
    });
  }
}
