import { TestMode } from "../native/index.js";
import { engine } from "./runtime/engine.js";
import { isClock, type ManualClock } from "./store.js";
import { checkValue } from "./validation.js";

/** Call it, or declare it with `using`, to end the test mode. */
export type Restore = (() => void) & Disposable;

// Strong references, so that garbage collection of a `Restore` does not end its mode.
const activeModes = new Set<TestMode>();

function activateMode(mode: TestMode): Restore {
  activeModes.add(mode);
  const restore = (): void => {
    activeModes.delete(mode);
    mode.end();
  };
  return Object.assign(restore, { [Symbol.dispose]: restore });
}

/** Points every limiter of this thread, existing ones too, at fresh memory until restored. */
export function isolated(clock?: ManualClock): Restore {
  if (clock !== undefined) checkValue("clock", clock, isClock);
  return activateMode(TestMode.isolated(engine, clock?.native));
}

/** Makes every limiter of this thread admit everything until restored. */
export function disabled(): Restore {
  return activateMode(TestMode.disabled(engine));
}
