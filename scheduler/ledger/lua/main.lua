-- ARGV is the prefix, the caller's wire version, the operation's name, whether the upload is volatile
-- and whether it is urgent, a count of pieces to upload, those pieces, and then the arguments.

local pieces = tonumber(ARGV[6])
local name, arguments = ARGV[3], {unpack(ARGV, 7 + pieces)}
local spoken = call('HGET', key('pool'), 'version')

if spoken and spoken ~= version then return redis.error_reply('WIREVERSION ' .. spoken) end
if queries[name] then
  now = now - clock_step()  -- A query writes nothing, so it reads on the clock of the stored times.
  return queries[name](unpack(arguments))
end

-- Once a script has written, Redis lets it go on at `maxmemory`, and a deletion is always allowed.
-- Leases, acknowledgements and cancels must work then, since they are what frees memory.
if pieces == 0 or is_urgent then unlogged('HDEL', key('pool'), 'nothing') end
if pieces > 0 then write_tensors('RPUSH', key('upload'), unpack(ARGV, 7, 6 + pieces)) end
if not spoken then call('HSET', key('pool'), 'version', version) end
keep_time(name == 'beat' or name == 'reap')
local reply = operations[name](unpack(arguments))
if pieces > 0 then write_tensors('DEL', key('upload')) end
return reply
