import assert from "node:assert/strict";
import { sendRequest, serveApp } from "./index.mjs";

/** Replaces `app.listen` in the docs' examples. */
export async function requestOnce(app) {
  let close;
  const { status } = await sendRequest(await serveApp({ after: (stop) => (close = stop) }, app));
  close();
  assert.ok(status < 500, `the example responded with ${status}`);
}
