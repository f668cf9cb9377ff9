-- A slot's life: join, beat, claim a task, commit it or be blamed for it, leave.

local SILENCE = 3     -- If no slot has called for this long, Redis itself is taken to have been away.
local GRACE = 4       -- After such a silence, slots get this long to renew their leases.
local UNCLAIMED = 2   -- A message that has not reached an idle slot by then is lost.
local HOPELESS = 16   -- This many rows that each crash a stage, before any passes it, fail the job.
local RECENT = 48     -- How many of a slot's last tasks are listed, for rates.

local function remove(slot)
  give_back(slot)
  call('DEL', key('slot', slot), key('slot', slot, 'recent'), key('queue', slot))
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
  for _, slot in ipairs(dead) do
    local lost = loss(slot)
    if lost then note_absence(lost.worker, lost.kind, nil, lost.since) end
    remove(slot)
  end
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
  forget_absences(worker, cjson.decode(record).kind)
  make_idle(slot)
  fleet_changed()
end

function operations.leave(slot)
  local worker, draining = unpack(call('HMGET', key('slot', slot), 'worker', 'draining'))
  if draining then forget_absences(worker) end
  remove(slot)
  dispatch()
end

-- Returns the slot's standing, its doubts, then the jobs whose routes are older than the fleet.
-- `working` says whether the slot's Celery worker has a message in hand.
function operations.beat(slot, working, draining, vitals)
  if call('EXISTS', key('slot', slot)) == 0 then return {'unknown', '0'} end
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
  local ticket, leaving, doubts = unpack(call('HMGET', key('slot', slot), 'ticket', 'draining', 'doubts'))
  local reply = {leaving and (ticket and 'draining' or 'drained') or 'known', doubts or '0'}
  local epoch = call('HGET', key('pool'), 'epoch')
  for _, job in ipairs(call('ZRANGE', key('active'), 0, -1)) do
    if call('HGET', key('job', job), 'epoch') ~= epoch then reply[#reply + 1] = job end
  end
  return reply
end

function operations.drain(worker)
  local found = forget_absences(worker)
  for _, slot in ipairs(call('ZRANGE', key('leases'), 0, -1)) do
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
  task.room = tonumber(call('HGET', key('job', job), 'room') or 0)
  return cjson.encode(task)
end

local function account(slot, job, task, seconds, backends)
  local worker = call('HGET', key('slot', slot), 'worker')
  call('HINCRBY', key('job', job, 'tally'), worker .. ' ' .. backends, 1)
  call('HINCRBY', key('slot', slot), 'tasks', 1)
  call('ZINCRBY', key('active'), seconds, job)
  if task.verdict or task.count == 0 then return end
  local pace = seconds / task.count
  call('HSET', key('slot', slot), 'pace', pace, 'last', now, 'sound', 1, 'doubts', 0)
  for crashed in string.gmatch(task.suspect or '', '%S+') do
    if is_live(crashed) and not call('HGET', key('slot', crashed), 'sound') then
      call('HINCRBY', key('slot', crashed), 'doubts', 1)
    end
  end
  call('HSET', key('job', job), 'passed ' .. task.stage, 1)
  if call('HSET', key('job', job, 'pace'), task.stage .. ' ' .. slot, pace) == 0 then
    call('HINCRBYFLOAT', key('job', job), 'busy', seconds)
    call('HINCRBY', key('job', job), 'timed', task.count)
  end
end

local function list_as_recent(slot, job, task, seconds, computing)
  local recent, rows = key('slot', slot, 'recent'), task.count / call('HGET', key('job', job), 'stages')
  unlogged('RPUSH', recent, string.format('%s %.6f %.6f %g %s', job, now - seconds, now, rows, computing))
  unlogged('LTRIM', recent, -RECENT, -1)
  unlogged('EXPIRE', recent, REMEMBERED)
end

-- The first result of a task counts, and only from a slot that still holds its ticket.
function operations.commit(slot, ticket, rows, failed, backends, failures, computing, traced)
  if not holds(slot, ticket) then return 0 end
  local seconds = math.max(now - call('HGET', key('slot', slot), 'since'), 0)
  local job, id, task = release(slot)
  if task then
    call('HDEL', key('job', job, 'tasks'), id)
    call('HDEL', key('job', job), 'full')
    refer(job, task.blob, -1)
    account(slot, job, task, seconds, backends)
    list_as_recent(slot, job, task, seconds, computing)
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
      if failed ~= '0' then note_failures(job, cjson.decode(failures)) end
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
  task.suspect = nil
  for _, part in ipairs({{task.first + half, count - half}, {task.first, half}}) do
    task.first, task.count = unpack(part)
    make_ready(job, unique(), task, 'LPUSH')
  end
end

-- The task crashed or hung its process. That tells against its rows only if the slot was `sound`,
-- having finished its last task, or if no slot is left to try. Otherwise the task moves on whole,
-- and if it passes there, this slot gets one more of its `doubts`. A row fails only once it has
-- crashed twice alone, and one that `lacked_memory` only once no larger board is left to try.
function operations.blame(slot, ticket, reason, lacked_memory)
  if not holds(slot, ticket) then return end
  local was_sound = call('HDEL', key('slot', slot), 'sound') == 1
  local job, id, task = release(slot)
  if task then call('HDEL', key('job', job, 'pace'), task.stage .. ' ' .. slot) end
  if task and holders(job, id) == 0 then
    if not has_crashed(task, slot) then task.suspect = (task.suspect or '') .. ' ' .. slot end
    local is_telling = was_sound or not has_untried_slot(job, task)
    if task.count > 1 and is_telling then
      halve(job, id, task)
    elseif task.count > 1 then
      make_ready(job, id, task, 'LPUSH')
    else
      task.strikes = task.strikes + 1
      if lacked_memory == '1' then outgrow(job, id, slot) end
      local may_fit = lacked_memory == '1' and next(larger_slots(job, id, task))
      local is_guilty = task.strikes >= 2 and is_telling and not may_fit
      task.verdict = task.verdict or (is_guilty and reason) or nil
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

function operations.fetched(slot, bytes)
  if call('HGET', key('slot', slot), 'job') then unlogged('HSET', key('slot', slot), 'fetched', bytes) end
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
  local fleet = {now = now, slots = {}, refused = fields(key('refused'))}
  for _, slot in ipairs(call('ZRANGE', key('leases'), now, 'inf', 'BYSCORE')) do
    fleet.slots[slot] = fields(key('slot', slot))
  end
  fleet.epoch = call('HGET', key('pool'), 'epoch') or 0
  fleet.rows = call('HGET', key('pool'), 'rows') or 0
  fleet.silent = call('ZCOUNT', key('leases'), 0, now)
  return cjson.encode(fleet)
end

function queries.overview()
  local recent = {}
  for _, slot in ipairs(call('ZRANGE', key('leases'), now, 'inf', 'BYSCORE')) do
    recent[slot] = call('LRANGE', key('slot', slot, 'recent'), 0, -1)
  end
  return {queries.fleet(), cjson.encode({recent = recent, absent = absences()})}
end
