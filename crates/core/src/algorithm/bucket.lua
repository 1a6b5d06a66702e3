-- The Lua port of bucket.rs. The level is whole permits plus a fraction, in units of 1/period.

local WHOLE, FRACTION, CHARGED_AT, RATE = 1, 2, 3, 4

-- The quotient and remainder of a * b / divisor, exact although a * b may not be.
local function multiply_divide(a, b, divisor)
  local product = a * b
  if product < MAX_TIME_MICROS then
    local remainder = product % divisor
    return (product - remainder) / divisor, remainder
  end
  if a < b then a, b = b, a end
  local a_remainder = math.fmod(a, divisor)
  local a_quotient, whole, remainder = (a - a_remainder) / divisor, 0, 0
  while b > 0 do
    local digit = math.fmod(b, 8)
    b = (b - digit) / 8
    local sum, shifted = remainder + a_remainder * digit, a_remainder * 8
    remainder, a_remainder = sum % divisor, shifted % divisor
    whole = whole + a_quotient * digit + (sum - remainder) / divisor
    a_quotient = a_quotient * 8 + (shifted - a_remainder) / divisor
  end
  return whole, remainder
end

local function subtract_level(whole, fraction, by_whole, by_fraction, period)
  whole, fraction = whole - by_whole, fraction - by_fraction
  if fraction < 0 then whole, fraction = whole - 1, fraction + period end
  if whole < 0 then return 0, 0 end
  return whole, fraction
end

local function time_to_drain(whole, fraction, period, rate)
  local time, remainder = multiply_divide(whole, period, rate)
  remainder = remainder + fraction
  return time + (remainder + -remainder % rate) / rate
end

local function apply_bucket(rule, now, demand, amount, _, charge_expiry)
  local period, whole, fraction, charged_at, rate = rule.period, rule[WHOLE], rule[FRACTION], rule[CHARGED_AT], rule[RATE]
  if charge_expiry then
    local refund, refund_fraction = amount, 0
    if charge_expiry < MAX_TIME_MICROS then
      local undrained, undrained_fraction = multiply_divide(max(charge_expiry - charged_at, 0), rate, period)
      if undrained < amount then refund, refund_fraction = undrained, undrained_fraction end
    end
    whole, fraction = subtract_level(whole, fraction, refund, refund_fraction, period)
    rule[WHOLE], rule[FRACTION], amount = whole, fraction, 0
  end
  if whole + fraction > 0 then
    local drained, drained_fraction = multiply_divide(now - charged_at, rate, period)
    whole, fraction = subtract_level(whole, fraction, drained, drained_fraction, period)
  end
  if whole + fraction == 0 then rate = rule.count end

  local wait = 0
  local excess = demand and whole + demand - rule.capacity
  if excess and (excess > 0 or (excess == 0 and fraction > 0)) then
    wait = time_to_drain(excess, fraction, period, rate)
  elseif amount > 0 then
    whole, rate = whole + amount, rule.count
    if whole >= MAX_DEBT then whole, fraction = MAX_DEBT, 0 end
    rule[WHOLE], rule[FRACTION], rule[CHARGED_AT], rule[RATE] = whole, fraction, now, rate
  end
  return fraction > 0 and whole + 1 or whole, wait, time_to_drain(whole, fraction, period, rate)
end

ALGORITHMS[BUCKET] = { apply = apply_bucket, is_valid = function(rule) return rule[RATE] > 0 end }
