// A login that limits wrong passwords by address and by user name. Correct ones are refunded.

import express from "express";
import { Limiter } from "paceline";
import { rateLimit } from "paceline/express";

const store = process.env.STORE ?? "memory://";
const byAddress = new Limiter("20/hour", { name: "login-address", store });
const byUser = new Limiter("5/15m", { name: "login-user", store });

// Normalize the name as the user lookup does, or "Alice" would get five more guesses.
const getUserName = ({ body }) => (typeof body?.user === "string" ? body.user.toLowerCase() : null);

// Each attempt is charged first and refunded if it succeeds, so parallel guesses gain nothing.
const guard = rateLimit({ limits: [[byAddress], [byUser, getUserName]], count: "failures" });

const passwords = new Map([["alice", "correct horse"]]);

const app = express();
app.post("/login", express.json(), guard, (request, response) => {
  const password = passwords.get(getUserName(request));
  response.sendStatus(password !== undefined && password === request.body.password ? 204 : 401);
});

const server = app.listen(process.env.PORT ?? 3000, "127.0.0.1", () => {
  console.log(`http://127.0.0.1:${server.address().port}`);
});
