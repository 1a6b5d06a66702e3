// Locates the native addon at run time. Bundlers cannot inline a `.node` file, so no module
// requires it statically, and the search starts from the file that actually holds this code.

import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, isAbsolute, join } from "node:path";
import { ConfigError } from "../errors.js";
import { captureCallSites, getFilePath } from "./call-stack.js";

const { version }: { version: string } = require("../../../package.json");

const ABI_SUFFIXES: Record<string, string[]> = { linux: ["-gnu", "-musl"], win32: ["-msvc"] };

function listPlatforms(): string[] {
  const suffixes = ABI_SUFFIXES[process.platform] ?? [""];
  return suffixes.map((suffix) => `${process.platform}-${process.arch}${suffix}`);
}

function resolveModule(specifier: string, fromFile: string): string | undefined {
  try {
    return createRequire(fromFile).resolve(specifier);
  } catch {
    return undefined;
  }
}

/** Yields existing addon files: beside `codeFile`, then in the installed package. */
function* findAddonFiles(codeFile: string): Generator<string> {
  const manifest = resolveModule("paceline/package.json", codeFile);
  const directories = [dirname(codeFile)];
  if (manifest !== undefined) directories.push(join(dirname(manifest), "node", "native"));
  for (const platform of listPlatforms()) {
    yield* directories.map((path) => join(path, `paceline.${platform}.node`)).filter(existsSync);
    const platformPackageFile = resolveModule(`paceline-${platform}`, manifest ?? codeFile);
    if (platformPackageFile !== undefined) yield platformPackageFile;
  }
}

/**
 * Loads the addon that matches this platform and this version of the package.
 * @internal
 */
export function loadAddon(): unknown {
  // Bundlers rewrite or drop `__filename`, but stack frames name the real file.
  const codeFile = captureCallSites().map(getFilePath).find(isAbsolute) ?? __filename;
  const failures: string[] = [];
  let cause: unknown;
  for (const file of findAddonFiles(codeFile)) {
    try {
      const addon: { VERSION?: string } = createRequire(codeFile)(file);
      if (addon.VERSION === version) return addon;
      failures.push(`${file} has version ${addon.VERSION}`);
    } catch (error) {
      cause ??= error;
      failures.push((error as Error).message);
    }
  }
  const [platform] = listPlatforms();
  throw new ConfigError(
    `cannot load the native addon of paceline ${version} for ${platform}` +
      `${failures.length > 0 ? ` (${failures.join("; ")})` : ""}: deploy node_modules with ` +
      `paceline and its optional dependency paceline-${platform}, or copy ` +
      `paceline.${platform}.node into ${dirname(codeFile)}`,
    { cause },
  );
}
