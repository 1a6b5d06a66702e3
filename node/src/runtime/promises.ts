// Helpers for values that are usually available synchronously.

/** A value, or a promise of it. */
export type Awaitable<T> = T | PromiseLike<T>;

export function isPromise<T>(value: Awaitable<T>): value is PromiseLike<T> {
  return typeof value === "object" && typeof (value as PromiseLike<T> | null)?.then === "function";
}

/** Calls `next` with `value` synchronously or, if `value` is a promise, when it is fulfilled. */
export function andThen<T, U>(value: Awaitable<T>, next: (value: T) => Awaitable<U>): Awaitable<U> {
  return isPromise(value) ? Promise.resolve(value).then(next) : next(value);
}

/** Calls `start`, and returns its result or exception as a promise. */
export function toPromise<T>(start: () => Awaitable<T>): Promise<T> {
  try {
    return Promise.resolve(start());
  } catch (error) {
    return Promise.reject(error);
  }
}

export function noop(): void {}
