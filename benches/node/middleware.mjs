// The time that a limiter adds to a request.

import { execFile } from "node:child_process";
import cluster from "node:cluster";
import { once } from "node:events";
import { createServer, IncomingMessage, ServerResponse } from "node:http";
import { Socket } from "node:net";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import {
  address,
  compete,
  createRandomKeys,
  expectAdmitted,
  print,
  versioned,
} from "./harness.mjs";
import { APPS, CLIENT_COUNT, PEERS } from "./web-apps.mjs";

const BATCH_SIZE = 100;
const BATCH_COUNT = 100;

/** Creates Node's own request and response, without a network, for a client at `remoteAddress`. */
function createExchange(remoteAddress) {
  const socket = Object.defineProperty(new Socket(), "remoteAddress", { value: remoteAddress });
  // A 36-byte key for each client. Joining gives a flat string, like a parsed header.
  const apiKey = ["00000000-0000-4000-8", remoteAddress.padStart(16, "0")].join("");
  const request = Object.assign(new IncomingMessage(socket), {
    method: "GET",
    url: "/",
    headers: { host: "localhost", "x-api-key": apiKey },
    rawHeaders: ["host", "localhost", "x-api-key", apiKey],
  });
  return [request, new ServerResponse(request)];
}

// Express and Fastify finish limiting before the handler starts, so their timer runs from just
// before the limiter until then. For a refusal or another framework it stops at the response's end.
async function createTimedRound(settings) {
  let [startTime, elapsedMs, admittedCount] = [0, 0, 0];
  let resolveRequest;
  const stopTimer = () => {
    elapsedMs += performance.now() - startTime;
    resolveRequest();
  };
  const listener = await APPS[settings.framework](settings, {
    startTimer() {
      startTime = performance.now();
    },
    recordAdmission(canStopTimer) {
      admittedCount++;
      if (!canStopTimer || !settings.admits) return false;
      stopTimer();
      return true;
    },
  });
  async function sendRequests(addresses) {
    for (const [request, response] of addresses.map(createExchange)) {
      response.end = stopTimer;
      await new Promise((resolve) => {
        resolveRequest = resolve;
        listener(request, response);
      });
    }
  }
  await sendRequests(Array.from({ length: CLIENT_COUNT }, (_, index) => address(index)));
  return async () => {
    [elapsedMs, admittedCount] = [0, 0];
    for (let batch = 0; batch < BATCH_COUNT; batch++) {
      await sendRequests(createRandomKeys(BATCH_SIZE, CLIENT_COUNT));
    }
    const requestCount = BATCH_SIZE * BATCH_COUNT;
    expectAdmitted(admittedCount, requestCount, settings.admits || settings.contender === "none");
    return { micros: (elapsedMs * 1000) / requestCount };
  };
}

/** Runs the rounds in a cluster worker, whose limiter then uses the pool's shared memory. */
async function createWorkerRound(settings) {
  cluster.setupPrimary({ exec: fileURLToPath(import.meta.url), args: [JSON.stringify(settings)] });
  const worker = cluster.fork();
  await once(worker, "message");
  return async () => {
    worker.send("run");
    return (await once(worker, "message"))[0];
  };
}

async function createWrkRound(settings) {
  const server = createServer(await APPS[settings.framework](settings)).listen(0, "127.0.0.1");
  await once(server, "listening");
  return async () => {
    const url = `http://127.0.0.1:${server.address().port}/`;
    const { stdout } = await promisify(execFile)("wrk", ["-t1", "-c32", "-d1s", url]);
    if (stdout.includes("Non-2xx")) throw new Error(stdout);
    return { rate: Number(/Requests\/sec:\s*([\d.]+)/.exec(stdout)[1]) };
  };
}

export function prepare(settings) {
  if (settings.usesWrk) return createWrkRound(settings);
  return settings.usesPool ? createWorkerRound(settings) : createTimedRound(settings);
}

function compareContenders(settings) {
  const contenders = ["none", "peer", "paceline"].map((contender) => [
    contender,
    { ...settings, contender },
  ]);
  return compete(import.meta.url, Object.fromEntries(contenders));
}

async function reportAddedTime(row, description, target, settings) {
  const { framework, admits = true } = settings;
  const count = admits ? 1e6 : 1;
  const { none, peer, paceline } = await compareContenders({ ...settings, admits, count });
  // A refusal replaces the handler, so its time can be below the baseline: report all of it.
  const baseline = admits ? none.micros : 0;
  print(row, `${framework}, ${description}`, "µs", paceline.micros - baseline, {
    peer: versioned(PEERS[framework]),
    value: peer.micros - baseline,
    target,
  });
}

export async function measureDefaults() {
  for (const framework of ["Express", "Fastify"]) {
    await reportAddedTime("W2", "added time, admits", 3, { framework });
    await reportAddedTime("W2", "refuses, sending included", null, { framework, admits: false });
  }
}

export async function measureVariants() {
  for (const framework of ["Express", "Fastify"]) {
    await reportAddedTime("W3", "with a key function", 2, { framework, usesKey: true });
    await reportAddedTime("W3", "in a pool of workers", 2, { framework, usesPool: true });
  }
  for (const framework of ["NestJS", "Koa", "Hono", "Fetch"]) {
    // Neither hono-rate-limiter nor a Fetch handler has a default key.
    const usesKey = framework === "Hono" || framework === "Fetch";
    await reportAddedTime("W3", "added time, admits", 2, { framework, usesKey });
  }
}

export async function measureThroughput() {
  for (const framework of ["Express", "Fastify"]) {
    const { none, peer, paceline } = await compareContenders({
      framework,
      usesWrk: true,
      count: 1e9,
    });
    for (const [name, { rate }] of [
      [versioned(PEERS[framework]), peer],
      ["no limiter", none],
    ]) {
      print("wrk", `${framework}, requests a second`, "/s", paceline.rate, {
        peer: name,
        value: rate,
        higher: true,
      });
    }
  }
}

if (cluster.isWorker) {
  const runRound = await createTimedRound(JSON.parse(process.argv[2]));
  process.on("message", async () => process.send(await runRound()));
  process.send("ready");
}
