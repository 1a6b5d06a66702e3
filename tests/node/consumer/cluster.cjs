const cluster = require("node:cluster");

if (cluster.isPrimary) {
  const workers = Array.from({ length: 4 }, () => cluster.fork());
  let listening = 0;
  cluster.on("listening", (_worker, { port }) => {
    if (++listening === workers.length) console.log(`http://127.0.0.1:${port}`);
  });
} else {
  console.log = () => {};
  require("./require.cjs");
}
