-- The ledger's atomic changes of state. It is one script, joined from the files in this folder, and
-- `../script.py` lists the keys. All times are Redis's own. A caller that lost the reply calls
-- again, so every request is safe to run twice.

local call = redis.call
local prefix, version, access, requests = ARGV[1], ARGV[2], ARGV[3], cmsgpack.unpack(ARGV[4])
local is_volatile, is_urgent = ARGV[5] == '1', ARGV[6] == '1'
local clock, operations = call('TIME'), {}
local now = clock[1] + clock[2] / 1e6

local function key(...)
  return prefix .. table.concat({...}, ':')
end

-- A new id. It includes the time, so it is unique even if Redis comes back from an older state.
local function unique()
  return string.format('%s.%s.%d', clock[1], clock[2], call('HINCRBY', key('pool'), 'serial', 1))
end

-- Heartbeats, and tensors that a client can send again, stay out of the append-only file, which
-- would wear out an SD card.
local function unlogged(...)
  redis.set_repl(redis.REPL_NONE)
  call(...)
  redis.set_repl(redis.REPL_ALL)
end

local write_tensors = is_volatile and unlogged or call

-- Each command is one of `operations`, or else one of Redis's own. Returns their replies.
local function run(commands)
  local replies = {}
  for i, command in ipairs(commands) do
    local own = operations[command[1]]
    if own then replies[i] = own(unpack(command, 2)) or false else replies[i] = call(unpack(command)) end
  end
  return replies
end

-- Compare and set. Each guard is a reply, followed by the command that must still give it.
function operations.apply(guards, commands)
  for _, guard in ipairs(guards) do
    if tostring(call(unpack(guard, 2)) or '') ~= tostring(guard[1]) then return 0 end
  end
  run(commands)
  return 1
end

-- The time, and the replies to commands that only read.
function operations.read(commands)
  local replies = run(commands)
  table.insert(replies, 1, string.format('%.6f', now))
  return replies
end
