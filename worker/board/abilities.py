"""What this board can unpack and decode."""

import contextlib
import functools
import importlib
from dataclasses import replace

import edgepool.ops.layers
import edgepool.ops.rows.steps
import edgepool.scheduler.ledger.store  # noqa: F401  Only descriptors that are imported are known.
from edgepool.ops.errors import Unsupported
from edgepool.scheduler.planning.fleet import Abilities
from edgepool.scheduler.planning.vocabulary import known_here
from edgepool.worker.board.probe import ForkedCall


class AbilityProbe:
    """Tries each optional module in the background, since one that is installed may not load."""

    def __init__(self) -> None:
        self.known = known_here()
        self._imports = {
            module: ForkedCall(functools.partial(_load, module)) for module in self.known.modules
        }

    def result(self) -> Abilities:
        loaded = set()
        for module, call in self._imports.items():
            with contextlib.suppress(Unsupported):
                call.result(60)
                loaded.add(module)
        return replace(self.known, modules=frozenset(loaded))


def _load(module: str) -> None:
    importlib.import_module(module)
