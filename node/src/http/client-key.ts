import { MAX_KEY_BYTES, NativeClients, Slot } from "../../native/index.js";
import { translateErrors } from "../errors.js";
import { numericSlots, readAscii } from "../runtime/call-buffer.js";
import { engine } from "../runtime/engine.js";
import type { ClientKeyOptions } from "./options.js";

/**
 * The key of a peer that has no IP address.
 * @internal
 */
export const UNKNOWN_CLIENT = "unknown";

/**
 * Computes a request's default key, which the client cannot choose.
 * @internal
 */
export class ClientKeyResolver {
  readonly #native: NativeClients;
  readonly #computeKey: (peer: string, forwardedFor?: string) => void;
  readonly #usesWholeAddress: boolean;

  constructor({ trustedProxies = 0, ipv6Subnet }: ClientKeyOptions) {
    const [hops, ranges] =
      typeof trustedProxies === "number" ? [trustedProxies] : [0, [...trustedProxies]];
    this.#usesWholeAddress = ipv6Subnet === false;
    const prefixLength = ipv6Subnet === false ? 128 : ipv6Subnet;
    this.#native = translateErrors(() => new NativeClients(hops, ranges, prefixLength));
    this.#computeKey = this.#native.createKeyFunction(engine);
  }

  /** Like {@link getKey}, for a `peer` that the operating system formatted. */
  getSocketKey(peer: string | undefined, forwardedFor: string | string[] | undefined): string {
    // A socket's IPv4 address is already canonical, which saves a native call.
    if (forwardedFor === undefined && peer !== undefined && !peer.includes(":")) return peer;
    return this.getKey(peer, forwardedFor?.toString());
  }

  getKey(peer = "", forwardedFor?: string): string {
    // The header is read from the right, so truncating its start drops no trusted entry.
    this.#computeKey(peer, forwardedFor?.slice(-MAX_KEY_BYTES));
    const length = numericSlots[Slot.StringLength];
    if (numericSlots[Slot.Flag] === 1) return peer.slice(-length);
    const key = readAscii(length);
    return this.#usesWholeAddress ? key.replace("/128", "") : key;
  }

  reportIgnoredForwarding(): void {
    this.#native.reportIgnoredForwarding();
  }
}
