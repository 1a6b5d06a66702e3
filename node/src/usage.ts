/** One key's usage of one rule. */
export interface RuleUsage {
  /** The rule, as limit text. */
  rule: string;
  /** The rule's count, or a bucket's burst. */
  limit: number;
  /** Permits in use, debt included. */
  used: number;
  /** Permits that the rule would admit now, regardless of a block. */
  remaining: number;
  /** How long until nothing is used. */
  resetAfterMs: number;
}

/** One key's usage, as plain data. */
export interface Usage {
  /** One per rule of the key's limit. Empty for `unlimited`. */
  rules: RuleUsage[];
  /** 0 unless the key is blocked. */
  blockedForMs: number;
}

/** The options of `listKeys`. */
export interface ListKeysOptions {
  /** Lists only the keys that are blocked or have a rule with nothing remaining. */
  limitedOnly?: boolean;
  /** The maximum number of keys. Default: 100. */
  maxCount?: number;
}
