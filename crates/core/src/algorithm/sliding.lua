-- The Lua port of sliding.rs. The older groups are packed in a string.

local TOTAL, NEWEST_AT, NEWEST_HITS, DEBT_PER_PERIOD = 1, 2, 3, 4

local function push_group(state, time, hits, granularity)
  local total, newest_at = state[TOTAL], state[NEWEST_AT]
  if total > 0 and newest_at >= time - time % granularity then
    state[NEWEST_HITS] = state[NEWEST_HITS] + hits
    if time > newest_at then state[NEWEST_AT] = time end
  else
    if total > 0 then state[OLDER_GROUPS] = state[OLDER_GROUPS] .. pack(GROUP_FORMAT, newest_at, state[NEWEST_HITS]) end
    state[NEWEST_AT], state[NEWEST_HITS] = time, hits
  end
  state[TOTAL] = total + hits
end

-- Replaces each group with transform(time, hits), and drops the empty ones.
local function map_groups(state, transform)
  if state[TOTAL] == 0 then return end
  local groups, kept = state[OLDER_GROUPS] .. pack(GROUP_FORMAT, state[NEWEST_AT], state[NEWEST_HITS]), {}
  state[TOTAL] = 0
  for offset = 1, #groups, GROUP_SIZE do
    local time, hits = transform(unpack_at(GROUP_FORMAT, groups, offset))
    if hits > 0 then
      kept[#kept + 1] = pack(GROUP_FORMAT, time, hits)
      state[TOTAL], state[NEWEST_AT], state[NEWEST_HITS] = state[TOTAL] + hits, time, hits
    end
  end
  state[OLDER_GROUPS] = table.concat(kept, '', 1, #kept - 1)
end

-- Paying off a debt terminates only if the groups add up to the total.
local function is_valid_sliding_state(state)
  if state[DEBT] == 0 then return true end
  local total = state[NEWEST_HITS]
  for offset = 1, #state[OLDER_GROUPS], GROUP_SIZE do
    total = total + select(2, unpack_at(GROUP_FORMAT, state[OLDER_GROUPS], offset))
  end
  return total == state[TOTAL] and total < 2 ^ 40 and state[DEBT_PER_PERIOD] > 0 and state[DEBT_PER_PERIOD] <= total
end

-- Returns the time of the oldest remaining group.
local function expire_groups(state, period, now)
  local offset, oldest_at = 1, 0
  while state[TOTAL] > 0 do
    local time, hits, in_older = state[NEWEST_AT], state[TOTAL], offset <= #state[OLDER_GROUPS]
    if in_older then time, hits = unpack_at(GROUP_FORMAT, state[OLDER_GROUPS], offset) end
    oldest_at = time
    if time + period > now then break end

    local debt, debt_per_period = state[DEBT], state[DEBT_PER_PERIOD]
    local period_count = debt > 0 and min(floor(debt / debt_per_period), floor((now - state[NEWEST_AT]) / period)) or 0
    if period_count > 0 and state[TOTAL] == debt_per_period then
      state[DEBT], state[OLDER_GROUPS], offset = debt - period_count * debt_per_period, sub(state[OLDER_GROUPS], offset), 1
      map_groups(state, function(old_time, old_hits) return old_time + period_count * period, old_hits end)
    else
      if in_older then offset = offset + GROUP_SIZE end
      state[TOTAL] = state[TOTAL] - hits
      local paid = debt > 0 and min(debt, debt_per_period - state[TOTAL]) or 0
      if paid > 0 then
        push_group(state, time + period, paid, 1)
        state[DEBT] = debt - paid
      end
    end
  end
  if offset > 1 then state[OLDER_GROUPS] = sub(state[OLDER_GROUPS], offset) end
  return oldest_at
end

local function time_until_release(state, period, now, nth)
  local total, period_count, time = state[TOTAL], 0, state[NEWEST_AT]
  if nth > total then
    period_count = ceil((nth - total) / state[DEBT_PER_PERIOD])
    nth = nth - period_count * state[DEBT_PER_PERIOD]
  end
  if nth <= total - state[NEWEST_HITS] then
    local offset, hits = 1, 0
    while nth > 0 and offset <= #state[OLDER_GROUPS] do
      time, hits, offset = unpack_at(GROUP_FORMAT, state[OLDER_GROUPS], offset)
      nth = nth - hits
    end
  end
  return time + period - now + period_count * period
end

local function apply_sliding(rule, now, demand, amount, timestamp_offset, charge_expiry)
  local count, period = rule.count, rule.period
  local oldest_at = rule[TOTAL] > 0 and expire_groups(rule, period, now)
  local wait = 0
  if count == 0 then
    wait = MAX_TIME_MICROS
  elseif charge_expiry then
    if now < charge_expiry then
      amount, rule[DEBT] = max(amount - rule[DEBT], 0), max(rule[DEBT] - amount, 0)
      map_groups(rule, function(time, hits)
        if time + period >= charge_expiry then hits, amount = hits - amount, 0 end
        return time, hits
      end)
    end
  elseif demand and rule[TOTAL] + rule[DEBT] + demand > count then
    local period_count, remainder = 0, demand
    if demand > count then period_count, remainder = split_into_periods(demand, count) end
    local excess = rule[TOTAL] + rule[DEBT] + remainder - count
    if excess == 1 then
      wait = oldest_at + period - now
    elseif excess > 1 then
      wait = time_until_release(rule, period, now, excess)
    end
    wait = wait + period_count * period
  elseif amount > 0 then
    local debt, available = rule[DEBT] + amount, count - rule[TOTAL]
    if debt > MAX_DEBT then debt = MAX_DEBT end
    local paid = debt <= available and debt or max(available, 0)
    if paid > 0 then push_group(rule, now + timestamp_offset, paid, rule.granularity) end
    rule[DEBT], rule[DEBT_PER_PERIOD] = debt - paid, count
  end

  local total, debt = rule[TOTAL], rule[DEBT]
  if debt > 0 then return total + debt, wait, time_until_release(rule, period, now, total + debt) end
  return total, wait, total > 0 and rule[NEWEST_AT] + period - now or 0
end

ALGORITHMS[SLIDING] = { apply = apply_sliding, is_valid = is_valid_sliding_state }
