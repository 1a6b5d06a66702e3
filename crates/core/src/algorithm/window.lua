-- The Lua port of window.rs. For a calendar rule, `now` and `ends_at` are window numbers.

local USED, ENDS_AT, WINDOW_DEBT_PER_PERIOD = 1, 2, 3

local function apply_window(rule, now, demand, amount, _, charge_expiry)
  local count, length = rule.count, rule.window and 1 or rule.period
  local used, ends_at, debt_per_period, debt = rule[USED], rule[ENDS_AT], rule[WINDOW_DEBT_PER_PERIOD], rule[DEBT]
  if now >= ends_at then
    local skipped_count = debt > 0 and floor((now - ends_at) / length)
    if skipped_count and skipped_count < ceil(debt / debt_per_period) then
      local total_debt = debt - skipped_count * debt_per_period
      used = min(total_debt, debt_per_period)
      debt, ends_at = total_debt - used, ends_at + (skipped_count + 1) * length
    else
      ends_at, used, debt = 0, 0, 0
    end
  elseif rule.window and ends_at > now + 2 then
    ends_at, rule.is_clamped = now + 2, true
  end

  local wait = 0
  if count == 0 then
    wait = MAX_TIME_MICROS
  elseif charge_expiry then
    if ends_at == charge_expiry then
      local cancelled_debt = min(amount, debt)
      debt, used = debt - cancelled_debt, max(used - (amount - cancelled_debt), 0)
      if used == 0 then ends_at = 0 end
    end
  elseif demand and used + debt + demand > count then
    local period_count, remainder = 0, demand
    if demand > count then period_count, remainder = split_into_periods(demand, count) end
    if used == 0 then
      wait = period_count * length
    elseif used + debt + remainder <= count then
      wait = ends_at - now + (period_count - 1) * length
    else
      local excess = debt + remainder - count
      if excess > 0 then period_count = period_count + ceil(excess / debt_per_period) end
      wait = ends_at - now + period_count * length
    end
  elseif amount > 0 then
    if used == 0 then ends_at = now + length end
    local total_debt = debt + amount
    if used + total_debt <= count then
      used, debt = used + total_debt, 0
    else
      used, debt = max(used, count), min(total_debt, MAX_DEBT) - max(count - used, 0)
    end
    debt_per_period = count
  end

  rule[USED], rule[ENDS_AT], rule[WINDOW_DEBT_PER_PERIOD], rule[DEBT] = used, ends_at, debt_per_period, debt
  local reset_after = used > 0 and ends_at - now or 0
  if debt > 0 then reset_after = reset_after + ceil(debt / debt_per_period) * length end
  return used + debt, wait, reset_after
end

ALGORITHMS[FIXED] = { apply = apply_window, is_valid = function(rule) return rule[WINDOW_DEBT_PER_PERIOD] > 0 end }
ALGORITHMS[CALENDAR] = ALGORITHMS[FIXED]
