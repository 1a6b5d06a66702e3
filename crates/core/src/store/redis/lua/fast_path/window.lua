-- One fixed or calendar rule, on a compact or missing record. A calendar rule counts time in windows.

local kind, rule_id, count, _, length = unpack_at(RULE_FORMAT, request, limit_offset + 1)
local max_used, now, new_expires_at, is_usable = count - cost, unix_time, unix_time + length, true
if kind == CALENDAR then
  local limit = read_limit(limit_offset)
  now, length, new_expires_at, is_usable = limit[1].window, 1, limit[1].window_ends[1], not limit.has_stale_windows
end

while is_usable and item <= last_item do
  local key = key_indexes and key_indexes[item] or item
  local record = records[key]
  if record == nil then record = call('GET', KEYS[key]) end
  local time_left, version, id, epoch_or_wait, written_at, expires_at, used, ends_at
  if record then
    if #record ~= COMPACT_SIZE then break end
    version, id, epoch_or_wait, written_at, expires_at, used, ends_at = unpack_at('<Bdddddd', record)
    time_left = ends_at - now
    if not (id == rule_id and version == VERSION and epoch_or_wait > 0 and written_at <= unix_time and time_left <= length) then
      break
    end
  else
    last_epoch = last_epoch + 1
    epoch_or_wait, time_left = last_epoch, 0
  end

  if time_left <= 0 then
    used, time_left = cost, length
    record = pack(COMPACT_FORMAT, VERSION, rule_id, epoch_or_wait, unix_time, new_expires_at, cost, now + length, count, 0)
    records[key] = record
    call('SET', KEYS[key], record, 'PXAT', format_expiry(new_expires_at))
  elseif used <= max_used then
    used, records[key] = used + cost, nil
    call('SETRANGE', KEYS[key], WRITTEN_AT_OFFSET, pack('<ddd', unix_time, expires_at, used))
  elseif may_refuse then
    epoch_or_wait = -time_left
  else
    break
  end
  reply[reply_length + 1] = epoch_or_wait
  reply[reply_length + 2] = used
  item, reply_length = item + 1, reply_length + 3
  reply[reply_length] = time_left
end
