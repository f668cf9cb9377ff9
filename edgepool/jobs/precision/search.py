"""Finds the scheme for a graph: the one asked for, or the fastest that keeps its answers."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from edgepool.jobs.precision.measures import Measure, Verdict
from edgepool.jobs.precision.trials import Machine, TrialGraph
from edgepool.jobs.precision.trimming import nodes_besides, shared_out, trimmed
from edgepool.ops import wire
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.quantiser.applying import narrowed_graph
from edgepool.ops.quantiser.fitting import Calibration
from edgepool.ops.quantiser.guarding import with_limits
from edgepool.ops.quantiser.report import PrecisionReport
from edgepool.ops.quantiser.rounding import weight_bits
from edgepool.ops.quantiser.scheme import Scheme
from edgepool.ops.quantiser.statistics import gathered, observing
from edgepool.ops.quantiser.structure import Structure, runs
from edgepool.ops.rows.batch import Batch

_LEAST_SPEED_UP = 1.0
_AMPLE_SPEED_UP, _LEAST_LOSS = 1.5, 0.1
"""Below that speed-up, products that 8 bits slow down go if they cost that share of the time."""

_MOST_ATTEMPTS, _AIM, _MARGIN = 4, 0.9, 0.8
"""A mix that is picked for passing on the judging rows flatters itself, so it needs a margin."""

_LEAST_SHARE = 0.1
"""A mix with less of the multiplications in 8 bits is not worth a trial."""


class Decision(NamedTuple):
    report: PrecisionReport
    scheme: Scheme = Scheme()

    def to_bytes(self) -> bytes:
        return wire.pack((self.report, self.scheme.to_bytes()))

    @classmethod
    def from_bytes(cls, packed: bytes) -> Self:
        report, scheme = wire.unpack(packed)
        return cls(report, Scheme.from_bytes(scheme))


class _Candidate(NamedTuple):
    scheme: Scheme
    verdict: Verdict
    trial: TrialGraph

    @property
    def passes(self) -> bool:
        return self.verdict.strain <= 1


class Search:
    """The first rows set the scales and show which layers are sensitive. The others judge."""

    def __init__(
        self,
        asked: str,
        graph: FrozenGraph,
        found: Structure,
        measure: Measure,
        machine: Machine,
        rows: Batch,
    ) -> None:
        self._asked, self._graph, self._structure = asked, graph, found
        self._measure, self._machine = measure, machine
        share = {"float16": 0, "int8": 2 / 3, "auto": 1 / 3}[asked]
        self._exact = machine.open(graph, rows)
        count = math.ceil(len(rows) * share) if found.convolutions or asked == "auto" else 0
        count = min(count, max(len(rows) - 1, 1))
        self._speed_ups: dict[FrozenGraph, float] = {}
        self._calibrating = rows.part(0, count)
        self._judging, self._answers = self._answered(rows.part(count, len(rows)))

    def float16(self) -> Decision:
        return self._choice(Scheme(float16=True))

    def int8(self) -> Decision:
        if not (calibration := self._calibration()):
            raise InputError("No row of the sample gives finite values to set int8's scales by.")
        return self._choice(calibration.scheme(self._structure.work))

    def fastest(self) -> Decision:
        if len(self._judging) < len(self._calibrating) or not (calibration := self._calibration()):
            return self._float32("Too few rows of the sample could be measured.")
        narrow = self._int8_mix(calibration) if self._structure.work else None
        candidates = [narrow]
        if self._machine.has_float16:
            candidates.append(half := self._float16_mix())
            if narrow and narrow.passes:
                both = replace(narrow.scheme, float16=True, float32_nodes=half.scheme.float32_nodes)
                candidates.append(self._tried(both))
        best = max((x for x in candidates if x and x.passes), key=self._speed_up, default=None)
        if best is None or self._speed_up(best) < _LEAST_SPEED_UP:
            return self._float32(
                f"Nothing that is faster on {self._machine.name} keeps the answers."
            )
        return self._choice(best.scheme, best.verdict)

    def _answered(self, rows: Batch) -> tuple[Batch, Batch]:
        """The rows for which float32 gives finite outputs, and those outputs."""
        done = self._exact.run(rows)
        done = done.only(np.flatnonzero(self._are_finite(done)))
        return rows.only(np.searchsorted(rows.rows, done.rows)), done

    def _are_finite(self, done: Batch) -> list[bool]:
        names = [port.name for port in self._graph.outputs]
        rows = range(len(done))
        return [all(np.isfinite(done.columns[x][row]).all() for x in names) for row in rows]

    def _calibration(self) -> Calibration | None:
        return calibrated(self._graph, self._structure, self._machine, self._calibrating)

    def _tried(self, scheme: Scheme, on: tuple[Batch, Batch] | None = None) -> _Candidate:
        rows, answers = on or (self._judging, self._answers)
        trial = self._machine.open(narrowed_graph(self._graph, scheme), rows)
        done = trial.run(rows)
        if done.failures or not all(self._are_finite(done)):
            return _Candidate(scheme, Verdict("finite results", 0, math.inf), trial)
        return _Candidate(scheme, self._measure(answers, done), trial)

    def _speed_up(self, candidate: _Candidate) -> float:
        """Each is timed once, so that all the steps of the search go by the same figure.

        The rows that set the scales are timed, since another might be computed again in float32.
        """
        if (graph := candidate.trial.graph) not in self._speed_ups:
            measured = self._machine.speed_up(self._exact, candidate.trial, self._calibrating)
            self._speed_ups[graph] = measured
        return self._speed_ups[graph]

    def _int8_mix(self, calibration: Calibration) -> _Candidate:
        """All products, less those that are clearly faster in float, and those that do harm."""

        def scheme(products: Collection[str]) -> Scheme:
            return with_limits(calibration, calibration.scheme(products), self._calibrating.columns)

        work = self._structure.work
        if self._speed_up(mix := self._tried(scheme(work))) < _AMPLE_SPEED_UP:
            losses = self._machine.losses(self._exact, mix.trial, self._calibrating)
            kept = [id for id in work if id not in losses]
            if kept and sum(losses.get(id, 0) for id in work) >= _LEAST_LOSS:
                fewer = self._tried(scheme(kept))
                if self._speed_up(fewer) >= (1 + _LEAST_LOSS) * self._speed_up(mix):
                    mix = fewer
        if mix.passes:
            return mix
        return self._trimmed(mix, mix.scheme.products, scheme, calibration.noises(mix.scheme))

    def _float16_mix(self) -> _Candidate:
        def scheme(products: Collection[str]) -> Scheme:
            others = nodes_besides(self._graph, self._structure, products)
            return Scheme(float16=True, float32_nodes=others)

        whole = self._tried(scheme(products := tuple(self._structure.work)))
        if whole.passes or len(products) < 2:
            return whole
        return self._trimmed(whole, products, scheme, {})

    def _trimmed(
        self,
        whole: _Candidate,
        products: Sequence[str],
        scheme: Callable[[Collection[str]], Scheme],
        noises: Mapping[str, float],
    ) -> _Candidate:
        """Gives back to float32 the products that do the most harm for the time that they save.

        Runs of neighbouring products are tried alone, and `noises` share out each run's error.
        """
        if self._speed_up(whole) < _LEAST_SPEED_UP:
            return whole
        rows = self._answered(self._calibrating.part(0, max(len(self._calibrating) // 2, 3)))
        work, harm, candidate = self._structure.work, dict[str, float](), whole
        for run in runs(products, min(len(self._judging) // 5, 12)):
            strain = self._tried(scheme(run), rows).verdict.strain if rows[0] else 1
            harm |= shared_out(min(strain, 100) ** 2 + 1e-9, run, noises)
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            excess = min(candidate.verdict.strain, 10) / _MARGIN / _AIM**attempt
            products = trimmed(self._structure, harm, products, excess**-2)
            if sum(work[id] for id in products) < _LEAST_SHARE * sum(work.values()):
                break
            if (candidate := self._tried(scheme(products))).verdict.strain <= _MARGIN:
                break
        return candidate

    def _choice(self, scheme: Scheme, verdict: Verdict | None = None) -> Decision:
        report = described(self._asked, scheme, self._structure)
        if scheme.grids:
            report = replace(report, calibration_rows=len(self._calibrating))
        if not len(self._judging):
            return Decision(replace(report, note="No row was left to measure it on."), scheme)
        measure, agreement, strain = verdict or self._tried(scheme).verdict
        note = "Its errors are larger than --precision auto accepts." if strain > 1 else ""
        measured = replace(report, measure=measure, agreement=round(float(agreement), 6), note=note)
        return Decision(
            replace(measured, rows=len(self._judging), is_kept=bool(strain <= 1)), scheme
        )

    def _float32(self, why: str) -> Decision:
        return Decision(PrecisionReport(self._asked, products=len(self._structure.work), note=why))


def calibrated(
    graph: FrozenGraph, found: Structure, machine: Machine, rows: Batch
) -> Calibration | None:
    """None if no row gives finite values."""
    statistics = {}
    if found.convolutions:
        done = machine.open(observer := observing(graph, found), rows).run(rows)
        columns = {port.name: done.columns[port.name] for port in observer.outputs if len(done)}
        if not (columns and (statistics := gathered(columns))):
            return None
    return Calibration(graph, found, statistics, weight_bits(machine.kinds))


def described(asked: str, scheme: Scheme, found: Structure) -> PrecisionReport:
    kinds = ["int8"] * bool(scheme.products) + ["float16"] * scheme.float16
    wide = found.work.keys() & set(scheme.float32_nodes) - set(scheme.products)
    return PrecisionReport(
        asked,
        "+".join(kinds) or "float32",
        len(scheme.products),
        len(found.work),
        float32_products=len(wide),
    )
