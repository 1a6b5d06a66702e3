const [module, settings] = process.argv.slice(2);
let run;

process.on("disconnect", () => process.exit());
process.on("message", async () => {
  run ??= await (await import(module)).prepare(JSON.parse(settings));
  process.send(await run());
});
