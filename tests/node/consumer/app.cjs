module.exports = function listen(express, rateLimit) {
  const app = express();
  app.use(rateLimit({ limit: "500/hour", name: "site", store: process.env.STORE }));
  app.get("/", (_request, response) => response.send("ok"));
  const server = app.listen(0, "127.0.0.1", () => {
    console.log(`http://127.0.0.1:${server.address().port}`);
  });
};
