-- A slot's lease, and the tasks that it holds. A ticket is the id of the message that brought one.

local LEASE = 6    -- A slot that is silent for this long is dead.
local SILENCE = 3  -- If nobody has called for this long, Redis itself is taken to have been away.
local GRACE = 4    -- After such a silence, slots get this long to renew their leases.
local RECENT = 48  -- How many of a slot's last tasks are listed, for rates.

-- Forgets expired jobs. Returns 1 unless slots still have time to renew their leases.
function operations.reap()
  local tick, patient = unpack(call('HMGET', key('pool'), 'tick', 'patient'))
  if math.abs(now - (tick or 0)) > SILENCE then patient = now + GRACE end
  unlogged('HSET', key('pool'), 'tick', now, 'patient', patient or 0)
  for _, job in ipairs(call('ZRANGE', key('jobs'), '-inf', now, 'BYSCORE')) do operations.forget(job) end
  return now >= tonumber(patient or 0)
end

-- Slots choose their queues by who is live, so they must hear of one that renews a lapsed lease.
function operations.beat(slot, vitals)
  if call('HEXISTS', key('slot', slot), 'joined') == 0 then return end
  local left = (call('ZSCORE', key('slots'), slot) or 0) - now
  if left <= 0 or left >= 2 * LEASE then call('HSET', key('pool'), 'revision', unique()) end
  unlogged('ZADD', key('slots'), now + LEASE, slot)
  unlogged('HSET', key('slot', slot), 'vitals', vitals)
end

-- A task is claimed with the message that was sent for it, or with no `queue` as a second copy of
-- a straggler. The slot expects to finish it in `lead` seconds and `pace` seconds a row.
function operations.claim(slot, ticket, job, stage, id, queue, priority, lead, pace)
  local was_sent, task = mark_delivered(queue, job, stage, id, priority), read_task(job, id)
  if not task then return end
  if not was_sent and call('HEXISTS', key('slot', slot, 'tasks'), ticket) == 1 then return cmsgpack.pack(task) end
  if not (was_sent or (queue == '' and task.holders == 1)) then return end
  local joined, draining = unpack(call('HMGET', key('slot', slot), 'joined', 'draining'))
  if draining or not joined then return was_sent and make_ready(job, id, stage, 'LPUSH') end
  local routed, stages, started = unpack(call('HMGET', key('job', job), 'queue ' .. stage, 'stages', 'started'))
  if not started then call('HSET', key('job', job), 'started', now) end
  if was_sent then
    call('HINCRBY', key('job', job, 'queued'), stage, -1)
    task.running, task.entry = key('queue', routed, 'running'), table.concat({job, stage, id, task.count, pace}, ' ')
  end
  if was_sent and not task.outgrew then
    call('ZADD', task.running, now + lead + pace * task.count, task.entry)
  else
    call('ZREM', task.running, task.entry)
  end
  task.holders = (task.holders or 0) + 1
  write_task(job, id, task)
  call('HSET', key('slot', slot, 'tasks'), ticket, cjson.encode({job = job, id = id, since = now,
    rows = task.count / stages, running = task.running, entry = task.entry}))
  return cmsgpack.pack(task)
end

-- Takes a task away from a slot. Returns what the slot held, and the task if it is unfinished.
local function release(slot, ticket)
  local held = cjson.decode(call('HGET', key('slot', slot, 'tasks'), ticket) or 'false')
  if not held then return end
  call('HDEL', key('slot', slot, 'tasks'), ticket)
  call('ZREM', held.running, held.entry)
  return held, read_task(held.job, held.id)
end

-- The first result of a task counts, and only from a slot that still holds it. The commands in
-- `counts` run if it does. `rows` go on to the next stage; with none, the upload is a result.
function operations.commit(slot, ticket, rows, counts, computing)
  local held, task = release(slot, ticket)
  if not task then return 0 end
  local job = held.job
  call('HDEL', key('job', job, 'tasks'), held.id)
  refer(job, task.blob, -1)
  run(counts)
  unlogged('LPUSH', key('slot', slot, 'recent'), string.format('%.6f %.6f %s %g %s', held.since, now, job, held.rows, computing))
  unlogged('LTRIM', key('slot', slot, 'recent'), 0, RECENT - 1)
  if rows > 0 then
    operations.task_from_upload(job, task.stage + 1, rows)
  else
    local blob = unique()
    operations.keep_upload(job, blob)
    call('XADD', key('job', job, 'results'), '*', 'blob', blob)
  end
  operations.finish_if_done(job)
  return 1
end

-- Gives a task back, unless another slot has it too. With `parts`, those tasks take its place, and
-- one that names a slot as its `target` is sent to that slot's own queue.
function operations.release(slot, ticket, parts)
  local held, task = release(slot, ticket)
  if not task then return 0 end
  local job = held.job
  task.holders = task.holders - 1
  write_task(job, held.id, task)
  if task.holders > 0 then return 0 end
  call('HDEL', key('job', job, 'tasks'), held.id)
  for _, part in ipairs(parts and cmsgpack.unpack(parts) or {task}) do
    local id, target = unique(), part.target
    part.target = nil
    write_task(job, id, part)
    refer(job, part.blob, 1)
    call('HINCRBY', key('job', job, 'queued'), part.stage, 1)
    if target and call('EXISTS', key('slot', target)) == 1 then
      -- The time 0 has the target send the message itself.
      mark_sent(target, job, part.stage, id, call('HGET', key('job', job), 'priority'), 0)
      ring(target)
    else
      make_ready(job, id, part.stage, 'LPUSH')
    end
  end
  refer(job, task.blob, -1)
  return 1
end

-- The fields and the tasks of each live slot.
function operations.slots()
  local slots = {}
  for _, slot in ipairs(call('ZRANGE', key('slots'), now, now + 2 * LEASE, 'BYSCORE')) do
    slots[slot] = {call('HGETALL', key('slot', slot)), call('HVALS', key('slot', slot, 'tasks'))}
  end
  return cjson.encode(slots)
end
