"""Finds the scheme for a graph: the one asked for, or the fastest that keeps its answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgepool.jobs.precision.measures import Measure, Verdict
from edgepool.jobs.precision.trials import Machine, TrialGraph
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.quantiser.applying import narrowed_graph
from edgepool.ops.quantiser.fitting import Calibration
from edgepool.ops.quantiser.report import PrecisionReport
from edgepool.ops.quantiser.rounding import weight_bits
from edgepool.ops.quantiser.scheme import Scheme
from edgepool.ops.quantiser.statistics import gathered, observing
from edgepool.ops.quantiser.structure import Structure
from edgepool.ops.rows.batch import Batch

_LEAST_SPEED_UP, _LEAST_LOSS = 1.05, 0.05
_MOST_ATTEMPTS, _AIM, _MARGIN = 4, 0.9, 0.8
"""A mix that is picked for passing on the judging rows flatters itself, so it needs a margin."""

_LEAST_SHARE = 0.1
"""A mix with less of the multiplications in 8 bits is not worth a trial."""


class Decision(NamedTuple):
    report: PrecisionReport
    scheme: Scheme = Scheme()


class _Candidate(NamedTuple):
    scheme: Scheme
    verdict: Verdict
    trial: TrialGraph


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
        candidates = [self._tried(Scheme(float16=True))] if self._machine.has_float16 else []
        if self._structure.work:
            mixes = self._widest_mixes(calibration)
            is_close = any(mix.verdict.strain <= 1 for mix in mixes)
            if not is_close and self._speed_up(mixes[-1]) >= _LEAST_SPEED_UP:
                mixes.append(self._trimmed(calibration, mixes[-1]))
            candidates += mixes
            if self._machine.has_float16:
                passing = [mix.scheme for mix in mixes if mix.verdict.strain <= 1]
                candidates += [self._tried(replace(scheme, float16=True)) for scheme in passing]
        good = [(self._speed_up(x), x) for x in candidates if x.verdict.strain <= 1]
        speed, best = max(good, key=lambda timed: timed[0], default=(0, None))
        if best is None or speed < _LEAST_SPEED_UP:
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
        return self._machine.speed_up(self._exact, candidate.trial, self._judging)

    def _widest_mixes(self, calibration: Calibration) -> list[_Candidate]:
        """All products in 8 bits, and all but those that are faster in float, as by Winograd."""
        work = self._structure.work
        whole = self._tried(calibration.scheme(work))
        losses = self._machine.losses(self._exact, whole.trial, self._judging)
        kept = [id for id in work if id not in losses]
        if not kept or sum(losses.get(id, 0) for id in work) < _LEAST_LOSS:
            return [whole]
        return [whole, self._tried(calibration.scheme(kept))]

    def _trimmed(self, calibration: Calibration, whole: _Candidate) -> _Candidate:
        """Gives back to float the products that do the most harm for the work that they save."""
        work, harm = self._structure.work, self._harm(calibration, whole.scheme)
        kept, candidate = sorted(harm, key=lambda id: harm[id] / work[id]), whole
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            totals = np.cumsum([harm[id] for id in kept])
            excess = min(candidate.verdict.strain, 10) / _MARGIN / _AIM**attempt
            kept = kept[: np.searchsorted(totals, totals[-1] / excess**2)]
            if sum(work[id] for id in kept) < _LEAST_SHARE * sum(work.values()):
                break
            if (candidate := self._tried(calibration.scheme(kept))).verdict.strain <= _MARGIN:
                break
        return candidate

    def _harm(self, calibration: Calibration, whole: Scheme) -> dict[str, float]:
        """Each product's part in the squared error.

        Runs of neighbouring products are tried alone, and an estimate shares out each run's error.
        """
        rows = self._answered(self._calibrating.part(0, max(len(self._calibrating) // 4, 3)))
        noises, harm = calibration.noises(whole), dict[str, float]()
        for run in _runs(whole.products, min(len(self._judging) // 5, 12)):
            strain = self._tried(calibration.scheme(run), rows).verdict.strain if rows[0] else 1
            harm |= _shared(min(strain, 100) ** 2 + 1e-9, run, noises)
        return harm

    def _choice(self, scheme: Scheme, verdict: Verdict | None = None) -> Decision:
        report = described(self._asked, scheme, self._structure)
        if scheme.grids:
            report = replace(report, calibration_rows=len(self._calibrating))
        if not len(self._judging):
            return Decision(replace(report, note="No row was left to measure it on."), scheme)
        measure, agreement, strain = verdict or self._tried(scheme).verdict
        note = "That is too far from float32 for --precision auto." if strain > 1 else ""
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
    return PrecisionReport(
        asked, "+".join(kinds) or "float32", len(scheme.products), len(found.work)
    )


def _runs(products: Sequence[str], count: int) -> list[Sequence[str]]:
    size = math.ceil(len(products) / max(count, 1))
    return [products[start : start + size] for start in range(0, len(products), size)]


def _shared(total: float, run: Sequence[str], noises: Mapping[str, float]) -> dict[str, float]:
    """The estimates leave out the weights' errors, so no product's share is far below the mean."""
    own = np.array([noises.get(id, 0) for id in run])
    shares = own / (own.mean() or 1) + 0.25
    return dict(zip(run, total * shares / shares.sum(), strict=True))
