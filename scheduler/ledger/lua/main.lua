-- ARGV is the prefix, the caller's wire version, the operation's name, whether the upload is volatile
-- and whether it is urgent, a count of pieces to upload, those pieces, and then the arguments.

local pieces = tonumber(ARGV[6])
local name, arguments = ARGV[3], {unpack(ARGV, 7 + pieces)}
local spoken = call('HGET', key('pool'), 'version')

-- Once a script has written, Redis lets it go on at `maxmemory`, and a deletion is always allowed.
-- Leases, acknowledgements and cancels must work then, since they are what frees memory.
local function allow_writes()
  unlogged('HDEL', key('pool'), 'nothing')
end

-- Only a broker may move its pool to another version, and not while that holds a job.
if name == 'adopt' then
  allow_writes()
  keep_time()
  expire_jobs()
  for _, job in ipairs(call('ZRANGE', key('jobs'), 0, -1)) do
    if call('EXISTS', key('job', job, 'blobs')) == 1 then version = spoken end
  end
  call('HSET', key('pool'), 'version', version)
  name, spoken, version = 'fleet', version, ARGV[2]
end

if spoken and spoken ~= version then
  if name == 'greet' then
    call('HSET', key('refused'), arguments[1], version)
    call('EXPIRE', key('refused'), REMEMBERED)
  end
  return redis.error_reply('WIREVERSION ' .. spoken)
end
if queries[name] then
  now = now - clock_step()  -- A query writes nothing, so it reads on the clock of the stored times.
  return queries[name](unpack(arguments))
end

if pieces == 0 or is_urgent then allow_writes() end
if pieces > 0 then write_tensors('RPUSH', key('upload'), unpack(ARGV, 7, 6 + pieces)) end
if not spoken then call('HSET', key('pool'), 'version', version) end
keep_time(name == 'beat' or name == 'reap' or name == 'expire')
local reply = operations[name](unpack(arguments))
if pieces > 0 then write_tensors('DEL', key('upload')) end
return reply
