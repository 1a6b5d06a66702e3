import { LogListener } from "../../native/index.js";
import { checkValue, describeError, isFunction } from "../validation.js";
import { engine, notifyListeners } from "./engine.js";

/** Receives messages: `"warn"` needs an operator's attention, and `"info"` reports a recovery. */
export type Logger = (level: "info" | "warn", message: string) => void;

let current: { logger: Logger; listener: LogListener } | undefined;

function flushMessages(): void {
  if (current === undefined) return;
  const { logger, listener } = current;
  for (const [level, message] of listener.takeMessages()) logger(level, message);
}

/**
 * Sends Paceline's messages, such as the start and end of an outage, to `logger`. They go to
 * stderr while no thread has one. `undefined` removes this thread's logger.
 */
export function setLogger(logger: Logger | undefined): void {
  if (logger !== undefined) checkValue("logger", logger, isFunction);
  flushMessages();
  current?.listener.close();
  current = logger && { logger, listener: new LogListener(engine) };
  notifyListeners.add(flushMessages);
  // Logging does not keep the event loop alive, so the last messages are flushed at exit.
  process.off("exit", flushMessages);
  if (logger !== undefined) process.on("exit", flushMessages);
}

/**
 * Logs an exception from the user's function `name`.
 * @internal
 */
export function logCallbackError(name: string, error: unknown): void {
  logWarning(`${name} failed: ${JSON.stringify(describeError(error))}`);
}

/** @internal */
export function logWarning(message: string): void {
  if (current === undefined) process.stderr.write(`paceline: ${message}\n`);
  else current.logger("warn", message);
}
