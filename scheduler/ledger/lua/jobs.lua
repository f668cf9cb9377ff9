-- The steps of a job's life, from which `../jobs.py` and `../trips.py` make a client's requests.

local ABANDONED = 60      -- A job whose client is silent for this long is dropped.
local WARM = 600          -- How long a collected job of a `Pipeline` holds its models for the next one.
local REMEMBERED = 86400  -- How long the summary of a job stays after its tensors are gone.

local function refer(job, blob, change)
  if call('HINCRBY', key('job', job, 'blobs'), blob, change) <= 0 then
    call('HDEL', key('job', job, 'blobs'), blob)
    call('DEL', key('job', job, 'blob', blob))
  end
end

function operations.keep_upload(job, blob)
  write_tensors('RENAME', key('upload'), key('job', job, 'blob', blob))
  refer(job, blob, 1)
end

function operations.task_from_upload(job, stage, count)
  local id = unique()
  operations.keep_upload(job, id)
  write_task(job, id, {stage = stage, blob = id, first = 0, count = count, strikes = 0})
  call('HINCRBY', key('job', job, 'queued'), stage, 1)
  make_ready(job, id, stage, 'RPUSH')
end

local function delete_parts(job, ...)
  local names = {...}
  for i, part in ipairs(names) do names[i] = key('job', job, part) end
  call('DEL', unpack(names))
end

local function release_models(job)
  for _, model in ipairs(call('SMEMBERS', key('job', job, 'models'))) do
    call('SREM', key('model', model, 'jobs'), job)
    if call('EXISTS', key('model', model, 'jobs')) == 0 then call('DEL', key('model', model)) end
  end
  delete_parts(job, 'models')
end

local function delete_work(job)
  local stages, warm = unpack(call('HMGET', key('job', job), 'stages', 'warm'))
  if not warm then release_models(job) end
  delete_parts(job, 'tasks', 'queued', 'upload', 'waiting', 'running', 'routes', 'pace', 'outgrew')
  call('ZREM', key('active'), job)  -- Only earlier releases write this, and the last five parts.
  if call('HDEL', key('job', job), 'spec') == 0 then return end
  for stage = 0, (stages or 0) - 1 do
    call('DEL', key('job', job, 'ready', stage))
    operations.line_up(job, stage)
  end
end

local function delete_tensors(job)
  delete_work(job)
  for _, blob in ipairs(call('HKEYS', key('job', job, 'blobs'))) do delete_parts(job, 'blob:' .. blob) end
  delete_parts(job, 'blobs', 'results')
  call('HDEL', key('job', job), 'traces')
end

function operations.forget(job)
  release_models(job)
  delete_tensors(job)
  delete_parts(job, 'tally', 'failures', 'names')
  call('DEL', key('job', job))
  call('ZREM', key('jobs'), job)
end

-- Leaves only the summary of a job that has been collected, has failed or is cancelled.
function operations.close(job)
  call('HSETNX', key('job', job), 'ended', now)
  call('ZADD', key('jobs'), now + (call('HGET', key('job', job), 'warm') and WARM or REMEMBERED), job)
  delete_tensors(job)
end

function operations.finish_if_done(job)
  if call('EXISTS', key('job', job, 'tasks')) == 1 then return end
  local sealed, keep = unpack(call('HMGET', key('job', job), 'sealed', 'keep'))
  if not sealed then return end
  call('HSET', key('job', job), 'state', 'done', 'ended', now)
  delete_work(job)
  if keep then call('ZADD', key('jobs'), now + keep, job) end
end

-- A job lives only while its client is heard from, until it is sealed with a time to be kept.
function operations.heard_from_client(job)
  local keep, collected, reason = unpack(call('HMGET', key('job', job), 'keep', 'collected', 'error'))
  if not (keep or collected or reason) then call('ZADD', key('jobs'), 'XX', now + ABANDONED, job) end
end

-- The arguments after the job's id are its fields and their values.
function operations.open(job, ...)
  if call('ZSCORE', key('jobs'), job) or call('EXISTS', key('job', job)) == 1 then operations.forget(job) end
  call('HSET', key('job', job), 'state', 'running', 'opened', now, ...)
  call('ZADD', key('jobs'), now + ABANDONED, job)
end

-- The entries after an id. Until `room` bytes are used, each brings its batch if that is one piece.
function operations.results(job, after, count, room)
  local entries = call('XRANGE', key('job', job, 'results'), '(' .. after, '+', 'COUNT', count)
  for _, entry in ipairs(entries) do
    local blob = room > 0 and entry[2][1] == 'blob' and key('job', job, 'blob', entry[2][2])
    entry[3] = blob and call('LLEN', blob) == 1 and call('LINDEX', blob, 0) or ''
    room = room - #entry[3]
  end
  return entries
end
