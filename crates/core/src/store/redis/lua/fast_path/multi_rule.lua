-- Several rules, on a missing record or on one whose slots are in the limit's order and have no
-- debt or block. One pass builds the charged record. If a rule refuses,
-- the pass restarts with `amount` zero.

local limit = read_limit(limit_offset)
local rule_count = #limit

while not limit.has_stale_windows and item <= last_item do
  local key = key_indexes and key_indexes[item] or item
  local record = records[key]
  if record == nil then record = call('GET', KEYS[key]) end
  local epoch, size
  if record then
    size = #record
    if size < HEADER_SIZE then break end
    local version, id, written_at, clock_offset, blocked_until
    version, id, epoch, written_at, clock_offset, blocked_until = unpack_at(HEADER_FORMAT, record)
    if not (id == 0 and version == VERSION and epoch > 0 and written_at <= unix_time and clock_offset == 0
      and blocked_until == 0) then
      break
    end
  else
    last_epoch = last_epoch + 1
    epoch, size = last_epoch, HEADER_SIZE
  end

  local index, amount, offset, new_record, new_expires_at, old_expires_at = 1, cost, HEADER_SIZE + 1, nil, 0, 0
  while index <= rule_count do
    local rule = limit[index]
    local kind, count, period = rule.kind, rule.count, rule.period
    -- The meaning of the four state numbers depends on `kind`: see the algorithms.
    local id, expires_at, state1, state2, state3, state4, debt, groups_size, groups_offset
    if offset + 57 <= size then
      id, expires_at, state1, state2, state3, state4, debt, groups_size, groups_offset = unpack_at('<dddddddH', record, offset)
    end
    if id == rule.id then
      offset = groups_offset + groups_size
      if not (debt == 0 and state1 >= 0 and offset <= size + 1) then break end
      if expires_at > old_expires_at then old_expires_at = expires_at end
    else
      state1, state2, state3, state4, groups_offset = 0, 0, 0, 1, offset
    end

    local wait, older_groups, used, reset_after = 0, '', nil, nil
    if kind == SLIDING then
      local total, newest_at, newest_hits, expired_at = state1, state2, state3, unix_time - period
      if not (newest_at <= unix_time) then break end
      local oldest_at, oldest_hits = newest_at, newest_hits
      if newest_at <= expired_at then total, groups_offset = 0, offset end
      while groups_offset + GROUP_SIZE <= offset do
        local group_at, hits = unpack_at(GROUP_FORMAT, record, groups_offset)
        if group_at > expired_at then
          oldest_at, oldest_hits = group_at, hits
          break
        end
        total, groups_offset = total - hits, groups_offset + GROUP_SIZE
      end
      if total + cost > count then
        if total + cost - count > oldest_hits then break end
        wait = oldest_at - expired_at
      elseif amount > 0 then
        if groups_offset < offset then older_groups = sub(record, groups_offset, offset - 1) end
        if total == 0 then
          newest_hits = 0
        elseif newest_at < unix_time - unix_time % rule.granularity then
          older_groups, newest_hits = pack('<c0I7I5', older_groups, newest_at, newest_hits), 0
        end
        total, newest_at = total + amount, unix_time
        state1, state2, state3, state4, expires_at = total, unix_time, newest_hits + amount, count, unix_time + period
      end
      used, reset_after = total, total > 0 and newest_at - expired_at or 0
    elseif kind == BUCKET then
      local level, charged_at, rate = state1 * period + state2, state3, state4
      if not (charged_at <= unix_time and level + cost * period < 2 ^ 51 and rate >= 1 and rate < 2 ^ 51) then break end
      level = level - (unix_time - charged_at) * rate
      if not (level > 0) then level = 0 end
      local excess = level - (rule.capacity - cost) * period
      if excess > 0 then
        wait = (excess + -excess % rate) / rate
      elseif amount > 0 then
        level, rate = level + amount * period, count
      end
      local fraction = level % period
      local whole = (level - fraction) / period
      used, reset_after = fraction > 0 and whole + 1 or whole, (level + -level % rate) / rate
      state1, state2, state3, state4, expires_at = whole, fraction, unix_time, rate, unix_time + reset_after
    else
      local now, length = rule.window or unix_time, rule.window and 1 or period
      used, reset_after = state1, state2 - now
      if not (reset_after <= length) then break end
      if reset_after <= 0 or used == 0 then used, reset_after = 0, 0 end
      if used + cost > count then
        wait = reset_after
      elseif amount > 0 then
        if used == 0 then reset_after = length end
        used = used + amount
        state1, state2, state3, state4 = used, now + reset_after, count, 0
        expires_at = rule.window and rule.window_ends[1] or state2
      end
    end

    if wait > 0 and amount > 0 then
      if not may_refuse then break end
      amount = 0
      if index > 1 then index, offset = 0, HEADER_SIZE + 1 end
    elseif amount > 0 then
      if expires_at > new_expires_at then new_expires_at = expires_at end
      if new_record then
        new_record = pack('<c0dddddddHc0', new_record,
          rule.id, expires_at, state1, state2, state3, state4, 0, #older_groups, older_groups)
      else
        new_record = pack('<BddddddddddddHc0', VERSION, 0, epoch, unix_time, 0, 0,
          rule.id, expires_at, state1, state2, state3, state4, 0, #older_groups, older_groups)
      end
    end
    if index > 0 then
      local reply_index = reply_length + index * 3
      reply[reply_index - 2] = wait > 0 and -wait or epoch
      reply[reply_index - 1] = used
      reply[reply_index] = reset_after
    end
    index = index + 1
  end
  if index <= rule_count or offset <= size then break end

  if amount > 0 then
    records[key] = new_record
    if #new_record == size and new_expires_at - new_expires_at % 1e6 <= old_expires_at and not is_manual_clock then
      call('SETRANGE', KEYS[key], '0', new_record)
    else
      call('SET', KEYS[key], new_record, 'PXAT', format_expiry(new_expires_at))
    end
  end
  item, reply_length = item + 1, reply_length + rule_count * 3
end
