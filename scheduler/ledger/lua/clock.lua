-- Stored times are on Redis's wall clock, which steps when a board without a battery meets NTP.
-- The broker and every worker call the ledger each second or two, so a long gap between two calls
-- is a step, or time for which the pool was off. Either way all stored times move with the clock,
-- and so jobs age only while the pool runs.

local LONGEST_GAP = 10   -- The most that one gap counts. It is over a lease, so dead slots still go.
local CHECKPOINT = 600   -- An idle pool that holds jobs writes its time to disk this seldom.
local JOB_TIMES = {'opened', 'started', 'ended'}

local function last_call()
  local seen, tick = unpack(call('HMGET', key('pool'), 'seen', 'tick'))
  local last = math.max(seen or 0, tick or 0)
  if not seen then  -- Release 0.1.0 did not record it, so the latest time of any job stands in.
    for _, job in ipairs(call('ZRANGE', key('jobs'), 0, -1)) do
      for _, time in ipairs(call('HMGET', key('job', job), unpack(JOB_TIMES))) do
        last = math.max(last, time or 0)
      end
    end
  end
  return last > 0 and last or now
end

local function clock_step()
  local gap = now - last_call()
  return gap < 0 and gap or math.max(gap - LONGEST_GAP, 0)
end

local function move_fields(hash, names, step)
  for _, name in ipairs(names) do
    local time = call('HGET', hash, name)
    if time then call('HSET', hash, name, time + step) end
  end
end

local function move_times(step)
  for _, job in ipairs(call('ZRANGE', key('jobs'), 0, -1)) do
    call('ZINCRBY', key('jobs'), step, job)
    move_fields(key('job', job), JOB_TIMES, step)
  end
  for _, slot in ipairs(call('ZRANGE', key('leases'), 0, -1)) do
    call('ZINCRBY', key('leases'), step, slot)
    move_fields(key('slot', slot), {'since', 'last'}, step)
    call('DEL', key('slot', slot, 'recent'))
  end
  for _, entry in ipairs(call('ZRANGE', key('absent'), 0, -1)) do
    call('ZINCRBY', key('absent'), step, entry)
  end
  move_fields(key('pool'), {'tick', 'patient'}, step)
end

-- Calls that are `routine` come even when the pool is idle, and must not keep its disk busy.
local function keep_time(routine)
  local step, age = clock_step(), now - (call('HGET', key('pool'), 'saved') or 0)
  if step ~= 0 then move_times(step) end
  if step ~= 0 or (age > 1 and not routine)
      or (age > CHECKPOINT and call('EXISTS', key('jobs')) == 1) then
    call('HSET', key('pool'), 'seen', now, 'saved', now)
  else
    unlogged('HSET', key('pool'), 'seen', now)
  end
end
