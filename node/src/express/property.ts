// Express replaces the prototype of each request and response, which gives each its own V8 shape.
// A plain property read then misses its inline cache, and adding a property copies the whole shape.
// Either costs more than the decision, so the hot path does neither.

import { IncomingMessage } from "node:http";
import type { RequestState } from "../http/request-state.js";

/**
 * `object[name]`, without an inline cache.
 * @internal
 */
export const getProperty: <T extends object, K extends keyof T>(object: T, name: K) => T[K] =
  Reflect.get;

const statesByRequest = new WeakMap<object, RequestState>();
const installedGetters = new WeakSet<object>();

/** @internal */
export function getRequestState(request: object): RequestState | undefined {
  return statesByRequest.get(request);
}

function findState(request: object, propertyName: string): RequestState | undefined {
  let state = statesByRequest.get(request);
  while (state !== undefined && state.propertyName !== propertyName) state = state.previous;
  return state;
}

/** Finds Express's own request prototype, which its guide says to extend. */
function findExpressPrototype(object: object | null): object | undefined {
  if (object === null) return undefined;
  const parent = Reflect.getPrototypeOf(object);
  return parent === IncomingMessage.prototype ? object : findExpressPrototype(parent);
}

/** Adds the accessor `name` if the name is free. Returns whether `prototype` inherits it. */
function installAccessor(prototype: object | null, name: string): boolean {
  const base = findExpressPrototype(prototype);
  if (prototype === null || base === undefined) return false;
  if (name in prototype) {
    const getter = Reflect.getOwnPropertyDescriptor(base, name)?.get;
    return getter !== undefined && installedGetters.has(getter);
  }
  // A value that the app assigns applies until the next limiter runs.
  const assignments = new WeakMap<object, { value: unknown; state: RequestState | undefined }>();
  function get(this: object): unknown {
    const state = findState(this, name);
    const assignment = assignments.get(this);
    return assignment !== undefined && assignment.state === state ? assignment.value : state?.info;
  }
  function set(this: object, value: unknown): void {
    assignments.set(this, { value, state: findState(this, name) });
  }
  installedGetters.add(get);
  Object.defineProperty(base, name, { get, set, configurable: true });
  return true;
}

/**
 * Creates the function that stores a request's state and exposes it as the property `name`.
 * @internal
 */
export function createStateSetter(
  name: string,
): (request: object, response: unknown, state: RequestState) => void {
  let prototype: object | null = null;
  let hasAccessor = false;
  return (request, _response, state) => {
    if (Reflect.getPrototypeOf(request) !== prototype) {
      prototype = Reflect.getPrototypeOf(request);
      hasAccessor = installAccessor(prototype, name);
      // An own property that was assigned before the accessor existed would shadow it.
      Reflect.deleteProperty(request, name);
    }
    state.propertyName = name;
    statesByRequest.set(request, state);
    if (!hasAccessor) Reflect.set(request, name, state.info);
  };
}
