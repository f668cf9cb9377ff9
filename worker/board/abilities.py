"""What this board can unpack and decode."""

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
    """Tries each optional module in the background, since one that is installed may not load.

    A private worker saves that time, since its client loads the same modules to read the input.
    """

    def __init__(self, is_private: bool = False) -> None:
        self.known = known_here()
        tried = () if is_private else self.known.modules
        self._imports = {module: ForkedCall(functools.partial(_load, module)) for module in tried}

    def result(self) -> Abilities:
        loaded = set(self.known.modules)
        for module, call in self._imports.items():
            try:
                call.result(60)
            except Unsupported:
                loaded.remove(module)
        return replace(self.known, modules=frozenset(loaded))


def _load(module: str) -> None:
    importlib.import_module(module)
