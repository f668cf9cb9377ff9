"""Tells by its name what each input of a text model takes."""

from collections.abc import Sequence
from typing import Literal

from edgepool.ops.graph.frozen import Port

Role = Literal["ids", "mask", "types", "positions"]


def role(port: Port) -> Role:
    name = port.name.lower()
    if "mask" in name:
        return "mask"
    if "type" in name or "segment" in name:
        return "types"
    return "positions" if "position" in name else "ids"


def ports_for(ports: Sequence[Port], wanted: Role) -> list[Port]:
    return [port for port in ports if role(port) == wanted]
