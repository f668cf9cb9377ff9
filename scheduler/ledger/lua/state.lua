-- The ledger decides which task runs where, and which result counts. It is one script, joined from
-- the files in this folder, and each call runs one of `operations`. All times are Redis's own.
-- A caller that lost the reply calls again, so every operation is safe to run twice.
--
-- Keys, each under the pool's prefix:
--   pool                hash    version, serial, epoch of the fleet, turn, rows; the times seen and
--                               saved (clock.lua), and tick and patient (reap in slots.lua)
--   refused             hash    worker -> the wire version for which it was turned away
--   leases              zset    slot -> when it counts as dead
--   idle                zset    slot -> its speed
--   absent              zset    a slot that was lost or taken out -> since when
--   slot:S              hash    record, vitals, totals, sound and doubts (blame in slots.lua);
--                               while busy: ticket, job, task, rows, since, claimed, fetched
--   slot:S:recent       list    its last tasks: job, start, end, rows, seconds of computing
--   queue:S             list    the slot's Celery queue
--   jobs                zset    job -> when it expires
--   active              zset    unfinished job -> seconds of service, for fairness
--   job:J               hash    state, counts, spec, needs, the first failures, reserved room
--   job:J:tasks         hash    unfinished task -> stage, blob, first, count, strikes, verdict,
--                               and as suspect the slots that it crashed
--   job:J:ready:N       list    tasks of stage N that wait for a slot
--   job:J:waiting       zset    the stages that have such tasks
--   job:J:running       hash    slot -> task
--   job:J:routes        hash    slot -> a '1' or a '0' for each stage
--   job:J:pace          hash    'N slot' -> the seconds a row that its last task there took
--   job:J:outgrew       hash    task -> the most memory, and the largest budget, that it ran out of
--   job:J:tally         hash    'worker backends' -> tasks
--   job:J:blobs         hash    blob -> how many tasks or results refer to it
--   job:J:blob:B        list    a batch, in pieces of msgpack; or the form, or the rows' ids
--   job:J:results       stream  the blobs of finished batches, and traces
--   job:J:models        set     the hashes of its stages' graphs
--   model:H             list    a graph and its weights, in pieces of msgpack
--   model:H:jobs        set     the jobs that need it
--   upload              list    pieces on their way in, only within one call

local LEASE = 6           -- A slot that is silent for this long is dead.
local ABANDONED = 60      -- A job whose client is silent for this long is dropped.
local REMEMBERED = 86400  -- How long the summary of a job stays after its tensors are gone.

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

local function is_live(slot)
  return tonumber(call('ZSCORE', key('leases'), slot) or 0) >= now
end

local function is_active(job)
  return call('ZSCORE', key('active'), job) ~= false
end

local function fleet_changed()
  call('HINCRBY', key('pool'), 'epoch', 1)
end
