-- A task is one stage on `count` rows of a blob, from the position `first`.

local function read_task(job, id)
  local packed = call('HGET', key('job', job, 'tasks'), id)
  return packed and cmsgpack.unpack(packed)
end

local function make_ready(job, id, task, push)
  call('HSET', key('job', job, 'tasks'), id, cmsgpack.pack(task))
  call(push, key('job', job, 'ready', task.stage), id)
  call('ZADD', key('job', job, 'waiting'), task.stage, task.stage)
end

local function refer(job, blob, change)
  if call('HINCRBY', key('job', job, 'blobs'), blob, change) <= 0 then
    call('HDEL', key('job', job, 'blobs'), blob)
    call('DEL', key('job', job, 'blob', blob))
  end
end

local function keep_upload(job, blob)
  write_tensors('RENAME', key('upload'), key('job', job, 'blob', blob))
  refer(job, blob, 1)
end

local function task_from_upload(job, stage, count)
  local id = unique()
  keep_upload(job, id)
  make_ready(job, id, {stage = stage, blob = id, first = 0, count = count, strikes = 0}, 'RPUSH')
end

local function holders(job, id)
  local count = 0
  for _, held in ipairs(call('HVALS', key('job', job, 'running'))) do
    if held == id then count = count + 1 end
  end
  return count
end

local function make_idle(slot)
  local speed, draining = unpack(call('HMGET', key('slot', slot), 'speed', 'draining'))
  if speed and not draining then call('ZADD', key('idle'), speed, slot) end
end

-- Takes its task away from a slot. Returns the job, the task's id, and the task if unfinished.
local function release(slot)
  local job, id = unpack(call('HMGET', key('slot', slot), 'job', 'task'))
  if not job then return end
  call('HDEL', key('slot', slot), 'ticket', 'job', 'task', 'rows', 'since', 'claimed', 'fetched')
  call('HDEL', key('job', job, 'running'), slot)
  make_idle(slot)
  return job, id, read_task(job, id)
end

-- A dead board or a lost message is no fault of the rows, so this counts nothing against them.
local function give_back(slot)
  local job, id, task = release(slot)
  if task and holders(job, id) == 0 then make_ready(job, id, task, 'LPUSH') end
end

-- Puts a message of Celery's protocol 2 on the slot's queue, in kombu's envelope. Doing that here
-- leaves no moment at which a crash could strand a task between the ledger and Celery.
local function publish(slot, job, id, task)
  local ticket, queue = unique(), 'queue:' .. slot
  local limit = tonumber(call('HGET', key('slot', slot), 'timeout'))
  if not (limit < 1e6) then limit = 1e6 end  -- A worker of 0.1.0 may give one that JSON cannot hold.
  local pace = call('HGET', key('job', job, 'pace'), task.stage .. ' ' .. slot)
  -- A process's first task of a stage also fetches the weights and compiles kernels.
  limit = pace and limit + 10 * pace * task.count or 5 * limit
  call('HSET', key('slot', slot), 'ticket', ticket, 'job', job, 'task', id, 'since', now,
    'rows', task.count / call('HGET', key('job', job), 'stages'))
  call('HSET', key('job', job, 'running'), slot, id)
  call('ZREM', key('idle'), slot)
  call('LPUSH', key(queue), cjson.encode({
    body = 'k5CAgA==',  -- No arguments. The message's id is the ticket to claim the task with.
    ['content-type'] = 'application/x-msgpack',
    ['content-encoding'] = 'binary',
    headers = {
      task = 'edgepool.stage', id = ticket, timelimit = {limit, cjson.null},
      argsrepr = 'job ' .. job .. ' stage ' .. task.stage,
    },
    properties = {
      body_encoding = 'base64', delivery_tag = ticket,
      delivery_info = {exchange = '', routing_key = queue},
    },
  }))
end

local function runs(route, stage)
  return string.sub(route, stage + 1, stage + 1) == '1'
end

local function live_slots_for(job, task)
  local slots = {}
  for slot, route in pairs(fields(key('job', job, 'routes'))) do
    if runs(route, task.stage) and is_live(slot) then slots[#slots + 1] = slot end
  end
  return slots
end

-- The memory of the slot's board, and the slot's budget.
local function memory_of(slot)
  local record = cjson.decode(call('HGET', key('slot', slot), 'record'))
  return {record.board.total_memory or 0, record.memory}
end

local function outgrown(job, id)
  local packed = call('HGET', key('job', job, 'outgrew'), id)
  return packed and cmsgpack.unpack(packed)
end

local function outgrow(job, id, slot)
  local size, most = memory_of(slot), outgrown(job, id) or {0, 0}
  most = {math.max(size[1], most[1]), math.max(size[2], most[2])}
  call('HSET', key('job', job, 'outgrew'), id, cmsgpack.pack(most))
end

-- The set of slots with more memory, or a larger budget, than any on which the task ran out.
local function larger_slots(job, id, task)
  local most, larger = outgrown(job, id), {}
  for _, slot in ipairs(most and live_slots_for(job, task) or {}) do
    local size = memory_of(slot)
    if size[1] > most[1] or size[2] > most[2] then larger[slot] = true end
  end
  return larger
end

local function has_crashed(task, slot)
  return string.find(task.suspect or '', slot, 1, true) ~= nil
end

local function has_untried_slot(job, task)
  for _, slot in ipairs(live_slots_for(job, task)) do
    if not has_crashed(task, slot) then return true end
  end
  return false
end

-- A task that crashed a slot gets its next try on another, since the board may be at fault.
-- One that ran out of memory waits for a larger board.
local function needs_another(job, id, slot)
  local task = read_task(job, id)
  if not task.suspect or task.verdict then return false end
  local larger = larger_slots(job, id, task)
  if next(larger) then return not larger[slot] end
  return has_crashed(task, slot) and has_untried_slot(job, task)
end

-- In a pipeline a quick stage must not fill Redis with tensors that the next has no time for.
local function is_backed_up(job, stage)
  local waiting = call('LLEN', key('job', job, 'ready', stage + 1))
  return waiting > 0 and waiting >= call('HLEN', key('job', job, 'routes'))
end

-- Later stages go first, which frees memory and brings results early.
local function next_ready(job, route, slot)
  for _, stage in ipairs(call('ZRANGE', key('job', job, 'waiting'), 0, -1, 'REV')) do
    local ready = key('job', job, 'ready', stage)
    if runs(route, stage) and not is_backed_up(job, stage)
        and not needs_another(job, call('LINDEX', ready, 0), slot) then
      local id = call('LPOP', ready)
      if call('EXISTS', ready) == 0 then call('ZREM', key('job', job, 'waiting'), stage) end
      return id
    end
  end
end

-- Near a job's end: the running task that this slot, by its measured pace, would finish sooner.
local function straggler(job, route, slot)
  if not call('HGET', key('job', job), 'sealed') then return end
  local best, most = nil, 0
  for holder, id in pairs(fields(key('job', job, 'running'))) do
    local task = read_task(job, id)
    if task and runs(route, task.stage) and not outgrown(job, id) then
      local mine, theirs = unpack(call('HMGET', key('job', job, 'pace'),
        task.stage .. ' ' .. slot, task.stage .. ' ' .. holder))
      if mine then
        local spent = now - call('HGET', key('slot', holder), 'since')
        local sooner = (theirs or 0) * task.count - spent - 1.25 * mine * task.count - 0.05
        local overdue = spent - 3 * math.max(mine, theirs or 0) * task.count - 1
        local gain = math.max(sooner, overdue)
        if gain > most and holders(job, id) == 1 then best, most = id, gain end
      end
    end
  end
  return best
end

-- By priority; among equals, whoever has the fewest slots now, then the least service so far.
local function in_turn()
  local flat, jobs = call('ZRANGE', key('active'), 0, -1, 'WITHSCORES'), {}
  for i = 1, #flat, 2 do
    jobs[#jobs + 1] = {
      id = flat[i], served = tonumber(flat[i + 1]),
      priority = tonumber(call('HGET', key('job', flat[i]), 'priority')),
      slots = call('HLEN', key('job', flat[i], 'running')),
    }
  end
  table.sort(jobs, function(a, b)
    if a.priority ~= b.priority then return a.priority > b.priority end
    if a.slots ~= b.slots then return a.slots < b.slots end
    return a.served < b.served
  end)
  return jobs
end

local function offer(slot)
  local jobs = in_turn()
  for _, find in ipairs({next_ready, straggler}) do
    for _, job in ipairs(jobs) do
      local route = call('HGET', key('job', job.id, 'routes'), slot)
      local id = route and find(job.id, route, slot)
      if id then
        call('HSET', key('pool'), 'turn', job.served)
        return publish(slot, job.id, id, read_task(job.id, id))
      end
    end
  end
end

-- A slot has one task at a time, so a fast board takes more. The fastest chooses first.
local function dispatch()
  for _, slot in ipairs(call('ZRANGE', key('idle'), 0, -1, 'REV')) do
    if is_live(slot) then offer(slot) end
  end
end
