"""The first contact with a pool, which checks it and reports settings that would lose data."""

import logging
import os

from edgepool.scheduler.broker.address import Address
from edgepool.scheduler.broker.link import Link
from edgepool.scheduler.errors import Denied

log = logging.getLogger("edgepool")
PRIVATE_MARK = "private"
"""A field of the `pool` hash, set where keeping nothing on disk is the very idea."""


def connect(url: str | os.PathLike[str] | None) -> Link:
    link = Link(Address.of(url))
    try:
        found = risks(link)
        link.call("fleet")
    except BaseException:
        link.close()
        raise
    for risk in found:
        log.warning("%s", risk)
    return link


def risks(link: Link) -> list[str]:
    info, redis = link.command("INFO"), f"Redis at {link.address}"
    if int(str(info["redis_version"]).partition(".")[0]) < 7 or info.get("cluster_enabled"):
        raise Denied(
            f"{redis} is version {info['redis_version']} in {info.get('redis_mode')} mode. "
            "edgepool needs Redis 7 or later, or Valkey, and not a cluster."
        )
    found = []
    if (policy := info["maxmemory_policy"]) != "noeviction":
        found.append(
            f"{redis} has maxmemory-policy {policy}, so eviction may lose jobs. Set noeviction."
        )
    if not info["aof_enabled"] and not link.command("HGET", link.key("pool"), PRIVATE_MARK):
        found.append(
            f"{redis} has no append-only persistence, so a restart loses submitted jobs. "
            "Set appendonly yes."
        )
    return found
