"""The pool as a whole: the first contact with it, and the calls of whoever runs its Redis."""

import logging
import os

from edgepool.ops import wire
from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.broker.server import NEWER_REDIS
from edgepool.scheduler.errors import Denied
from edgepool.scheduler.ledger.chores import ask_for_chores, do_chores
from edgepool.scheduler.ledger.script import Trip, key, read

log = logging.getLogger("edgepool")
_DAY = 86400


def connect(url: str | os.PathLike[str] | None) -> Link:
    link = Link(Address.of(url))
    try:
        found = risks(link)
        read(link)
    except BaseException:
        link.close()
        raise
    for risk in found:
        log.warning("%s", risk)
    return link


def risks(link: Link) -> list[str]:
    """The settings of Redis that would lose data. Raises if edgepool cannot use it at all."""
    info, redis = link.info(), f"Redis at {link.address}"
    if int(info["redis_version"].partition(".")[0]) < 7 or info.get("cluster_enabled") == "1":
        raise Denied(
            f"{redis} is version {info['redis_version']} in {info.get('redis_mode')} mode. "
            f"edgepool needs Redis 7 or later, or Valkey, and not a cluster. {NEWER_REDIS}"
        )
    found = []
    if (policy := info["maxmemory_policy"]) != "noeviction":
        found.append(
            f"{redis} has maxmemory-policy {policy}, so eviction may lose jobs. Set noeviction."
        )
    if info["aof_enabled"] == "0" and not link.command("HGET", key(link, "pool"), "private"):
        found.append(
            f"{redis} has no append-only persistence, so a restart loses submitted jobs. "
            "Set appendonly yes."
        )
    return found


def adopt(link: Link) -> None:
    """Moves the pool to this release's wire version. Raises if it holds jobs of another."""
    jobs = link.command("ZRANGE", key(link, "jobs"), 0, -1)
    blobs = [key(link, "job", job.decode(), "blobs") for job in jobs]
    if not (blobs and link.command("EXISTS", *blobs)):
        link.command("HDEL", key(link, "pool"), "version")
    keep_time(link)


def greet(link: Link, worker: str) -> None:
    """Raises `Denied`, and records the worker's name, if it speaks another wire version."""
    refused = key(link, "refused")
    try:
        read(link)
    except Denied:
        link.exchange([("HSET", refused, worker, wire.VERSION), ("EXPIRE", refused, _DAY)])
        raise
    link.command("HDEL", refused, worker)


def keep_time(link: Link) -> None:
    """Lets jobs age and expire while no worker calls. `lua/clock.lua` says how often it is due."""
    trip = Trip(link)
    ask_for_chores(trip)
    do_chores(link, *trip.send())


def mark_private(link: Link) -> None:
    """A private pool keeps nothing on disk by design, so clients are not warned of that."""
    link.command("HSET", key(link, "pool"), "private", 1)
