// `import` and `require` share the CommonJS code. This file adds only the default export.
export * from "./index.js";
export { rateLimit as default } from "./index.js";
