-- The slow path: every operation, on any record. The Lua port of transaction.rs.

local CHARGE, PEEK, FORCE_CHARGE, REFUND, BLOCK, RESET, UNBLOCK = 0, 1, 2, 3, 4, 5, 6
local DONE, STALE_WINDOWS, UNREADABLE, REMOVED = 0, 1, 2, 3

local function get_key(item_index)
  return key_indexes and key_indexes[item_index] or item_index
end

-- Applies every rule of `limit` to the loaded record, and writes the item's response after `length`.
-- Returns whether `demand` fits, and the new length of the reply.
local function apply_rules(limit, length, demand, amount, timestamp_offset, charge_expiries)
  local fits = blocked_until <= now
  reply[length + 1] = now
  reply[length + 2] = fits and 0 or blocked_until - now
  reply[length + 3] = epoch
  for index = 1, #limit do
    local rule = limit[index]
    local used, wait, reset_after = ALGORITHMS[rule.kind].apply(
      rule, rule.window or now, demand, amount, timestamp_offset, charge_expiries and charge_expiries[index])
    if wait > 0 then fits, wait = false, min(wait, MAX_TIME_MICROS) end
    if reset_after > MAX_TIME_MICROS then reset_after = MAX_TIME_MICROS end
    if rule.window and reset_after > 0 then
      -- No calendar window is twice as long as `period`.
      rule.expires_at = rule.window_ends[reset_after]
        or min(rule.window_ends[2] + (reset_after - 2) * 2 * rule.period, 2 * MAX_TIME_MICROS)
      has_clock_stepped_back, rule.is_clamped = has_clock_stepped_back or rule.is_clamped, false
    else
      rule.expires_at = unix_time + reset_after
    end
    length = length + 3
    reply[length + 1] = used
    reply[length + 2] = wait
    reply[length + 3] = reset_after
  end
  return fits, length + 3
end

-- Whether all of the key's usage predates its last block, which has ended. Call it after apply_rules.
local function is_in_cooldown(item)
  local has_usage = false
  for _, rule in ipairs(item.limit) do
    if rule.expires_at > unix_time then
      if rule.expires_at + clock_offset + item.block_for > blocked_until + get_fill_time(rule) then return false end
      has_usage = true
    end
  end
  return has_usage and blocked_until > 0
end

-- Reads an item without charging it. It writes only to start a block or to save a clock offset.
local function check_item(key, item, length, may_block)
  load_record(key, item.limit)
  local fits, new_length = apply_rules(item.limit, length, item.demand, 0)
  local starts_block = may_block and not fits and item.block_for > 0 and blocked_until <= now and not is_in_cooldown(item)
  if starts_block then blocked_until, reply[length + 2] = now + item.block_for, item.block_for end
  if starts_block or has_clock_stepped_back then save_record(key, item.limit) end
  return fits, new_length
end

-- Charges the loaded record. A refusal discards the modified state by not saving it.
local function charge_item(key, item, length, demand)
  local amount = blocked_until <= now and item.cost or 0
  local fits, new_length = apply_rules(item.limit, length, demand, amount, item.timestamp_offset)
  if fits and (item.cost > 0 and #item.limit > 0 or has_clock_stepped_back) then
    save_record(key, item.limit)
  elseif not fits and (item.block_for > 0 or has_clock_stepped_back) then
    check_item(key, item, length, true)
  end
  return new_length
end

local function decide_batch(operation, items, first_item, start_length)
  local all_fit, length, fits = true, start_length, nil
  for index, item in ipairs(items) do
    fits, length = check_item(get_key(first_item + index - 1), item, length, operation == CHARGE)
    all_fit = all_fit and fits
  end
  if all_fit and operation == CHARGE then
    length = start_length
    for index, item in ipairs(items) do
      local key = get_key(first_item + index - 1)
      load_record(key, item.limit)
      length = charge_item(key, item, length, nil)
    end
  end
  return length
end

-- The parameters of the current run.
local run_offset, operation, refund_epoch, items, charge_expiries

local function read_run(offset, item_count)
  local expiry_count
  run_offset, items = offset, {}
  operation, expiry_count, refund_epoch, offset = unpack_at('<BBd', request, offset)
  for index = 1, item_count do
    local limit_offset, cost, demand, block_for, timestamp_offset
    limit_offset, cost, demand, block_for, timestamp_offset, offset = unpack_at('<I4dddd', request, offset)
    items[index] = {
      limit = read_limit(limit_offset), cost = cost, demand = demand, block_for = block_for,
      timestamp_offset = timestamp_offset,
    }
  end
  charge_expiries = expiry_count > 0 and { unpack_at('<' .. string.rep('d', expiry_count), request, offset) }
end

-- Runs the call whose items start at `first_item`, and returns the new length of the reply.
return function(offset, first_item, item_count, length)
  if offset ~= run_offset then read_run(offset, item_count) end
  local key, item = get_key(first_item), items[1]
  reply[length + 1], reply[length + 2], length = 0, DONE, length + 2
  -- Validates every item before the first write.
  for index = 1, operation == RESET and 0 or item_count do
    local limit = items[index].limit
    if limit.has_stale_windows or not pcall(load_record, get_key(first_item + index - 1), limit) then
      reply[length] = limit.has_stale_windows and STALE_WINDOWS or UNREADABLE
      return length
    end
  end

  if operation == CHARGE and item_count == 1 then
    return charge_item(key, item, length, item.demand)
  elseif operation == CHARGE or operation == PEEK then
    return decide_batch(operation, items, first_item, length)
  elseif operation == RESET then
    -- With no rules, every live slot is loaded into other_slots.
    if not pcall(load_record, key, {}) or other_slots ~= '' or blocked_until > now then reply[length] = REMOVED end
    records[key] = false
    call('DEL', KEYS[key])
  elseif operation == UNBLOCK then
    if blocked_until > now then
      apply_rules(item.limit, length, 0, 0)
      blocked_until, reply[length] = 0, REMOVED
      save_record(key, item.limit)
    end
  elseif operation == BLOCK then
    apply_rules(item.limit, length, 0, 0)
    blocked_until = max(blocked_until, now + item.block_for)
    save_record(key, item.limit)
  elseif operation == FORCE_CHARGE or epoch == refund_epoch then
    apply_rules(item.limit, length, nil, item.cost, 0, operation == REFUND and charge_expiries)
    save_record(key, item.limit)
  end
  return length
end
