-- One sliding rule, on a compact or missing record.

local _, rule_id, count, _, period, granularity = unpack_at(RULE_FORMAT, request, limit_offset + 1)
local max_total, expired_at, expires_at = count - cost, unix_time - period, unix_time + period
local group_start = unix_time - unix_time % granularity
-- A record that expires before this needs a new TTL.
local expiry_second = is_manual_clock and math.huge or expires_at - expires_at % 1e6

while item <= last_item do
  local key = key_indexes and key_indexes[item] or item
  local record = records[key]
  if record == nil then record = call('GET', KEYS[key]) end
  local version, id, epoch_or_wait, written_at, old_expires_at, total, newest_at, newest_hits
  if record then
    if #record < COMPACT_SIZE then break end
    version, id, epoch_or_wait, written_at, old_expires_at, total, newest_at, newest_hits = unpack_at('<Bddddddd', record)
    if not (id == rule_id and version == VERSION and epoch_or_wait > 0 and written_at <= unix_time
      and newest_at <= unix_time and total > 0) then
      break
    end
  else
    last_epoch = last_epoch + 1
    record, epoch_or_wait, newest_at = '', last_epoch, expired_at
  end

  local size, live_offset, oldest_at, oldest_hits = #record, COMPACT_SIZE + 1, newest_at, newest_hits
  if newest_at <= expired_at then total, live_offset = 0, size + COMPACT_SIZE + 1 end
  while live_offset + GROUP_SIZE - 1 <= size do
    local group_at, hits = unpack_at(GROUP_FORMAT, record, live_offset)
    if group_at > expired_at then
      oldest_at, oldest_hits = group_at, hits
      break
    end
    total, live_offset = total - hits, live_offset + GROUP_SIZE
  end

  local joins_newest = newest_at >= group_start
  if total > max_total then
    if not may_refuse or total - max_total > oldest_hits then break end
    epoch_or_wait = expired_at - oldest_at
  elseif joins_newest and live_offset == COMPACT_SIZE + 1 and (old_expires_at >= expiry_second or size > COMPACT_SIZE) then
    total, newest_at, records[key] = total + cost, unix_time, nil
    call('SETRANGE', KEYS[key], WRITTEN_AT_OFFSET, pack('<ddddd', unix_time, expires_at, total, unix_time, newest_hits + cost))
    if old_expires_at < expiry_second then call('PEXPIREAT', KEYS[key], format_expiry(expires_at)) end
  else
    local older_groups = live_offset <= size and sub(record, live_offset) or ''
    if total > 0 and not joins_newest then older_groups = pack('<c0I7I5', older_groups, newest_at, newest_hits) end
    total, newest_at, newest_hits = total + cost, unix_time, joins_newest and newest_hits + cost or cost
    record = pack(COMPACT_FORMAT, VERSION, rule_id, epoch_or_wait, unix_time, expires_at, total, unix_time, newest_hits, 0)
      .. older_groups
    records[key] = record
    call('SET', KEYS[key], record, 'PXAT', format_expiry(expires_at))
  end
  reply[reply_length + 1] = epoch_or_wait
  reply[reply_length + 2] = total
  item, reply_length = item + 1, reply_length + 3
  reply[reply_length] = newest_at - expired_at
end
