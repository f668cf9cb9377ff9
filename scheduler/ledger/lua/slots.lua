-- A slot's life: join, beat, claim a task, commit it or be blamed for it, leave.

local SILENCE = 3     -- If no slot has called for this long, Redis itself is taken to have been away.
local GRACE = 4       -- After such a silence, slots get this long to renew their leases.
local UNCLAIMED = 2   -- A message that has not reached an idle slot by then is lost.
local HOPELESS = 16   -- This many rows that each crash a stage, before any passes it, fail the job.

local function remove(slot)
  give_back(slot)
  call('DEL', key('slot', slot), key('queue', slot))
  call('ZREM', key('idle'), slot)
  call('ZREM', key('leases'), slot)
  fleet_changed()
end

local function reap()
  local tick, patient = unpack(call('HMGET', key('pool'), 'tick', 'patient'))
  if math.abs(now - (tick or 0)) > SILENCE then patient = now + GRACE end
  unlogged('HSET', key('pool'), 'tick', now, 'patient', patient or 0)
  expire_jobs()
  if now < tonumber(patient or 0) then return end
  local dead = call('ZRANGE', key('leases'), 0, now, 'BYSCORE')
  -- A lease that ends too far ahead was given before Redis's clock was set back.
  for _, slot in ipairs(call('ZRANGE', key('leases'), now + 2 * LEASE, 'inf', 'BYSCORE')) do
    dead[#dead + 1] = slot
  end
  for _, slot in ipairs(dead) do remove(slot) end
  if #dead > 0 then dispatch() end
end

local function drain(slot)
  if call('HSETNX', key('slot', slot), 'draining', 1) == 1 then fleet_changed() end
  call('ZREM', key('idle'), slot)
end

local function holds(slot, ticket)
  return call('HGET', key('slot', slot), 'ticket') == ticket
end

operations.reap = reap

function operations.greet(worker)
  call('HDEL', key('refused'), worker)
end

function operations.join(slot, worker, record, speed, timeout)
  if call('EXISTS', key('slot', slot)) == 1 then return end
  call('HSET', key('slot', slot), 'worker', worker, 'record', record, 'speed', speed,
    'timeout', timeout)
  call('ZADD', key('leases'), now + LEASE, slot)
  make_idle(slot)
  fleet_changed()
end

function operations.leave(slot)
  remove(slot)
  dispatch()
end

-- Returns the slot's standing, then the jobs whose routes are older than the fleet.
-- `working` says whether the slot's Celery worker has a message in hand.
function operations.beat(slot, working, draining, vitals)
  if call('EXISTS', key('slot', slot)) == 0 then return {'unknown'} end
  if not is_live(slot) then fleet_changed() end
  unlogged('ZADD', key('leases'), now + LEASE, slot)
  unlogged('HSET', key('slot', slot), 'vitals', vitals)
  if draining == '1' then drain(slot) end
  reap()
  local since, claimed = unpack(call('HMGET', key('slot', slot), 'since', 'claimed'))
  if since and working == '0' and (claimed or math.abs(now - since) > UNCLAIMED) then
    give_back(slot)
    call('DEL', key('queue', slot))
    dispatch()
  elseif not since and working == '0' and call('ZSCORE', key('idle'), slot) then
    offer(slot)
  end
  local ticket, leaving = unpack(call('HMGET', key('slot', slot), 'ticket', 'draining'))
  local reply = {leaving and (ticket and 'draining' or 'drained') or 'known'}
  local epoch = call('HGET', key('pool'), 'epoch')
  for _, job in ipairs(call('ZRANGE', key('active'), 0, -1)) do
    if call('HGET', key('job', job), 'epoch') ~= epoch then reply[#reply + 1] = job end
  end
  return reply
end

function operations.drain(worker)
  local found = 0
  for _, slot in ipairs(call('ZRANGE', key('leases'), now, 'inf', 'BYSCORE')) do
    if call('HGET', key('slot', slot), 'worker') == worker then
      drain(slot)
      found = found + 1
    end
  end
  return found
end

function operations.claim(slot, ticket)
  if not holds(slot, ticket) then return end
  local job, id = unpack(call('HMGET', key('slot', slot), 'job', 'task'))
  local task = read_task(job, id)
  if not task then
    release(slot)
    return offer(slot)
  end
  call('HSET', key('slot', slot), 'claimed', 1)
  call('HSETNX', key('job', job), 'started', now)
  task.strikes, task.suspect = nil, nil
  task.job, task.id, task.now = job, id, string.format('%.6f', now)
  task.opened = call('HGET', key('job', job), 'opened')
  return cjson.encode(task)
end

local function account(slot, job, task, seconds, backends)
  local worker = call('HGET', key('slot', slot), 'worker')
  call('HINCRBY', key('job', job, 'tally'), worker .. ' ' .. backends, 1)
  call('HINCRBY', key('slot', slot), 'tasks', 1)
  call('ZINCRBY', key('active'), seconds, job)
  if task.verdict or task.count == 0 then return end
  local pace = seconds / task.count
  call('HSET', key('slot', slot), 'pace', pace, 'last', now)
  call('HSET', key('job', job), 'passed ' .. task.stage, 1)
  if call('HSET', key('job', job, 'pace'), task.stage .. ' ' .. slot, pace) == 0 then
    call('HINCRBYFLOAT', key('job', job), 'busy', seconds)
    call('HINCRBY', key('job', job), 'timed', task.count)
  end
end

-- The first result of a task counts, and only from a slot that still holds its ticket.
function operations.commit(slot, ticket, rows, failed, backends, row_error, traced)
  if not holds(slot, ticket) then return 0 end
  local seconds = math.max(now - call('HGET', key('slot', slot), 'since'), 0)
  local job, id, task = release(slot)
  if task then
    call('HDEL', key('job', job, 'tasks'), id)
    call('HDEL', key('job', job), 'full')
    refer(job, task.blob, -1)
    account(slot, job, task, seconds, backends)
    if traced == '1' then call('HINCRBY', key('job', job), 'traces', 1) end
    if rows ~= '0' and task.stage + 1 < tonumber(call('HGET', key('job', job), 'stages')) then
      task_from_upload(job, task.stage + 1, tonumber(rows))
    else
      local blob = unique()
      keep_upload(job, blob)
      call('XADD', key('job', job, 'results'), '*', 'blob', blob)
      call('HINCRBY', key('job', job), 'done', rows + failed)
      call('HINCRBY', key('job', job), 'failed', failed)
      call('HINCRBY', key('pool'), 'rows', rows + failed)
      if row_error ~= '' then call('HSETNX', key('job', job), 'row_error', row_error) end
    end
    finish_if_done(job)
  end
  dispatch()
  return task and 1 or 0
end

-- A task's trace follows its commit, since it times that too. `traces` counts those to come.
function operations.trace(job, spans)
  if not call('HGET', key('job', job), 'traces') then return end
  call('XADD', key('job', job, 'results'), '*', 'trace', spans)
  call('HINCRBY', key('job', job), 'traces', -1)
end

local function halve(job, id, task)
  local half, count = math.floor(task.count / 2), task.count
  call('HDEL', key('job', job, 'tasks'), id)
  refer(job, task.blob, 1)
  for _, part in ipairs({{task.first + half, count - half}, {task.first, half}}) do
    task.first, task.count = unpack(part)
    make_ready(job, unique(), task, 'LPUSH')
  end
end

-- The task crashed or hung its process. A row fails only once it has done that twice, alone,
-- and one that `lacked_memory` only once no larger board is left to try.
function operations.blame(slot, ticket, reason, lacked_memory)
  if not holds(slot, ticket) then return end
  local job, id, task = release(slot)
  if task then call('HDEL', key('job', job, 'pace'), task.stage .. ' ' .. slot) end
  if task and holders(job, id) == 0 then
    if task.count > 1 then
      halve(job, id, task)
    else
      task.strikes, task.suspect = task.strikes + 1, slot
      if lacked_memory == '1' then outgrow(job, id, slot) end
      local may_fit = lacked_memory == '1' and next(larger_slots(job, id, task))
      task.verdict = task.strikes >= 2 and not may_fit and reason or nil
      make_ready(job, id, task, 'LPUSH')
      local guilty = task.verdict and call('HINCRBY', key('job', job), 'guilty', 1) or 0
      if guilty >= HOPELESS and not call('HGET', key('job', job), 'passed ' .. task.stage) then
        stop(job, 'failed', 'Stage ' .. task.stage .. ' fails on every row: ' .. reason)
      end
    end
  end
  dispatch()
end

-- Redis has long had no room for a task's result. The client is told, since it cannot see that.
function operations.full(slot, ticket)
  local job = holds(slot, ticket) and call('HGET', key('slot', slot), 'job')
  if job and is_active(job) then call('HSET', key('job', job), 'full', 1) end
end

-- Keeps a slot off a job that it turned out not to be able to run, by changing the job's needs.
function operations.decline(slot, ticket, needs)
  if not holds(slot, ticket) then return end
  local job = call('HGET', key('slot', slot), 'job')
  give_back(slot)
  if is_active(job) then
    call('HSET', key('job', job), 'needs', needs)
    call('HDEL', key('job', job, 'routes'), slot)
    fleet_changed()
  end
  dispatch()
end

function queries.fleet()
  local fleet = {now = clock[1] + clock[2] / 1e6, slots = {}, refused = fields(key('refused'))}
  for _, slot in ipairs(call('ZRANGE', key('leases'), now, 'inf', 'BYSCORE')) do
    fleet.slots[slot] = fields(key('slot', slot))
  end
  fleet.epoch = call('HGET', key('pool'), 'epoch') or 0
  fleet.rows = call('HGET', key('pool'), 'rows') or 0
  fleet.silent = call('ZCOUNT', key('leases'), 0, now)
  return cjson.encode(fleet)
end
