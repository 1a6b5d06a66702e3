#!/usr/bin/env node
// The `paceline` command.

import { runCommand } from "../native/index.js";

process.exitCode = runCommand(process.argv.slice(2));
