"""Takes over the unfinished jobs that an earlier release stored.

Those releases list their slots in `leases` and their unfinished jobs in `active`, which this one
leaves alone. So their workers go on with their own jobs, and see no others. Once none of them is
live, each job whose client has sent every row moves through `adopting` to today's queues.
"""

import collections
from typing import Any

import msgpack

from edgepool.scheduler.broker.link import Command, Link
from edgepool.scheduler.ledger import jobs
from edgepool.scheduler.ledger.absences import is_live
from edgepool.scheduler.ledger.script import apply, key, read
from edgepool.scheduler.ledger.status import read_fleet
from edgepool.scheduler.planning.fleet import Needs

EARLIER_KEYS = "leases", "active", "adopting"


def take_over(link: Link) -> None:
    listings = (("ZRANGE", key(link, name), 0, -1, "WITHSCORES") for name in EARLIER_KEYS)
    epoch = "HGET", key(link, "pool"), "epoch"  # It changes when an earlier worker joins.
    now, epoch_seen, leases, active, adopting = read(link, epoch, *listings)
    if any(is_live(float(lease), float(now)) for lease in leases[1::2]):
        return
    names = [job.decode() for job in active[::2]]
    _, *sealed = read(link, *(("HEXISTS", key(link, "job", job), "sealed") for job in names))
    whole = [job for job, is_sealed in zip(names, sealed, strict=True) if is_sealed]
    moving: list[Command] = [("DEL", key(link, "leases"), key(link, "idle"))]
    for slot in map(bytes.decode, leases[::2]):
        own = key(link, "slot", slot)
        moving.append(("DEL", own, f"{own}:recent", key(link, "queue", slot)))
    for job in whole:
        moving += [("ZREM", key(link, "active"), job), ("ZADD", key(link, "adopting"), 0, job)]
    if (leases or whole) and not apply(link, *moving, only_if=[(epoch_seen, epoch)]):
        return
    for job in [*map(bytes.decode, adopting[::2]), *whole]:
        _adopt(link, job)


def _adopt(link: Link, job: str) -> None:
    """Makes every unfinished task ready, whoever held it. Several members may do this at once."""
    own = key(link, "job", job)
    _, needs, tasks = read(link, ("HGET", own, "needs"), ("HGETALL", f"{own}:tasks"))
    ready: dict[int, list[bytes]] = collections.defaultdict(list)
    for id, task in sorted(zip(tasks[::2], tasks[1::2], strict=True), key=_serial):
        ready[msgpack.unpackb(task, unicode_errors="replace")["stage"]].append(id)
    commands: list[Command] = []
    for stage, ids in ready.items():
        name = f"{own}:ready:{stage}"
        commands += [("DEL", name), *(("RPUSH", name, id) for id in ids)]
        commands.append(("HSET", f"{own}:queued", stage, len(ids)))
    unrouted = None, ("HGET", own, "queue 0")
    if apply(link, *commands, only_if=[jobs.while_running(link, job), unrouted]):
        jobs.set_routes(link, job, Needs.from_json(needs), read_fleet(link))
    parts = (f"{own}:{part}" for part in ("waiting", "running", "routes", "pace", "outgrew"))
    apply(link, ("DEL", *parts), ("ZREM", key(link, "adopting"), job))


def _serial(task: tuple[bytes, Any]) -> int:
    return int(task[0].rpartition(b".")[2])
