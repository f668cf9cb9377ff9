-- The ledger's atomic changes of state. It is one script, joined from the files in this folder, and
-- each call runs one of `operations` or `queries`. `../script.py` lists the keys. All times are
-- Redis's own. A caller that lost the reply calls again, so every operation is safe to run twice.

local call = redis.call
local prefix, version = ARGV[1], ARGV[2]
local is_volatile, is_urgent = ARGV[4] == '1', ARGV[5] == '1'
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local operations, queries = {}, {}

local function key(...)
  return prefix .. table.concat({...}, ':')
end

local function fields(name)
  local flat, found = call('HGETALL', name), {}
  for i = 1, #flat, 2 do found[flat[i]] = flat[i + 1] end
  return found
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

local function is_running(job)
  return call('HGET', key('job', job), 'state') == 'running'
end

local function run(commands)
  for _, command in ipairs(cmsgpack.unpack(commands)) do call(unpack(command)) end
end

-- Compare and set. Each guard is a reply, followed by the command that must still give it.
function operations.apply(guards, commands)
  for _, guard in ipairs(cmsgpack.unpack(guards)) do
    if tostring(call(unpack(guard, 2)) or '') ~= guard[1] then return 0 end
  end
  run(commands)
  return 1
end

-- The time, and the replies to commands that only read, all at one moment.
function queries.read(commands)
  local replies = {string.format('%.6f', now)}
  for i, command in ipairs(cmsgpack.unpack(commands)) do replies[i + 1] = call(unpack(command)) end
  return replies
end
