import type { UnderlyingSource } from "node:stream/web";
import type { NativeOutgoingRequest } from "../../native/index.js";

/** Restores the properties that the `Response` constructor cannot set, on clones too. */
function copyMetadata(target: Response, source: Response): Response {
  return Object.defineProperties(target, {
    url: { value: source.url },
    redirected: { value: source.redirected },
    type: { value: source.type },
    clone: { value: () => copyMetadata(Response.prototype.clone.call(target), source) },
  });
}

/**
 * Returns an equivalent response that closes `request` when its body ends, fails or is cancelled.
 * @internal
 */
export function closeWithBody(response: Response, request: NativeOutgoingRequest): Response {
  const isEmpty = response.body === null || response.headers.get("content-length") === "0";
  if (isEmpty || !request.holdsSlot()) {
    request.close();
    return response;
  }
  const reader = (response.body as ReadableStream<Uint8Array>).getReader();
  const close = (): void => request.close();
  // Covers an abort or a connection error while nothing is reading.
  reader.closed.then(close, close);
  const source: UnderlyingSource<Uint8Array> = {
    async pull(controller) {
      request.setReading(true);
      const { done, value } = await reader.read().finally(() => request.setReading(false));
      if (done) controller.close();
      else controller.enqueue(value);
    },
    cancel: (reason) => reader.cancel(reason),
  };
  const body = new ReadableStream(source, { highWaterMark: 0 });
  const { status, statusText, headers } = response;
  // The constructor rejects a status above 599, which fetch does accept.
  const copy = new Response(body, { status: Math.min(status, 599), statusText, headers });
  if (status > 599) Object.defineProperty(copy, "status", { value: status });
  return copyMetadata(copy, response);
}
