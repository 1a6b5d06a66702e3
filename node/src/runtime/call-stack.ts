import { fileURLToPath } from "node:url";

/** A function or class that is on the stack. */
export type Callee = ((...args: never[]) => unknown) | (new (...args: never[]) => unknown);

/** Returns the frames that led to `callee`, innermost first, or none if `Error` is frozen. */
export function captureCallSites(callee: Callee = captureCallSites): NodeJS.CallSite[] {
  const holder: { stack?: unknown } = {};
  const { prepareStackTrace, stackTraceLimit } = Error;
  Reflect.set(Error, "prepareStackTrace", (_error: Error, sites: NodeJS.CallSite[]) => sites);
  Reflect.set(Error, "stackTraceLimit", Infinity);
  Error.captureStackTrace(holder, callee);
  const { stack } = holder;
  Reflect.set(Error, "prepareStackTrace", prepareStackTrace);
  Reflect.set(Error, "stackTraceLimit", stackTraceLimit);
  return Array.isArray(stack) ? stack : [];
}

/** Returns the path of a frame's file, the name of a built-in module, or `""` for native code. */
export function getFilePath(site: NodeJS.CallSite): string {
  const name = site.getFileName() ?? "";
  return name.startsWith("file://") ? fileURLToPath(name) : name;
}
