// Load time and package size.

import { execFileSync } from "node:child_process";
import { readFileSync, statSync } from "node:fs";
import { median, print, versioned } from "./harness.mjs";

const cwd = new URL("../../", import.meta.url);

function measureRequireMs(name) {
  const source = `const start = performance.now(); require("${name}"); performance.now() - start`;
  return Number(execFileSync(process.execPath, ["--print", source], { cwd, encoding: "utf8" }));
}

export function benchmarkFootprint() {
  const rounds = Array.from({ length: 7 }, () =>
    ["paceline/express", "express-rate-limit"].map(measureRequireMs),
  );
  const [ours, value] = [0, 1].map((index) => median(rounds.map((round) => round[index])));
  print("footprint", "Node, loading the middleware", "ms", ours, {
    peer: versioned("express-rate-limit"),
    value,
  });
  const { version } = JSON.parse(readFileSync(new URL("package.json", cwd), "utf8"));
  print(
    "footprint",
    "Node, the tarball",
    "MB",
    statSync(new URL(`dist/paceline-${version}.tgz`, cwd)).size / 1e6,
  );
}
