// The declarations in index.d.ts are generated from crates/node.
module.exports = require("../dist/runtime/addon.js").loadAddon();
