// express-rate-limit's `identifier` option and its format of the draft-8 fields.

import { createHash } from "node:crypto";
import type { Request, Response } from "express";
import type { Decision } from "../decision.js";
import type { Adapter } from "../http/adapter.js";
import { andThen } from "../runtime/promises.js";
import { checkValue, isString } from "../validation.js";
import type { OptionsUsed } from "./options.js";

/** Separates parameters with spaces, and adds a digest of `key` to the policy. */
function formatCompatHeader(name: string, value: string, key: string): string {
  const nameEnd = value.lastIndexOf('"') + 1;
  const formatted = value.slice(0, nameEnd) + value.slice(nameEnd).replaceAll(";", "; ");
  if (name !== "RateLimit-Policy") return formatted;
  return `${formatted}; pk=:${btoa(createHash("sha256").update(key).digest("hex").slice(0, 12))}:`;
}

/** Returns express-rate-limit's default name for a policy, such as `100-in-15min`. */
function describePolicy({ limit, periodMs }: Decision): string {
  const [seconds, minutes, hours, days] = [1e3, 6e4, 36e5, 864e5].map((unit) => periodMs / unit);
  if (seconds < 60) return `${limit}-in-${seconds}sec`;
  if (minutes < 60) return `${limit}-in-${minutes}min`;
  if (hours < 24) return `${limit}-in-${hours}hr${hours > 1 ? "s" : ""}`;
  return `${limit}-in-${days}day${days > 1 ? "s" : ""}`;
}

/** @internal */
export function createHeaderStyleGetter({
  standardHeaders,
  ietf,
  identifier,
}: OptionsUsed): Adapter<Request, Response>["getHeaderStyle"] {
  const usesCompatFormat = standardHeaders === "draft-8";
  if (!usesCompatFormat && (ietf === undefined || identifier === undefined)) return undefined;
  return (request, response, { decision, key }) =>
    andThen(
      typeof identifier === "function" ? identifier(request, response) : identifier,
      (policyName) => {
        if (policyName !== undefined) checkValue("identifier", policyName, isString);
        if (!usesCompatFormat) return { policyName };
        return {
          policyName: policyName ?? describePolicy(decision),
          formatValue: (name: string, value: string) => formatCompatHeader(name, value, key),
        };
      },
    );
}
