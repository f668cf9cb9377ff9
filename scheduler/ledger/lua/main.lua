-- Runs the requests. Any arguments after the six in `state.lua` are pieces to upload.

local spoken, seen, saved = unpack(call('HMGET', key('pool'), 'version', 'seen', 'saved'))
if spoken and spoken ~= version then return redis.error_reply('WIREVERSION ' .. spoken) end
if access == 'query' then
  now = now - clock_step(seen)  -- A query writes nothing, so it reads on the clock of the stored times.
  return run(requests)
end

-- Once a script has written, Redis lets it go on at `maxmemory`, and a deletion is always allowed.
-- Leases, acknowledgements and cancels must work then, since they are what frees memory.
if is_urgent or not ARGV[7] then call('HDEL', key('pool'), 'nothing') end
if ARGV[7] then write_tensors('RPUSH', key('upload'), unpack(ARGV, 7)) end
if not spoken then call('HSET', key('pool'), 'version', version) end
keep_time(seen, saved, access == 'routine')
local replies = run(requests)
if ARGV[7] then write_tensors('DEL', key('upload')) end
return replies
