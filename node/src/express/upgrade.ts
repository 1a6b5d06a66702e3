// Node passes WebSocket handshakes to the server's `upgrade` event, where no middleware runs.

import { type IncomingMessage, ServerResponse } from "node:http";
import type { Socket } from "node:net";
import type { Duplex } from "node:stream";
import { noop } from "../runtime/promises.js";

/**
 * Calls `checkRequest` with a response that writes to `socket` and then closes it. If the result is
 * true, `socket` is left open for the handshake, and the response closes with it.
 * @internal
 */
export async function checkUpgrade(
  request: IncomingMessage,
  socket: Duplex,
  checkRequest: (response: ServerResponse) => Promise<boolean>,
): Promise<boolean> {
  // Node has removed its own listener, so a connection reset would be an uncaught exception.
  socket.on("error", noop);
  const response = new ServerResponse(request);
  response.shouldKeepAlive = false;
  response.assignSocket(socket as Socket);
  response.once("finish", () => socket.end(() => socket.destroy()));
  if (!(await checkRequest(response))) return false;
  response.detachSocket(socket as Socket);
  if (socket.destroyed) response.emit("close");
  else socket.once("close", () => response.emit("close"));
  return !socket.destroyed;
}
