// Identifies unnamed limiters, so that the workers of a pool find the same usage.

import { dirname, sep } from "node:path";
import { type Callee, captureCallSites, getFilePath } from "./runtime/call-stack.js";
import { logWarning } from "./runtime/log.js";
import { isPoolWorker, sharesWithWorkers } from "./runtime/pool.js";

/**
 * Reading the stack costs more than building a limiter. Outside a worker it matters only for the
 * limiters that a future primary creates at startup, so only this many stacks are read.
 */
const MAX_STACKS_OUTSIDE_WORKER = 1000;
/** Bounds the limiters that stay reachable until the next turn of the event loop. */
const MAX_PENDING_WARNINGS = 1000;

const countsByIdentity = new Map<string, number>();
const reportedLocations = new Set<string>();
/** Private limiters to warn about, unless an adapter shares them first. */
const pendingWarnings = new Map<object, { location: string; description: string }>();
let stackCount = 0;

// In a bundle this file has another name, and Paceline's frames look like the app's.
const [ownFile = ""] = captureCallSites().map(getFilePath);
const ownDirectory = ownFile.endsWith(`${sep}dist${sep}pool.js`)
  ? dirname(ownFile) + sep
  : undefined;

function isUserFrame(site: NodeJS.CallSite): boolean {
  const path = getFilePath(site);
  return (
    path !== "" && !path.startsWith("node:") && !(ownDirectory && path.startsWith(ownDirectory))
  );
}

/** Whether `site` is the top-level code of a module: an unnamed function that starts the file. */
function isModuleFrame(site: NodeJS.CallSite): boolean {
  if (site.getFunctionName() || site.isEval()) return false;
  // Bun has no enclosing positions. It labels every unnamed function except an ES module's body.
  if (process.versions.bun !== undefined) return !String(site).includes("<anonymous>");
  return site.getEnclosingLineNumber() === 1 && site.getEnclosingColumnNumber() === 1;
}

/** Returns the user's frames up to the module being imported, if there is one, or else the first. */
function findCallers(callee: Callee): { callers: NodeJS.CallSite[]; isImporting: boolean } {
  const frames = captureCallSites(callee).filter(isUserFrame);
  const moduleIndex = frames.findIndex(isModuleFrame);
  return { callers: frames.slice(0, Math.max(moduleIndex, 0) + 1), isImporting: moduleIndex >= 0 };
}

/** It has no line numbers, so that a worker reloaded after an unrelated edit finds its usage. */
function buildIdentity(callers: NodeJS.CallSite[], description: string): string {
  const path = callers.map((site) => [getFilePath(site), site.getFunctionName() ?? ""]);
  const identity = JSON.stringify([description, path]);
  const ordinal = (countsByIdentity.get(identity) ?? 0) + 1;
  countsByIdentity.set(identity, ordinal);
  return `${identity}#${ordinal}`;
}

function needsIdentity(): boolean {
  return isPoolWorker || (sharesWithWorkers && stackCount++ < MAX_STACKS_OUTSIDE_WORKER);
}

function formatLocation(site: NodeJS.CallSite | undefined): string {
  if (site === undefined) return "an unknown location";
  return `${getFilePath(site)}:${site.getLineNumber()}:${site.getColumnNumber()}`;
}

function scheduleWarning(
  owner: object,
  site: NodeJS.CallSite | undefined,
  description: string,
): void {
  const location = formatLocation(site);
  if (reportedLocations.has(location) || pendingWarnings.size === MAX_PENDING_WARNINGS) return;
  if (pendingWarnings.size === 0) setImmediate(flushWarnings);
  pendingWarnings.set(owner, { location, description });
}

function flushWarnings(): void {
  const warnings = [...pendingWarnings.values()];
  pendingWarnings.clear();
  for (const { location, description } of warnings) {
    if (reportedLocations.has(location)) continue;
    reportedLocations.add(location);
    logWarning(
      `the unnamed ${description} at ${location} was created after import, so each worker counts ` +
        'separately: pass name to share it among workers, or store: "memory://" to keep it private',
    );
  }
}

/**
 * Returns the identity of an unnamed limiter or event log that `callee` is creating, or `undefined`
 * if it stays private to this process because no module is being imported.
 * @internal
 */
export function deriveIdentity(
  owner: object,
  description: string,
  callee: Callee,
): string | undefined {
  if (!needsIdentity()) return undefined;
  const { callers, isImporting } = findCallers(callee);
  if (isImporting) return buildIdentity(callers, description);
  if (isPoolWorker) scheduleWarning(owner, callers[0], description);
  return undefined;
}

/**
 * Returns the identity of a web adapter's limiter, which is shared whenever it is created. Call it
 * synchronously, once per limiter, when the user creates the adapter.
 * @internal
 */
export function deriveAdapterIdentity(description: string): string | undefined {
  if (!needsIdentity()) return undefined;
  const { callers } = findCallers(deriveAdapterIdentity);
  const identity = buildIdentity(callers, description);
  // The first one that a request creates may be a lazy singleton.
  if (identity.endsWith("#2") && isInsideRequest()) {
    logWarning(
      `${description} middleware is created in each request at ${formatLocation(callers[0])}, so ` +
        "each request has its own budget and nothing is limited: create it once, at startup",
    );
  }
  return identity;
}

function isInsideRequest(): boolean {
  const serverFile = /^node:_http_server$|[\\/]router([\\/]lib)?[\\/]layer\.js$/;
  return captureCallSites().some((site) => serverFile.test(getFilePath(site)));
}

/**
 * Cancels the warning that `owner` is private.
 * @internal
 */
export function markAsShared(owner: object): void {
  pendingWarnings.delete(owner);
}
