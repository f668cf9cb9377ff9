"""The pool as a whole: the first contact with it, and the calls of whoever runs its Redis."""

import logging
import os

from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.broker.server import NEWER_REDIS
from edgepool.scheduler.errors import Denied
from edgepool.scheduler.ledger.script import call, key

log = logging.getLogger("edgepool")


def connect(url: str | os.PathLike[str] | None) -> Link:
    link = Link(Address.of(url))
    try:
        found = risks(link)
        call(link, "fleet")
    except BaseException:
        link.close()
        raise
    for risk in found:
        log.warning("%s", risk)
    return link


def risks(link: Link) -> list[str]:
    """The settings of Redis that would lose data. Raises if edgepool cannot use it at all."""
    info, redis = link.command("INFO"), f"Redis at {link.address}"
    if int(str(info["redis_version"]).partition(".")[0]) < 7 or info.get("cluster_enabled"):
        raise Denied(
            f"{redis} is version {info['redis_version']} in {info.get('redis_mode')} mode. "
            f"edgepool needs Redis 7 or later, or Valkey, and not a cluster. {NEWER_REDIS}"
        )
    found = []
    if (policy := info["maxmemory_policy"]) != "noeviction":
        found.append(
            f"{redis} has maxmemory-policy {policy}, so eviction may lose jobs. Set noeviction."
        )
    if not info["aof_enabled"] and not link.command("HGET", key(link, "pool"), "private"):
        found.append(
            f"{redis} has no append-only persistence, so a restart loses submitted jobs. "
            "Set appendonly yes."
        )
    return found


def adopt(link: Link) -> None:
    """Moves the pool to this release's wire version. Raises if it holds jobs of another."""
    call(link, "adopt")


def keep_time(link: Link) -> None:
    """Lets jobs age and expire while no worker calls. `lua/clock.lua` says how often it is due."""
    call(link, "expire")


def mark_private(link: Link) -> None:
    """A private pool keeps nothing on disk by design, so clients are not warned of that."""
    link.command("HSET", key(link, "pool"), "private", 1)
