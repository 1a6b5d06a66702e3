-- One bucket rule, on a compact or missing record. The level is a single number, in permits times
-- period, so this takes only levels that a double holds exactly.

local _, rule_id, count, capacity, period = unpack_at(RULE_FORMAT, request, limit_offset + 1)
local amount, max_level = cost * period, (capacity - cost) * period

while item <= last_item do
  local key = key_indexes and key_indexes[item] or item
  local record = records[key]
  if record == nil then record = call('GET', KEYS[key]) end
  local level, version, id, epoch_or_wait, written_at, old_expires_at, whole, fraction, charged_at, rate
  if record then
    if #record ~= COMPACT_SIZE then break end
    version, id, epoch_or_wait, written_at, old_expires_at, whole, fraction, charged_at, rate = unpack_at(COMPACT_FORMAT, record)
    level = whole * period + fraction
    if not (id == rule_id and version == VERSION and epoch_or_wait > 0 and written_at <= unix_time
      and charged_at <= unix_time and level + amount < 2 ^ 51 and rate >= 1 and rate < 2 ^ 51) then
      break
    end
    level = level - (unix_time - charged_at) * rate
  else
    if amount >= 2 ^ 51 then break end
    last_epoch = last_epoch + 1
    epoch_or_wait, level = last_epoch, 0
  end

  local fits = level <= max_level
  if fits then
    level, rate = level > 0 and level + amount or amount, count
  elseif may_refuse then
    epoch_or_wait = (max_level - level - (max_level - level) % rate) / rate
  else
    break
  end
  local reset_after = (level + -level % rate) / rate
  fraction = level % period
  whole = (level - fraction) / period
  if fits then
    local expires_at = unix_time + reset_after
    if record and expires_at - expires_at % 1e6 <= old_expires_at and not is_manual_clock then
      records[key] = nil
      call('SETRANGE', KEYS[key], WRITTEN_AT_OFFSET, pack('<dddddd', unix_time, expires_at, whole, fraction, unix_time, rate))
    else
      record = pack(COMPACT_FORMAT, VERSION, rule_id, epoch_or_wait, unix_time, expires_at, whole, fraction, unix_time, rate)
      records[key] = record
      call('SET', KEYS[key], record, 'PXAT', format_expiry(expires_at))
    end
  end
  reply[reply_length + 1] = epoch_or_wait
  reply[reply_length + 2] = fraction > 0 and whole + 1 or whole
  item, reply_length = item + 1, reply_length + 3
  reply[reply_length] = reset_after
end
