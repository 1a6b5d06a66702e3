-- The limits script. limits.rs expands the `#include` lines, and describes the request and the reply.
--
-- A fast path is a loop that charges items from `item` on and appends to the reply after
-- `reply_length`. It breaks at the first item that needs the slow path. The loops are inlined, and
-- the slow path is defined on first use, because Lua allocates each function on every call.
-- Their conditions are written so that NaN fails them.

--#include init.lua

local SLIDING_PATH, BUCKET_PATH, WINDOW_PATH, MULTI_RULE_PATH = 0, 1, 2, 3
local item, reply_length, run_slow_path = 1, 1, nil

while position <= #request do
  local path, may_refuse, call_count, item_count, limit_offset, cost, run_end, operation_offset =
    unpack_at('<BBHHI4dI4', request, position)
  may_refuse = may_refuse == 1
  local last_item = item + call_count * item_count - 1

  while item <= last_item do
    if path == SLIDING_PATH then
      --#include fast_path/sliding.lua
    elseif path == BUCKET_PATH then
      --#include fast_path/bucket.lua
    elseif path == WINDOW_PATH then
      --#include fast_path/window.lua
    elseif path == MULTI_RULE_PATH then
      --#include fast_path/multi_rule.lua
    end

    if item <= last_item then
      run_slow_path = run_slow_path or (function()
        --#include prelude.lua
        --#include sliding.lua
        --#include bucket.lua
        --#include window.lua
        --#include record.lua
        --#include operations.lua
      end)()
      reply_length = run_slow_path(operation_offset, item, item_count, reply_length)
      item = item + item_count
    end
  end
  position = run_end
end

if reply_length == 4 then return pack('<dddd', reply[1], reply[2], reply[3], reply[4]) end
-- unpack fails at 8,000 values.
local packed = ''
for first = 1, reply_length, 4000 do
  local last = math.min(first + 3999, reply_length)
  packed = packed .. pack('<' .. string.rep('d', last - first + 1), unpack(reply, first, last))
end
return packed
