// Reads the arguments of `fetch` without consuming their body. They are passed on as they are, so
// that options that only one implementation knows, such as undici's `dispatcher`, still apply.

import { toHeaderList } from "../header-list.js";

/** @internal */
export class FetchArguments {
  readonly #input: string | URL | Request;
  readonly #init: RequestInit | undefined;
  readonly #request: Request | undefined;

  constructor(input: string | URL | Request, init: RequestInit | undefined) {
    this.#input = input;
    this.#init = init;
    this.#request = typeof input === "object" && "url" in input ? input : undefined;
  }

  get url(): string {
    return this.#request?.url ?? String(this.#input);
  }

  get signal(): AbortSignal | undefined {
    const signal = this.#init?.signal;
    return signal === undefined ? this.#request?.signal : (signal ?? undefined);
  }

  get headers(): [string, string][] {
    return toHeaderList(new Headers(this.#init?.headers ?? this.#request?.headers));
  }

  /** Whether the body can be read only once. */
  get hasStreamBody(): boolean {
    return Symbol.asyncIterator in Object(this.#init?.body);
  }

  /** Returns a request that a user's function may consume. It omits a stream body. */
  copyRequest(): Request {
    const body = this.hasStreamBody ? undefined : this.#init?.body;
    // A signal would gain one listener per copy.
    return new Request(this.#request?.clone() ?? this.#input, {
      ...this.#init,
      body,
      signal: null,
    });
  }

  /** With `keepsBody`, the request can be sent again. */
  send(fetchFunction: typeof fetch, keepsBody: boolean): Promise<Response> {
    const input = keepsBody && this.#request?.body ? this.#request.clone() : this.#input;
    return fetchFunction(input, this.#init);
  }
}
