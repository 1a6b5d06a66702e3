-- Runs a batch of event log calls. The Lua port of algorithm/event_log.rs.
--
-- A call has two keys. The overall list is a sorted set of ids, scored by time. The kinds are a
-- hash; a field holds one section for each ttl in use: its times, oldest first, then its ids, each
-- between two separators. ARGV: the time (empty for the server's), then the calls: see events.rs.

local MAX_TIME_MICROS = 2 ^ 52
local SECTION_FORMAT, TIME_FORMAT, TIME_SIZE, ID_SEPARATOR = '<I7I4c0I4c0', '<I7', 7, '\255'
local ADD, REMOVE = 0, 1
local INVALID_DATA = {}
local call, pack, unpack_at, sub, find = redis.call, struct.pack, struct.unpack, string.sub, string.find
local min, max = math.min, math.max

local server_time = call('TIME')
server_time = server_time[1] * 1000000 + server_time[2]
local now = tonumber(ARGV[1]) or server_time

local function format_integer(number)
  return string.format('%d', number)
end

-- A manual clock is unrelated to the server's, so its keys last at least a day.
local function compute_ttl_ms(time)
  return format_integer((now == server_time and time - now or max(time - now, 86400e6)) / 1000 + 2)
end

-- OverallList and KindList have the same methods.

local OverallList = {}
OverallList.__index = OverallList

function OverallList:contains(id)
  local time = call('ZSCORE', self.key, id)
  return time and time + self.ttl > now
end

function OverallList:count_after(time)
  return self.newest >= 0 and self.newest > time and call('ZCOUNT', self.key, '(' .. format_integer(time), '+inf') or 0
end

function OverallList:get_nth_newest(nth)
  local rank = format_integer(-nth)
  return tonumber(call('ZRANGE', self.key, rank, rank, 'WITHSCORES')[2])
end

function OverallList:clamp_to_now()
  for _, id in ipairs(call('ZRANGEBYSCORE', self.key, '(' .. format_integer(now), '+inf')) do
    call('ZADD', self.key, format_integer(now), id)
  end
end

function OverallList:insert(time, id)
  if self.newest >= 0 then call('ZREMRANGEBYSCORE', self.key, '-inf', format_integer(now - self.ttl)) end
  call('ZADD', self.key, format_integer(time), id)
  call('PEXPIRE', self.key, compute_ttl_ms(max(time, self.newest) + self.ttl))
end

function OverallList:remove(id)
  return self:contains(id) and call('ZREM', self.key, id)
end

function OverallList:list_events()
  local events = call('ZRANGEBYSCORE', self.key, '(' .. format_integer(now - self.ttl), '+inf', 'WITHSCORES')
  for index = 2, #events, 2 do events[index] = tonumber(events[index]) end
  return events
end

local KindList = {}
KindList.__index = KindList

-- The offset of the separator before the id with the zero-based `rank`.
local function find_separator(ids, rank)
  local offset = 1
  for _ = 1, rank do offset = find(ids, ID_SEPARATOR, offset + 1, true) or error(INVALID_DATA) end
  return offset
end

function KindList:get_size()
  return #self.times / TIME_SIZE
end

function KindList:contains(id)
  return find(self.ids, ID_SEPARATOR .. id .. ID_SEPARATOR, 1, true)
end

function KindList:get_nth_newest(nth)
  return nth <= self:get_size() and (unpack_at(TIME_FORMAT, self.times, #self.times - nth * TIME_SIZE + 1)) or nil
end

function KindList:count_after(time)
  local low, high = 0, self:get_size()
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if self:get_nth_newest(middle) > time then low = middle else high = middle - 1 end
  end
  return low
end

function KindList:load(field)
  self.times, self.ids, self.other_sections = '', ID_SEPARATOR, ''
  local offset = 1
  while field and offset <= #field do
    local is_complete, ttl, times, ids, next_offset = pcall(unpack_at, SECTION_FORMAT, field, offset)
    if not is_complete or #times == 0 or #times % TIME_SIZE ~= 0 then error(INVALID_DATA) end
    if ttl == self.ttl then
      self.times, self.ids = times, ids
    elseif unpack_at(TIME_FORMAT, times, #times - TIME_SIZE + 1) + ttl > now then
      self.other_sections = self.other_sections .. sub(field, offset, next_offset - 1)
    end
    offset = next_offset
  end
  local expired = self:get_size() - self:count_after(now - self.ttl)
  self.times, self.ids = sub(self.times, expired * TIME_SIZE + 1), sub(self.ids, find_separator(self.ids, expired))
end

function KindList:save()
  local own_section = self.times == '' and '' or pack(SECTION_FORMAT, self.ttl, #self.times, self.times, #self.ids, self.ids)
  if own_section .. self.other_sections == '' then return call('HDEL', self.key, self.kind) end
  call('HSET', self.key, self.kind, own_section .. self.other_sections)
  local ttl_ms = compute_ttl_ms((self:get_nth_newest(1) or now) + self.ttl)
  if call('PTTL', self.key) < tonumber(ttl_ms) then call('PEXPIRE', self.key, ttl_ms) end
end

function KindList:clamp_to_now()
  local future_count = self:count_after(now)
  self.times = sub(self.times, 1, -future_count * TIME_SIZE - 1) .. string.rep(pack(TIME_FORMAT, now), future_count)
  self:save()
end

function KindList:insert(time, id)
  local rank = self:get_size() - self:count_after(time)
  local separator = rank == self:get_size() and #self.ids or find_separator(self.ids, rank)
  self.times = sub(self.times, 1, rank * TIME_SIZE) .. pack(TIME_FORMAT, time) .. sub(self.times, rank * TIME_SIZE + 1)
  self.ids = sub(self.ids, 1, separator) .. id .. sub(self.ids, separator)
  self:save()
end

function KindList:remove(id)
  local first, last = self:contains(id)
  if not first then return false end
  local before = sub(self.ids, 1, first - 1)
  local _, rank = string.gsub(before, ID_SEPARATOR, ID_SEPARATOR)
  self.times = sub(self.times, 1, rank * TIME_SIZE) .. sub(self.times, (rank + 1) * TIME_SIZE + 1)
  self.ids = before .. sub(self.ids, last)
  self:save()
  return true
end

function KindList:list_events()
  local events, offset = {}, 1
  for id in string.gmatch(self.ids, '[^\255]+') do
    if offset > #self.times then error(INVALID_DATA) end
    events[#events + 1] = id
    events[#events + 1], offset = unpack_at(TIME_FORMAT, self.times, offset)
  end
  return events
end

-- Reads both keys before anything is written, so a key of the wrong type changes nothing.
local function load_lists(bytes, set_key, hash_key)
  local lists, kinds, offset = {}, {}, 1
  while offset <= #bytes do
    local kind, ttl, size, next_offset = unpack_at('<Bc0dB', bytes, offset)
    local list = { kind = kind, ttl = ttl, key = kind == '' and set_key or hash_key }
    for index = 1, size do
      list[index] = {}
      list[index].count, list[index].period, next_offset = unpack_at('<dd', bytes, next_offset)
    end
    lists[#lists + 1], offset = setmetatable(list, kind == '' and OverallList or KindList), next_offset
    if kind ~= '' then kinds[#kinds + 1] = kind end
  end
  local fields = #kinds > 0 and call('HMGET', hash_key, unpack(kinds))
  for index, list in ipairs(lists) do
    if index > 1 then list:load(fields[index - 1]) end
    list.newest = list.ttl > 0 and list:get_nth_newest(1) or -1
  end
  return lists
end

local function add_event(lists, counted_lists, id, time)
  local is_new = true
  for _, list in ipairs(counted_lists) do
    if list.newest > now then
      list:clamp_to_now()
      list.newest = now
    end
  end
  for _, list in ipairs(lists) do
    if list.newest >= 0 and list:contains(id) then is_new = false end
  end

  local fits = is_new
  for _, list in ipairs(counted_lists) do
    for _, rule in ipairs(list) do
      rule.used, rule.wait = list:count_after(now - rule.period), 0
      if is_new and rule.used >= rule.count then
        rule.wait = rule.count == 0 and MAX_TIME_MICROS or max(min(list:get_nth_newest(rule.count), time) + rule.period - now, 0)
        fits = fits and rule.wait == 0
      end
    end
  end

  local reply = { 0 }
  for _, list in ipairs(counted_lists) do
    if fits and time + list.ttl > now then
      list:insert(time, id)
      list.newest, reply[1] = max(list.newest, time), 1
    end
    for _, rule in ipairs(list) do
      reply[#reply + 1] = rule.used + (fits and time + rule.period > now and 1 or 0)
      reply[#reply + 1] = rule.wait
      reply[#reply + 1] = list.newest >= 0 and max(list.newest + rule.period - now, 0) or 0
    end
  end
  return reply
end

local function run_call(set_key, hash_key, list_configs, bytes)
  local lists = load_lists(list_configs, set_key, hash_key)
  local operation, list_index, time, next_offset = unpack_at('<BHd', bytes)
  local id, reply = sub(bytes, next_offset), { 0 }
  if operation == ADD then
    return add_event(lists, { lists[1], list_index > 0 and lists[list_index + 1] or nil }, id, min(time, now))
  end
  for index, list in ipairs(lists) do
    if operation ~= REMOVE then
      reply[index + 1] = list.newest >= 0 and list:list_events() or {}
    elseif list.newest >= 0 and list:remove(id) then
      reply[1] = 1
    end
  end
  return reply
end

local replies = {}
for index = 1, #KEYS / 2 do
  local done, reply = pcall(run_call, KEYS[2 * index - 1], KEYS[2 * index], ARGV[2 * index], ARGV[2 * index + 1])
  -- An invalid key fails only its own call. Any other error, such as OOM, fails the batch.
  if not done and reply ~= INVALID_DATA then
    local message = type(reply) == 'table' and reply.err or tostring(reply)
    if not find(message, 'WRONGTYPE', 1, true) then return redis.error_reply(message) end
  end
  replies[index] = done and reply or {}
end
return replies
