// Memory shared by JavaScript and Rust. Hot paths pass their values here, because Node-API
// arguments and results cost about as much as a decision.

import { MAX_KEY_BYTES, SLOT_COUNT } from "../../native/index.js";

// Bun moves a small typed array that has no ArrayBuffer yet, which would leave Rust's pointer stale.
const slots = new Float64Array(new ArrayBuffer(SLOT_COUNT * Float64Array.BYTES_PER_ELEMENT));
/** Receives a client key or header values, which are far shorter than this. */
const bytes = Buffer.alloc(4 * MAX_KEY_BYTES);

export { bytes as stringBytes, slots as numericSlots };

/** Reads `length` ASCII characters from offset 0. */
export function readAscii(length: number): string {
  return bytes.toString("latin1", 0, length);
}
