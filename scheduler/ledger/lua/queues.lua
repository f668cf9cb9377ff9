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

local function ring_if_low(queue, priority)
  local size, sent = unpack(call('HMGET', key('queue', queue, 'window'), 'size', 'sent ' .. priority))
  if tonumber(sent or 0) < tonumber(size or 1) then ring(queue) end
end

-- A stage stands in its queue's line while it has ready tasks and the next stage has none, so
-- that a quick stage cannot fill Redis with tensors that a slow one has no time for.
function operations.line_up(job, stage)
  if stage < 0 then return end
  local queue, priority, cost = unpack(call('HMGET', key('job', job), 'queue ' .. stage, 'priority', 'cost'))
  if not queue then return end
  local line, band, ready = key('queue', queue, 'line'), -priority * BAND, key('job', job, 'ready')
  if call('EXISTS', ready .. ':' .. stage) == 0 or call('EXISTS', ready .. ':' .. stage + 1) == 1 then
    return call('ZREM', line, job .. ' ' .. stage)
  end
  local front = call('ZRANGE', line, band, band + BAND / 2, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2]
  call('ZADD', line, 'NX', (front or band) + cost, job .. ' ' .. stage)
  ring_if_low(queue, priority)
end

local function make_ready(job, id, stage, push)
  if call(push, key('job', job, 'ready', stage), id) > 1 then return end
  operations.line_up(job, stage)
  operations.line_up(job, stage - 1)
end

local function mark_sent(queue, job, stage, id, priority, time)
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
  if call('HINCRBY', window, 'sent ' .. priority, -1) == 0 then
    call('HDEL', window, 'sent ' .. priority, 'delivered ' .. priority)
  else
    unlogged('HSET', window, 'delivered ' .. priority, time)
  end
  if call('EXISTS', key('queue', queue, 'line')) == 1 then ring_if_low(queue, priority) end
  return true
end

-- A job needs the queue that a capability names. Every slot is told of one that is new.
function operations.need(capability)
  if call('ZADD', key('queues'), now, capability) == 0 then return end
  call('HSET', key('pool'), 'revision', unique())
  for _, slot in ipairs(call('ZRANGE', key('slots'), 0, -1)) do ring(slot) end
end

-- Gives the id of a stage's next task, which the caller then sends, unless `most` have been sent.
function operations.take(queue, most, job, stage, cost)
  local line, member, ready = key('queue', queue, 'line'), job .. ' ' .. stage, key('job', job, 'ready', stage)
  local routed, priority, state = unpack(call('HMGET', key('job', job), 'queue ' .. stage, 'priority', 'state'))
  if routed ~= queue or state ~= 'running' then call('ZREM', line, member) end
  if tonumber(call('HGET', key('queue', queue, 'window'), 'sent ' .. (priority or 0)) or 0) >= most then return end
  if not call('ZADD', line, 'XX', 'INCR', cost, member) then return end
  local id = call('LPOP', ready)
  if id then mark_sent(queue, job, stage, id, priority, now) end
  if call('EXISTS', ready) == 1 then return id end
  operations.line_up(job, stage)
  operations.line_up(job, stage - 1)
  return id
end

-- The first `count` stages in a line, each with its turn, priority, cost and ready tasks.
function operations.line(queue, count)
  local flat, heads = call('ZRANGE', key('queue', queue, 'line'), 0, count - 1, 'WITHSCORES'), {}
  for i = 1, #flat, 2 do
    local job, stage = string.match(flat[i], '(.+) (%d+)')
    local priority, cost = unpack(call('HMGET', key('job', job), 'priority', 'cost'))
    heads[#heads + 1] = {job, stage, flat[i + 1], priority, cost, call('LLEN', key('job', job, 'ready', stage))}
  end
  return heads
end
