// This must compile with no web framework's types installed.
import {
  attemptAll,
  type Decision,
  EventLog,
  Limiter,
  ManualClock,
  rateLimit,
  Store,
} from "paceline";
import { rateLimitFetch } from "paceline/client";
import { isolated } from "paceline/testing";

const api = new Limiter("1/s", { store: new Store("memory://", { clock: new ManualClock(0) }) });
export const decision: Decision = await api.acquire(7n, { cost: 2, signal: AbortSignal.abort() });
export const parts: readonly Decision[] = (await attemptAll([[api, "a", 2]])).parts;
export const counted: boolean = (await new EventLog("1/s").add("a", 1)).counted;
using _restore = isolated();

const length = async (text: string) => text.length;
export const raised: number = await rateLimit("1/s", length, { key: (text) => text.trim() })("a");
export const fallback: number | string = await rateLimit(api, length, { onLimit: (text) => text })(
  "a",
);
// @ts-expect-error: a dropped call gives undefined
export const dropped: number = await rateLimit("1/s", length, { onLimit: "drop" })("a");
// @ts-expect-error: the arguments keep their types
await rateLimit("1/s", length)(5);
// @ts-expect-error: unknown option
new Limiter("1/s", { blockFor: 5 });

export const result: number = await api.run(async ({ signal }) => Number(signal.aborted), {
  key: 1,
});
await using permit = await api.acquirePermit("a", { priority: 1 });
await permit.decision.settle(1);
for await (const item of api.pace(["a"], "", { cost: (text) => text.length })) item.trim();
export const limitedFetch: typeof fetch = rateLimitFetch("1/s", {
  cost: (request) => request.url.length,
});
