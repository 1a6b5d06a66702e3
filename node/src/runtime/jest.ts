import { randomUUID } from "node:crypto";

/**
 * Identifies the current Jest test file, or is `undefined` outside Jest. Jest evaluates this module
 * once per test file, in a realm of its own, but all files of a process share the native addon.
 * Processes that a test spawns inherit `JEST_WORKER_ID`, so the realm is checked too.
 */
export const jestSandboxId: string | undefined =
  process.env.JEST_WORKER_ID !== undefined &&
  Object.getPrototypeOf(randomUUID) !== Function.prototype
    ? randomUUID()
    : undefined;
