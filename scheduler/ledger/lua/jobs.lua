-- A job's life: open, add rows, seal, finish, collect or expire.

local WARM = 600  -- How long a collected job of a `Pipeline` holds its models for the next one.
local KEPT_FAILURES, IDS_A_PIECE = 10, 256  -- As in jobs.py.

local function release_models(job)
  for _, model in ipairs(call('SMEMBERS', key('job', job, 'models'))) do
    call('SREM', key('model', model, 'jobs'), job)
    if call('EXISTS', key('model', model, 'jobs')) == 0 then call('DEL', key('model', model)) end
  end
  call('DEL', key('job', job, 'models'))
end

local function delete_work(job)
  for _, stage in ipairs(call('ZRANGE', key('job', job, 'waiting'), 0, -1)) do
    call('DEL', key('job', job, 'ready', stage))
  end
  if not call('HGET', key('job', job), 'warm') then release_models(job) end
  for _, part in ipairs({'tasks', 'waiting', 'running', 'routes', 'pace', 'outgrew', 'upload'}) do
    call('DEL', key('job', job, part))
  end
  call('HDEL', key('job', job), 'spec')
  call('ZREM', key('active'), job)
end

local function delete_tensors(job)
  delete_work(job)
  for _, blob in ipairs(call('HKEYS', key('job', job, 'blobs'))) do
    call('DEL', key('job', job, 'blob', blob))
  end
  call('DEL', key('job', job, 'blobs'), key('job', job, 'results'))
  call('HDEL', key('job', job), 'traces')
end

local function forget(job)
  release_models(job)
  delete_tensors(job)
  call('DEL', key('job', job), key('job', job, 'tally'))
  call('ZREM', key('jobs'), job)
end

local function expire_jobs()
  for _, job in ipairs(call('ZRANGE', key('jobs'), 0, now, 'BYSCORE')) do forget(job) end
end

local function stop(job, state, reason)
  release_models(job)
  call('HSET', key('job', job), 'state', state, 'error', reason)
  call('HSETNX', key('job', job), 'ended', now)
  call('ZADD', key('jobs'), now + REMEMBERED, job)
  delete_tensors(job)
end

local function finish_if_done(job)
  local sealed, keep = unpack(call('HMGET', key('job', job), 'sealed', 'keep'))
  if not sealed or call('EXISTS', key('job', job, 'tasks')) == 1 then return end
  call('HSET', key('job', job), 'state', 'done', 'ended', now)
  delete_work(job)
  if keep then call('ZADD', key('jobs'), now + keep, job) end
end

-- A job lives only while its client is heard from, until `seal` gives it a time to be kept.
local function heard_from_client(job)
  local keep, collected, reason = unpack(call('HMGET', key('job', job), 'keep', 'collected', 'error'))
  if not (keep or collected or reason) then call('ZADD', key('jobs'), 'XX', now + ABANDONED, job) end
end

function operations.open(job, name, count, priority, stages, needs, notes)
  forget(job)
  call('HSET', key('job', job), 'state', 'running', 'name', name, 'count', count, 'opened', now,
    'priority', priority, 'stages', stages, 'needs', needs, 'notes', notes)
  call('ZADD', key('jobs'), now + ABANDONED, job)
  call('ZADD', key('active'), call('HGET', key('pool'), 'turn') or 0, job)
end

-- Returns 1 if the pool has the graph, which the client may just have put in job:J:upload.
function operations.hold_model(job, model, uploaded)
  if not is_active(job) then return call('DEL', key('job', job, 'upload')) and -1 end
  heard_from_client(job)
  call('SADD', key('job', job, 'models'), model)
  call('SADD', key('model', model, 'jobs'), job)
  if tonumber(uploaded) == call('LLEN', key('job', job, 'upload')) then
    call('RENAME', key('job', job, 'upload'), key('model', model))
  end
  if uploaded ~= 'more' then call('DEL', key('job', job, 'upload')) end
  return call('EXISTS', key('model', model))
end

function operations.keep_warm(job)
  if is_active(job) then call('HSET', key('job', job), 'warm', 1) end
end

function operations.describe(job, spec)
  if is_active(job) then call('HSET', key('job', job), 'spec', spec) end
end

-- Keeps what collecting needs beside the results, where it is deleted with them.
function operations.attach(job, name)
  if is_active(job) then keep_upload(job, name) end
end

-- Sets room aside for each of a submitted job's rows, of which `growth` is not yet taken when the
-- row has been added. Returns the bytes that other jobs have set aside and not yet taken.
function operations.reserve(job, room, growth)
  if is_active(job) then call('HSET', key('job', job), 'room', room, 'growth', growth) end
  local bytes = 0
  for _, other in ipairs(call('ZRANGE', key('active'), 0, -1)) do
    local count, done, sealed, whole, rest =
      unpack(call('HMGET', key('job', other), 'count', 'done', 'sealed', 'room', 'growth'))
    if whole and other ~= job then bytes = bytes + (count - (done or 0)) * (sealed and rest or whole) end
  end
  return bytes
end

-- Keeps the first of a job's failed rows, with their ids if the job has attached those.
local function note_failures(job, failures)
  local kept = cjson.decode(call('HGET', key('job', job), 'failures') or '[]')
  for i = 1, math.min(#failures, KEPT_FAILURES - #kept) do
    local row, reason = unpack(failures[i])
    local ids = call('LINDEX', key('job', job, 'blob', 'ids'), math.floor(row / IDS_A_PIECE))
    kept[#kept + 1] = {row = row, reason = reason, id = ids and cjson.decode(ids)[row % IDS_A_PIECE + 1] or nil}
    call('HSET', key('job', job), 'failures', cjson.encode(kept), 'row_error', kept[1].reason)
  end
end

-- The client of a run attaches no ids, and names the failed rows as they come back.
function operations.name_failure(job, row, id)
  local kept = cjson.decode(call('HGET', key('job', job), 'failures') or '[]')
  for _, failure in ipairs(kept) do
    if failure.row == tonumber(row) then
      failure.id = id
      call('HSET', key('job', job), 'failures', cjson.encode(kept))
    end
  end
end

function operations.route(job, epoch, ...)
  if not is_active(job) then return end
  if tonumber(epoch) < tonumber(call('HGET', key('job', job), 'epoch') or 0) then return end
  call('HSET', key('job', job), 'epoch', epoch)
  call('DEL', key('job', job, 'routes'))
  if ... then call('HSET', key('job', job, 'routes'), ...) end
  dispatch()
end

-- `number` counts the client's calls from 1, so that a repeat adds nothing. A gap means that Redis
-- came back from an older state.
function operations.add(job, number, count)
  if not is_active(job) then return end
  heard_from_client(job)
  local due = (call('HGET', key('job', job), 'added') or 0) + 1
  if tonumber(number) > due then return forget(job) end
  if tonumber(number) == due then
    call('HSET', key('job', job), 'added', number)
    task_from_upload(job, 0, tonumber(count))
    dispatch()
  end
  return 1
end

-- No more rows will come. Returns how many batches the job has had.
function operations.seal(job, keep)
  if is_active(job) then
    call('HSET', key('job', job), 'sealed', 1)
    if keep then
      call('HSET', key('job', job), 'keep', keep)
      call('ZADD', key('jobs'), 'inf', job)
    end
    finish_if_done(job)
    dispatch()
  end
  return tonumber(call('HGET', key('job', job), 'added') or 0)
end

-- Deletes results that the client has saved.
function operations.acknowledge(job, ...)
  heard_from_client(job)
  for _, entry in ipairs({...}) do
    local found = call('XRANGE', key('job', job, 'results'), entry, entry)[1]
    if found and found[2][1] == 'blob' then refer(job, found[2][2], -1) end
    if found then call('XDEL', key('job', job, 'results'), entry) end
  end
  return call('HGET', key('job', job), 'state')
end

function operations.collected(job)
  local state = call('HGET', key('job', job), 'state')
  if state ~= 'done' and state ~= 'running' then return end
  call('HSET', key('job', job), 'state', 'done', 'collected', 1)
  call('HSETNX', key('job', job), 'ended', now)
  call('ZADD', key('jobs'), now + (call('HGET', key('job', job), 'warm') and WARM or REMEMBERED), job)
  delete_tensors(job)
end

function operations.cancel(job)
  local state, collected = unpack(call('HMGET', key('job', job), 'state', 'collected'))
  if state == 'running' or (state == 'done' and not collected) then
    stop(job, 'cancelled', 'It was cancelled.')
  end
end

function operations.fail(job, reason)
  if is_active(job) then stop(job, 'failed', reason) end
end

-- Some of the job's data is missing. The client of a run then sends again what it needs.
function operations.lose(job, reason)
  if call('HGET', key('job', job), 'keep') then operations.fail(job, reason) else forget(job) end
end

operations.forget = forget
operations.expire = expire_jobs

function queries.status(job)
  local expires = call('ZSCORE', key('jobs'), job)
  if not expires or (expires ~= 'inf' and tonumber(expires) < now) then return end
  local status = {now = now, expires = expires, tally = fields(key('job', job, 'tally')), ready = {}}
  for _, name in ipairs({'state', 'name', 'count', 'priority', 'opened', 'started', 'ended', 'keep',
      'collected', 'error', 'row_error', 'done', 'failed', 'busy', 'timed', 'traces', 'full', 'needs', 'notes',
      'failures'}) do
    status[name] = call('HGET', key('job', job), name) or nil
  end
  for _, stage in ipairs(call('ZRANGE', key('job', job, 'waiting'), 0, -1)) do
    status.ready[stage] = call('LLEN', key('job', job, 'ready', stage))
  end
  status.unfinished = call('HLEN', key('job', job, 'tasks'))
  return cjson.encode(status)
end

function queries.routes(job)
  local needs = is_active(job) and call('HGET', key('job', job), 'needs')
  return needs and cjson.encode({needs = needs, routes = fields(key('job', job, 'routes'))})
end
