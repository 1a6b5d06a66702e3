// Each contender lives in a process of its own, so that none pays for another's heap or JIT state.

import { fork } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";

const ROUNDS = 9;

/** A package's name with its installed version. */
export function versioned(name) {
  const manifest = new URL(`../../node_modules/${name}/package.json`, import.meta.url);
  return `${name} ${JSON.parse(readFileSync(manifest, "utf8")).version}`;
}

export function median(values) {
  return values.toSorted((a, b) => a - b)[values.length >> 1];
}

export function print(row, name, unit, paceline, { peer, value, target, higher = false } = {}) {
  const round = (number) => (number === undefined ? null : Number(number.toPrecision(4)));
  const line = {
    row,
    case: name,
    unit,
    paceline: round(paceline),
    peer: peer ?? null,
    peer_value: round(value),
    higher_is_better: higher,
    target: target ?? null,
  };
  console.log(JSON.stringify(line));
}

async function requestSample(child, message) {
  const exitController = new AbortController();
  const stop = () => exitController.abort(new Error("a contender ended early"));
  child.once("exit", stop).send(message);
  const [result] = await once(child, "message", { signal: exitController.signal });
  child.off("exit", stop);
  return result;
}

/**
 * Alternates the contenders, after a round to warm up, and returns each one's computeMedians. The module's
 * `prepare(settings)` returns the function that runs one round and returns its measurements.
 */
export async function compete(module, contenders, { rounds = ROUNDS, warm = true } = {}) {
  const entries = Object.entries(contenders).map(([name, settings]) => {
    const child = fork(
      new URL("contender.mjs", import.meta.url),
      [module, JSON.stringify(settings)],
      {
        execArgv: ["--expose-gc"],
      },
    );
    return { name, child, samples: [] };
  });
  try {
    for (let round = warm ? -1 : 0; round < rounds; round++) {
      for (const { child, samples } of entries) {
        const measurements = await requestSample(child, "run");
        if (round >= 0) samples.push(measurements);
      }
    }
  } finally {
    for (const { child } of entries) child.kill();
  }
  const computeMedians = (samples) =>
    Object.fromEntries(
      Object.keys(samples[0]).map((field) => [field, median(samples.map((s) => s[field]))]),
    );
  return Object.fromEntries(entries.map(({ name, samples }) => [name, computeMedians(samples)]));
}

/** The IPv4 address of client `n`, as a new flat string with no cached hash, like a parsed header. */
export function address(n) {
  return [10, n >> 16, (n >> 8) & 255, n & 255].join(".");
}

export function createRandomKeys(count, clients, createKey = address) {
  return Array.from({ length: count }, () => createKey(Math.floor(Math.random() * clients)));
}

/** Fails a round in which the limit did not do what its case says. */
export function expectAdmitted(admitted, calls, admits) {
  if (admitted !== (admits ? calls : 0)) throw new Error(`admitted ${admitted} of ${calls}`);
}

const toHex = (n, width) => n.toString(16).padStart(width, "0");
const scramble = (n) => Math.imul(n + 1, 0x9e3779b1) >>> 0;

/** Builds the key of client `n` as a new flat string, for each key shape. */
export const KEY_SHAPES = {
  IPv4: address,
  "14-byte": (n) => ["user:", String(1e8 + n)].join(""),
  "36-byte": (n) => [toHex(scramble(n), 8), "4e1c", "4b7a", "9d03", toHex(n, 12)].join("-"),
  "non-ASCII": (n) => ["пользователь", n].join(":"),
};
