-- A task is ready, then sent to a queue, then held by a slot. This file has the first two states.

local BAND = 1e9  -- A line is ordered by priority, in bands this wide, and within a band by turn.

local function read_task(job, id)
  local packed = call('HGET', key('job', job, 'tasks'), id)
  return packed and cmsgpack.unpack(packed)
end

local function write_task(job, id, task)
  call('HSET', key('job', job, 'tasks'), id, cmsgpack.pack(task))
end

-- Wakes one of the slots that send to the queue.
local function ring(queue)
  local bell = key('queue', queue, 'bell')
  if call('EXISTS', bell) == 0 then unlogged('RPUSH', bell, 1) end
end

local function has_room(queue, priority)
  local size, sent = unpack(call('HMGET', key('queue', queue, 'window'), 'size', 'sent ' .. priority))
  return tonumber(sent or 0) < tonumber(size or 1)
end

-- A stage stands in its queue's line while it has ready tasks and the next stage has none, so
-- that a quick stage cannot fill Redis with tensors that a slow one has no time for.
local function line_up(job, stage)
  local queue, priority, cost = unpack(call('HMGET', key('job', job), 'queue ' .. stage, 'priority', 'cost'))
  if not queue then return end
  local line, band, ready = key('queue', queue, 'line'), -priority * BAND, key('job', job, 'ready')
  if call('EXISTS', ready .. ':' .. stage) == 0 or call('EXISTS', ready .. ':' .. stage + 1) == 1 then
    return call('ZREM', line, job .. ' ' .. stage)
  end
  local front = call('ZRANGE', line, band, band + BAND / 2, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2]
  call('ZADD', line, 'NX', (front or band) + cost, job .. ' ' .. stage)
  if has_room(queue, priority) then ring(queue) end
end

local function make_ready(job, id, stage, push)
  call(push, key('job', job, 'ready', stage), id)
  line_up(job, stage)
  line_up(job, stage - 1)
end

local function mark_sent(queue, job, stage, id, time)
  local priority = call('HGET', key('job', job), 'priority')
  call('ZADD', key('queue', queue, 'sent'), time, table.concat({job, stage, id, priority}, ' '))
  call('HINCRBY', key('queue', queue, 'window'), 'sent ' .. priority, 1)
  unlogged('ZADD', key('priorities'), now, priority)
end

-- Frees a message's place in its window. False if another copy of it has come before.
local function mark_delivered(queue, job, stage, id, priority)
  local entry, window = table.concat({job, stage, id, priority}, ' '), key('queue', queue, 'window')
  local time = call('ZSCORE', key('queue', queue, 'sent'), entry)
  if not time then return false end
  call('ZREM', key('queue', queue, 'sent'), entry)
  unlogged('HSET', window, 'delivered ' .. priority, time)
  if call('HINCRBY', window, 'sent ' .. priority, -1) == 0 then
    call('HDEL', window, 'sent ' .. priority, 'delivered ' .. priority)
  end
  if call('EXISTS', key('queue', queue, 'line')) == 1 then ring(queue) end
  return true
end

-- The arguments after `cost` are a queue's name and its capability for each stage.
function operations.route(job, needs, cost, ...)
  if not is_running(job) then return end
  call('HSET', key('job', job), 'needs', needs, 'cost', cost)
  for stage = 0, select('#', ...) / 2 - 1 do
    local queue, capability = select(2 * stage + 1, ...)
    call('HSET', key('job', job), 'queue ' .. stage, queue)
    if call('ZADD', key('queues'), now, capability) == 1 then
      call('HSET', key('pool'), 'revision', unique())
      for _, slot in ipairs(call('ZRANGE', key('slots'), 0, -1)) do ring(slot) end
    end
    line_up(job, stage)
  end
end

-- Gives the id of a stage's next task, which the caller then sends, unless the window is full.
function operations.take(queue, size, job, stage, cost)
  local line, member = key('queue', queue, 'line'), job .. ' ' .. stage
  local routed, priority = unpack(call('HMGET', key('job', job), 'queue ' .. stage, 'priority'))
  if routed ~= queue or not is_running(job) then call('ZREM', line, member) end
  unlogged('HSET', key('queue', queue, 'window'), 'size', size)
  if not (call('ZSCORE', line, member) and has_room(queue, priority)) then return end
  local id = call('LPOP', key('job', job, 'ready', stage))
  if id then mark_sent(queue, job, stage, id, now) end
  call('ZINCRBY', line, cost, member)
  line_up(job, stage)
  line_up(job, stage - 1)
  return id
end

-- The first `count` stages in a line, each with its turn, priority, cost and ready tasks.
function queries.line(queue, count)
  local flat, heads = call('ZRANGE', key('queue', queue, 'line'), 0, count - 1, 'WITHSCORES'), {}
  for i = 1, #flat, 2 do
    local job, stage = string.match(flat[i], '(.+) (%d+)')
    local priority, cost = unpack(call('HMGET', key('job', job), 'priority', 'cost'))
    heads[#heads + 1] = {job, stage, flat[i + 1], priority, cost, call('LLEN', key('job', job, 'ready', stage))}
  end
  return heads
end
