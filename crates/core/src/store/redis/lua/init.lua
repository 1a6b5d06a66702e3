-- The state that all parts of the limits script share. Every call runs this, so it allocates little.

local call, KEYS, request = redis.call, KEYS, ARGV[1]
local pack, unpack_at, sub = struct.pack, struct.unpack, string.sub

local server_time = call('TIME')
server_time = server_time[1] * 1000000 + server_time[2]
local unix_time, last_epoch, position = unpack_at('<ddI4', request)
local is_manual_clock = unix_time >= 0
if not is_manual_clock then unix_time = server_time end

-- By key index: the value, false if there is none, or nil if it must be read again.
local records = call('MGET', unpack(KEYS))
-- By item index. It is omitted when no key repeats, and the two indexes are then equal.
local key_indexes = ARGV[2] and { unpack_at('<' .. string.rep('H', #ARGV[2] / 2), ARGV[2]) }
local reply = { unix_time, 0, 0, 0 }

local SLIDING, BUCKET, FIXED, CALENDAR = 0, 1, 2, 3
-- kind, id, count, capacity, period, granularity
local RULE_FORMAT = '<Bddddd'

-- A record has one of two layouts. `expires_at` is the Unix time until which a rule's state matters.
local VERSION = 1
-- For one rule with no debt, block or clock offset: version, rule id, epoch, written_at, expires_at
-- and four state numbers. A sliding rule's older groups follow.
local COMPACT_FORMAT, COMPACT_SIZE = '<Bdddddddd', 65
-- Otherwise a header: version, zero, epoch, written_at, clock offset, blocked_until.
local HEADER_FORMAT, HEADER_SIZE = '<Bddddd', 41
-- Then, for each rule: id, expires_at, four state numbers, debt and older groups.
local SLOT_FORMAT = '<dddddddHc0'
-- One of a sliding rule's older groups: time and hit count.
local GROUP_FORMAT, GROUP_SIZE = '<I7I5', 12
-- The byte offset of written_at. SETRANGE from there takes half as long as SET.
local WRITTEN_AT_OFFSET = '17'

-- The argument of PXAT: the first whole second after `expires_at`, so that most writes leave the
-- TTL unchanged. A manual clock is unrelated to the server's, so its keys last at least a day.
local cached_second, cached_expiry
local function format_expiry(expires_at)
  if is_manual_clock then expires_at = server_time + math.max(expires_at - unix_time, 86400e6) end
  local second = expires_at - expires_at % 1e6
  if second ~= cached_second then
    cached_second, cached_expiry = second, string.format('%d', second / 1000 + 1000)
  end
  return cached_expiry
end

-- Returns the rules at `offset` of the request, by index and by negated id.
local limits
local function read_limit(offset)
  limits = limits or {}
  if limits[offset] then return limits[offset] end
  local limit = {}
  limits[offset] = limit
  local rule_count, cursor = unpack_at('B', request, offset)
  for index = 1, rule_count do
    local kind, id, count, capacity, period, granularity
    kind, id, count, capacity, period, granularity, cursor = unpack_at(RULE_FORMAT, request, cursor)
    local rule = {
      kind = kind, id = id, count = count, capacity = capacity, period = period,
      granularity = granularity, window = false, expires_at = 0,
    }
    if kind == CALENDAR then
      -- Only the client has the time zone, so it sends the starts of five windows around its time.
      local first_window, previous, current, following, fourth, fifth
      first_window, previous, current, following, fourth, fifth, cursor = unpack_at('<dddddd', request, cursor)
      if unix_time < previous or unix_time >= fourth then limit.has_stale_windows = true end
      if unix_time < current then
        rule.window, rule.window_ends = first_window, { current, following }
      elseif unix_time < following then
        rule.window, rule.window_ends = first_window + 1, { following, fourth }
      else
        rule.window, rule.window_ends = first_window + 2, { fourth, fifth }
      end
    end
    limit[index], limit[-id] = rule, rule
  end
  return limit
end
