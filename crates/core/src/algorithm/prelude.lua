-- The Lua port of mod.rs. Numbers are doubles, so every value stays below 2^53.
--
-- An algorithm has two functions on the state in rule[1..6]: four numbers, the debt and a string.
--   apply(rule, now, demand, amount, timestamp_offset, charge_expiry) -> used, wait, reset_after
--     With `demand`, it charges `amount` if `demand` fits. With `charge_expiry`, it refunds `amount`.
--     With neither, it charges `amount` unconditionally.
--   is_valid(rule) -> whether `apply` terminates on a state that was read from a record

local ALGORITHMS = {}
local DEBT, OLDER_GROUPS = 5, 6
local MAX_TIME_MICROS, MAX_DEBT = 2 ^ 52, 2 ^ 51
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

-- The number of full periods that `demand` needs at `count` a period, and the remainder.
local function split_into_periods(demand, count)
  local period_count = floor((demand - 1) / count)
  return period_count, demand - period_count * count
end
