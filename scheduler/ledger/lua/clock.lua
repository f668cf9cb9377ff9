-- Stored times are on Redis's wall clock, which steps when a board without a battery meets NTP.
-- The broker and every worker call the ledger each second or two, so a long gap between two calls
-- is a step, or time for which the pool was off. Either way the stored times move with the clock.

local LONGEST_GAP = 10   -- The most that one gap counts. It is over a lease, so dead slots still go.
local CHECKPOINT = 600   -- An idle pool that holds jobs writes its time to disk this seldom.
local JOB_TIMES = {'opened', 'started', 'ended'}

local function clock_step(last)
  -- Release 0.1.0 did not record its last call, so the latest time of any job stands in.
  for _, job in ipairs(last and {} or call('ZRANGE', key('jobs'), 0, -1)) do
    for _, time in ipairs(call('HMGET', key('job', job), unpack(JOB_TIMES))) do
      last = math.max(last or 0, time or 0)
    end
  end
  local gap = now - (last or now)
  return gap < 0 and gap or math.max(gap - LONGEST_GAP, 0)
end

local function move_times(step)
  for _, set in ipairs({key('jobs'), key('slots'), key('absent'), key('queues')}) do
    for _, member in ipairs(call('ZRANGE', set, 0, -1)) do call('ZINCRBY', set, step, member) end
  end
  for _, job in ipairs(call('ZRANGE', key('jobs'), 0, -1)) do
    for _, name in ipairs(JOB_TIMES) do
      local time = call('HGET', key('job', job), name)
      if time then call('HSET', key('job', job), name, time + step) end
    end
  end
end

-- Calls that are `routine` come even when the pool is idle, and must not keep its disk busy.
local function keep_time(seen, saved, routine)
  local step, age = clock_step(seen), now - (saved or 0)
  if step ~= 0 then move_times(step) end
  if step ~= 0 or (age > 1 and not routine)
      or (age > CHECKPOINT and call('EXISTS', key('jobs')) == 1) then
    call('HSET', key('pool'), 'seen', now, 'saved', now)
  elseif not seen or now - seen > 0.1 then
    unlogged('HSET', key('pool'), 'seen', now)
  end
end
