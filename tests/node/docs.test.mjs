// Runs every js block of the README and the docs, each as a module of its own.

import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { createTempDirectory, ROOT, runNode, startRedisForFile } from "./support/index.mjs";

const redis = await startRedisForFile();
const listMarkdownFiles = (directory) =>
  readdirSync(join(ROOT, directory))
    .filter((name) => name.endsWith(".md"))
    .map((name) => join(directory, name));

function findCodeBlocks(text, language) {
  return [...text.matchAll(new RegExp(`^\`\`\`${language}\\n(.*?)^\`\`\`$`, "gms"))].map(
    (match) => match[1],
  );
}

function localizeUrls(text, directory) {
  return text
    .replace(/redis:\/\/localhost(:6379)?/g, redis.url)
    .replace(/file:\/\/\/[\w/.-]+/g, `file://${directory}/limits`);
}

/** Turns `expression; // => value` into a check, and a server on port 3000 into one request. */
function addAssertions(source) {
  const body = source
    .replace(/^(\s*)(.+); \/\/ => (.+)$/gm, "$1assertEqual($2, $3);")
    .replace(/app\.listen\((3000|\{ port: 3000 \})\)/, "await requestOnce(app)")
    .replace(
      "serve({ fetch: app.fetch, port: 3000 })",
      "await requestOnce({ listen: (port, hostname) => serve({ fetch: app.fetch, port, hostname }) })",
    );
  return `${body}
    import { deepEqual as assertEqual } from "node:assert/strict";
    import { requestOnce } from ${JSON.stringify(import.meta.resolve("./support/request-once.mjs"))};`;
}

function createExampleDirectory() {
  const directory = createTempDirectory();
  mkdirSync(join(directory, "node_modules"));
  symlinkSync(ROOT, join(directory, "node_modules/paceline"));
  for (const name of readdirSync(join(ROOT, "node_modules"))) {
    symlinkSync(join(ROOT, "node_modules", name), join(directory, "node_modules", name));
  }
  return directory;
}

let exampleCount = 0;
for (const page of [...listMarkdownFiles("."), ...listMarkdownFiles("docs")]) {
  const text = readFileSync(join(ROOT, page), "utf8");
  for (const [index, source] of findCodeBlocks(text, "js").entries()) {
    exampleCount++;
    test(`${page}, example ${index + 1}`, async () => {
      const cwd = createExampleDirectory();
      const policy = findCodeBlocks(text, "toml").findLast((block) => block.includes("[limiters."));
      if (policy) writeFileSync(join(cwd, "limits.toml"), localizeUrls(policy, cwd));
      writeFileSync(join(cwd, "example.mjs"), addAssertions(localizeUrls(source, cwd)));
      await redis.command("FLUSHALL");
      await runNode(["example.mjs"], { cwd });
    });
  }
}

test("the docs have examples", () => assert.ok(exampleCount > 0));
