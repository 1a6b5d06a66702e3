// Frees the native limiters of collected `Limiter` objects after each full garbage collection.
// Creating a limiter also frees some, which covers code that never yields to the event loop.

import { engine } from "./engine.js";

let isWatching = false;

const sentinels = new FinalizationRegistry<void>(() => {
  isWatching = false;
  if (engine.freeCollectedLimiters() > 0) watchGarbageCollection();
});

/** Schedules a sweep after the next collection. Sweeps repeat while any limiter is alive. */
export function watchGarbageCollection(): void {
  if (!isWatching) sentinels.register({}, undefined);
  isWatching = true;
}
