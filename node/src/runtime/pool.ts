// Detects worker pools. The core keeps the usage of a pool's default limiters in shared memory.

import cluster from "node:cluster";
import { subscribe } from "node:diagnostics_channel";
import { existsSync, readFileSync } from "node:fs";
import { isMainThread } from "node:worker_threads";
import { joinPool, removeEndedPools } from "../../native/index.js";
import { ConfigError } from "../errors.js";
import { describeValue } from "../validation.js";
import { jestSandboxId } from "./jest.js";

const INITIAL_ENVIRONMENT_PATH = "/proc/self/environ";

function isSharingEnabled(): boolean {
  const value = process.env.PACELINE_SHARE_WORKERS || "1";
  if (value !== "0" && value !== "1") {
    throw new ConfigError(`PACELINE_SHARE_WORKERS must be 0 or 1, got ${describeValue(value)}`);
  }
  return value === "1" && jestSandboxId === undefined;
}

function isClusterWorker(): boolean {
  if (isMainThread) return cluster.isWorker;
  // Node deletes NODE_UNIQUE_ID at startup, so `cluster.isWorker` is false on every other thread.
  return (
    existsSync(INITIAL_ENVIRONMENT_PATH) &&
    /(^|\0)NODE_UNIQUE_ID=/.test(readFileSync(INITIAL_ENVIRONMENT_PATH, "latin1"))
  );
}

/** Separates the apps of a PM2 daemon, which is the cluster primary of all of them. */
function getPoolLabel(): string {
  const { exec_mode: mode, namespace, name, pm_exec_path: script } = process.env;
  return mode === "cluster_mode" ? JSON.stringify([namespace, name, script]) : "";
}

function joinPoolOnFirstFork(): void {
  const joinIfForked = (): void => {
    if (cluster.settings.exec !== undefined) joinPool(process.pid, "");
  };
  joinIfForked();
  // The channel publishes inside `cluster.fork()`, before the worker starts. The "fork" event is
  // emitted only when the primary next yields, but runtimes without the channel have it too.
  subscribe("child_process", joinIfForked);
  if (cluster.listenerCount("fork") < cluster.getMaxListeners()) cluster.once("fork", joinIfForked);
}

/** Whether this process is in a pool, or would be once it forks a worker. */
export const sharesWithWorkers: boolean = isSharingEnabled();
/** Whether this process is a worker that shares its default limiters. */
export const isPoolWorker: boolean = sharesWithWorkers && isClusterWorker();

removeEndedPools();
if (isPoolWorker) joinPool(process.ppid, getPoolLabel());
else if (sharesWithWorkers && isMainThread) joinPoolOnFirstFork();
