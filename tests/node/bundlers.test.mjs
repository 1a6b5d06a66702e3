// Production builds of an app that installed the packed tarball.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { promisify } from "node:util";
import {
  collectStatuses,
  createTempDirectory,
  ROOT,
  runNode,
  startServer,
} from "./support/index.mjs";
import { TOOLS_DIRECTORY, writeFiles } from "./support/project.mjs";
import { findFreePort } from "./support/redis.mjs";

const { version } = JSON.parse(readFileSync(join(ROOT, "package.json"), "utf8"));
const requireTool = createRequire(TOOLS_DIRECTORY);

// Next.js resolves its own packages only inside its root, so the app is beside the tools.
const cwd = mkdtempSync(join(TOOLS_DIRECTORY, "../app-"));
after(() => rmSync(cwd, { recursive: true }));
const packageDirectory = join(cwd, "node_modules/paceline");
mkdirSync(packageDirectory, { recursive: true });
const tarball = join(ROOT, `dist/dev/paceline-${version}.tgz`);
execFileSync("tar", ["-xzf", tarball, "--strip-components=1", "-C", packageDirectory]);

writeFiles(cwd, {
  "package.json": "{}",
  // Turns off the update check, which uses the network, and a warning about two lockfiles.
  "next.config.js": `module.exports = {
    experimental: { agentUpgrade: false },
    outputFileTracingRoot: ${JSON.stringify(join(cwd, ".."))},
  };`,
  "server.mjs": `import { createServer } from "node:http";
    import { Limiter } from "paceline";
    const limiter = new Limiter("2/hour");
    const server = createServer((request, response) => response.writeHead(limiter.tryAcquireSync() ? 200 : 429).end());
    server.listen(0, "127.0.0.1", () => console.log("http://127.0.0.1:" + server.address().port));`,
  "app/limited/route.js": `import { Limiter } from "paceline";
    const limiter = new Limiter("2/hour");
    export async function GET() {
      return new Response(null, { status: (await limiter.tryAcquire()) ? 200 : 429 });
    }`,
});

async function assertLimited(url, path = "/") {
  assert.deepEqual(await collectStatuses(url, path, path, path), [200, 200, 429]);
}

const BUNDLERS = {
  async esbuild(outfile) {
    const options = { entryPoints: [join(cwd, "server.mjs")], outfile, platform: "node" };
    return (await requireTool("esbuild").build({ ...options, bundle: true, minify: true }))
      .warnings;
  },
  async webpack(outfile) {
    const stats = await promisify(requireTool("webpack"))({
      context: cwd,
      entry: "./server.mjs",
      mode: "production",
      target: "node",
      output: { path: join(outfile, ".."), filename: "server.js" },
    });
    return [...stats.compilation.errors, ...stats.compilation.warnings];
  },
};

for (const [name, buildBundle] of Object.entries(BUNDLERS)) {
  test(`a bundle from ${name} finds the installed addon, or names the file to deploy`, async (t) => {
    const bundle = join(cwd, name, "server.js");
    assert.deepEqual(await buildBundle(bundle), []);
    await assertLimited(await startServer(t, bundle));

    const deployment = createTempDirectory();
    cpSync(bundle, join(deployment, "server.js"));
    const nativeDirectory = join(packageDirectory, "node/native");
    const addon = readdirSync(nativeDirectory).find((file) => file.endsWith(".node"));
    await assert.rejects(runNode(["server.js"], { cwd: deployment }), ({ stderr }) =>
      stderr.includes(`or copy ${addon} into ${deployment}`),
    );
    cpSync(join(nativeDirectory, addon), join(deployment, addon));
    await assertLimited(await startServer(t, "server.js", { cwd: deployment }));
  });
}

test("a Next.js production build serves a limited route", async (t) => {
  const next = join(TOOLS_DIRECTORY, "next/dist/bin/next");
  const env = {
    ...process.env,
    NODE_TEST_CONTEXT: undefined,
    NEXT_TELEMETRY_DISABLED: "1",
    NEXT_IGNORE_INCORRECT_LOCKFILE: "1",
  };
  const { stdout, stderr } = await runNode([next, "build"], { cwd, env, timeout: 300_000 });
  assert.doesNotMatch(stdout + stderr, /node_modules\/paceline/);
  const port = await findFreePort();
  const args = [next, "start", "--hostname", "127.0.0.1", "--port", port];
  const server = spawn(process.execPath, args, { cwd, env, stdio: ["ignore", "pipe", "inherit"] });
  t.after(() => server.kill() && once(server, "exit"));
  for await (const line of createInterface(server.stdout)) if (line.includes("Ready")) break;
  await assertLimited(`http://127.0.0.1:${port}`, "/limited");
});
