import express from "express";
import { rateLimit } from "paceline/express";
import listen from "./app.cjs";

listen(express, rateLimit);
