-- Slots that left without being drained are remembered, so that people see what is missing.

local MOST_ABSENCES = 256

-- Without a `kind`, for all the worker's slots. Returns how many there were.
local function forget_absences(worker, kind)
  local count = 0
  for _, entry in ipairs(call('ZRANGE', key('absent'), 0, -1)) do
    local absence = cjson.decode(entry)
    if absence.worker == worker and absence.kind == (kind or absence.kind) then
      count = count + call('ZREM', key('absent'), entry)
    end
  end
  return count
end

local function note_absence(worker, kind, fault, since)
  forget_absences(worker, kind)
  call('ZADD', key('absent'), since or now, cjson.encode({worker = worker, kind = kind, fault = fault}))
  call('ZREMRANGEBYRANK', key('absent'), 0, -MOST_ABSENCES - 1)
end

-- For a slot whose lease has lapsed, unless it was leaving anyway.
local function loss(slot)
  local record, draining = unpack(call('HMGET', key('slot', slot), 'record', 'draining'))
  if draining or not record then return end
  record = cjson.decode(record)
  local since = math.min(call('ZSCORE', key('leases'), slot) - LEASE, now)
  return {worker = record.worker, kind = record.kind, since = since}
end

-- Lapsed leases are listed too, since nobody reaps the last slot of a pool.
local function absences()
  local found = {}
  local flat = call('ZRANGE', key('absent'), now - REMEMBERED, 'inf', 'BYSCORE', 'WITHSCORES')
  for i = 1, #flat, 2 do
    found[#found + 1] = cjson.decode(flat[i])
    found[#found].since = tonumber(flat[i + 1])
  end
  for _, slot in ipairs(call('ZRANGE', key('leases'), now - REMEMBERED, now, 'BYSCORE')) do
    found[#found + 1] = loss(slot)
  end
  return found
end

operations.take_out = note_absence
