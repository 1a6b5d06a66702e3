require("./app.cjs")(require("express"), require("paceline/express").rateLimit);
