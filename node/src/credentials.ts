import { registerCallback } from "./runtime/callbacks.js";
import type { Awaitable } from "./runtime/promises.js";
import { describeError, isString } from "./validation.js";

/** A password, alone or with a user name. */
export type Credentials = string | { username?: string; password: string };

/** Returns the current credentials of a Redis store. */
export type CredentialsProvider = () => Awaitable<Credentials>;

async function fetchCredentials(
  provider: CredentialsProvider,
): Promise<Exclude<Credentials, string>> {
  const result = await provider();
  const { username, password } = typeof result === "string" ? { password: result } : Object(result);
  if (!isString[0](password) || (username !== undefined && !isString[0](username))) {
    // The message omits the value, which can contain a password.
    throw new TypeError("credentials must return a password or { username, password }");
  }
  return { username, password };
}

/**
 * Returns the id under which the core calls `provider`.
 * @internal
 */
export function registerCredentialsProvider(provider: CredentialsProvider): number {
  return registerCallback(
    ({ responder }) => {
      fetchCredentials(provider).then(
        ({ username, password }) => responder?.resolve(password, username),
        (error) => responder?.reject(describeError(error)),
      );
    },
    { isWeak: false },
  );
}
