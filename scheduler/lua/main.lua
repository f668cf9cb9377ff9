-- ARGV is the prefix, the caller's wire version, the operation's name and then its arguments.

local name = ARGV[3]
local spoken = call('HGET', key('pool'), 'version')

-- Only a broker may move its pool to another version, and not while that holds a job.
if name == 'adopt' then
  expire_jobs()
  for _, job in ipairs(call('ZRANGE', key('jobs'), 0, -1)) do
    if call('EXISTS', key('job', job, 'blobs')) == 1 then version = spoken end
  end
  call('HSET', key('pool'), 'version', version)
  name, spoken, version = 'fleet', version, ARGV[2]
end

if spoken and spoken ~= version then
  if name == 'greet' then
    call('HSET', key('refused'), ARGV[4], version)
    call('EXPIRE', key('refused'), REMEMBERED)
  end
  return redis.error_reply('WIREVERSION ' .. spoken)
end
if queries[name] then return queries[name](unpack(ARGV, 4)) end

-- Once a script has written, Redis lets it go on at `maxmemory`. Leases, acknowledgements and
-- cancels must work then, since they are what frees memory; a deletion is always allowed.
call('HDEL', key('pool'), 'nothing')
if not spoken then call('HSET', key('pool'), 'version', version) end
return operations[name](unpack(ARGV, 4))
