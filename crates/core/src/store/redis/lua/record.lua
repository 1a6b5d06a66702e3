-- Decodes and encodes records of both layouts, for the slow path.

-- The loaded record. The slots of the current limit's rules are loaded into those rules; the slots
-- of other rules are kept as bytes.
local now, clock_offset, epoch, blocked_until, other_slots, others_expire_at, has_clock_stepped_back

-- The algorithms may not terminate on numbers that they did not write, which would stop Redis.
local function are_valid_integers(n1, n2, n3, n4, n5, n6)
  return n1 + n2 + n3 + n4 + n5 + n6 < 2 ^ 56 and n1 % 1 + n2 % 1 + n3 % 1 + n4 % 1 + n5 % 1 + n6 % 1 == 0
    and n1 >= 0 and n2 >= 0 and n3 >= 0 and n4 >= 0 and n5 >= 0 and n6 >= 0
end

local function set_state(rule, ...)
  rule[1], rule[2], rule[3], rule[4], rule[DEBT], rule[OLDER_GROUPS] = ...
end

local function load_slot(limit, id, expires_at, state1, state2, state3, state4, debt, older_groups, next_offset)
  assert(are_valid_integers(expires_at, state1, state2, state3, state4, debt) and #older_groups % GROUP_SIZE == 0)
  local rule = limit[-id]
  if rule then
    set_state(rule, state1, state2, state3, state4, debt, older_groups)
    assert(ALGORITHMS[rule.kind].is_valid(rule))
  elseif expires_at > unix_time then
    other_slots = other_slots .. pack(SLOT_FORMAT, id, expires_at, state1, state2, state3, state4, debt, #older_groups, older_groups)
    others_expire_at = max(others_expire_at, expires_at)
  end
  return next_offset
end

-- Raises an error if the record is invalid.
local function load_record(key, limit)
  for index = 1, #limit do set_state(limit[index], 0, 0, 0, 0, 0, '') end
  now, clock_offset, blocked_until, other_slots, others_expire_at, has_clock_stepped_back = unix_time, 0, 0, '', 0, false
  if records[key] == nil then records[key] = call('GET', KEYS[key]) end
  local record = records[key]
  if not record then
    last_epoch = last_epoch + 1
    epoch = last_epoch
    return
  end

  local version, id, written_at, offset
  version, id, epoch, written_at, clock_offset, blocked_until, offset = unpack_at(HEADER_FORMAT, record)
  assert(version == VERSION)
  if id > 0 then
    local expires_at, state1, state2, state3, state4 = unpack_at('<ddddd', record, offset - 16)
    clock_offset, blocked_until, offset = 0, 0, #record + 1
    load_slot(limit, id, expires_at, state1, state2, state3, state4, 0, sub(record, COMPACT_SIZE + 1))
  end
  while offset <= #record do offset = load_slot(limit, unpack_at(SLOT_FORMAT, record, offset)) end
  assert(are_valid_integers(epoch, written_at, clock_offset, blocked_until, 0, 0))

  now = unix_time + clock_offset
  if now < written_at then
    -- The key's time resumes from its last write, once the new offset is saved.
    now, clock_offset, has_clock_stepped_back = written_at, written_at - unix_time, true
  end
end

-- How long `rule` takes to release its whole capacity.
local function get_fill_time(rule)
  return rule.count > 0 and time_to_drain(rule.capacity, 0, rule.period, rule.count) or 0
end

-- An ended block is kept while is_in_cooldown may depend on it.
local function is_block_needed(limit)
  for index = 1, #limit do
    if now < blocked_until + get_fill_time(limit[index]) then return true end
  end
  return now < blocked_until
end

local function save_record(key, limit)
  if blocked_until > 0 and not is_block_needed(limit) then blocked_until = 0 end
  local record, expires_at, rule = nil, max(blocked_until - clock_offset, others_expire_at), limit[1]
  if #limit == 1 and expires_at <= unix_time and clock_offset == 0 and blocked_until == 0 and rule[DEBT] == 0 then
    expires_at = rule.expires_at
    record = pack(COMPACT_FORMAT, VERSION, rule.id, epoch, now, expires_at, rule[1], rule[2], rule[3], rule[4]) .. rule[OLDER_GROUPS]
  else
    record = pack(HEADER_FORMAT, VERSION, 0, epoch, now, clock_offset, blocked_until) .. other_slots
    for index = 1, #limit do
      rule = limit[index]
      if rule.expires_at > unix_time then
        local older_groups = rule[OLDER_GROUPS]
        record = record
          .. pack(SLOT_FORMAT, rule.id, rule.expires_at, rule[1], rule[2], rule[3], rule[4], rule[DEBT], #older_groups, older_groups)
        if rule.expires_at > expires_at then expires_at = rule.expires_at end
      end
    end
  end
  records[key] = expires_at > unix_time and record
  if records[key] then call('SET', KEYS[key], record, 'PXAT', format_expiry(expires_at)) else call('DEL', KEYS[key]) end
end
