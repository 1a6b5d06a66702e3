import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { createTempDirectory, ROOT } from "./index.mjs";

export const TOOLS_DIRECTORY = join(ROOT, "tests/node/tools/node_modules");

/** Writes `files`, a map from relative path to content, into `directory`. */
export function writeFiles(directory, files) {
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(directory, path)), { recursive: true });
    writeFileSync(join(directory, path), content);
  }
}

/** Creates a directory that holds `files` and can import Paceline and Express. */
export function createProject(files) {
  const directory = createTempDirectory();
  mkdirSync(join(directory, "node_modules"));
  symlinkSync(ROOT, join(directory, "node_modules/paceline"));
  symlinkSync(join(ROOT, "node_modules/express"), join(directory, "node_modules/express"));
  writeFiles(directory, files);
  return directory;
}
