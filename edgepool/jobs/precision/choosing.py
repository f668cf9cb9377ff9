"""A graph's precision and its narrow form, from the cache where that has them."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from edgepool.jobs.precision.measures import measure_for
from edgepool.jobs.precision.sample import Sample
from edgepool.jobs.precision.search import Decision, Search, described
from edgepool.jobs.precision.trials import Machine
from edgepool.ops import wire
from edgepool.ops.cache import code_digest, read_entry, write_entry
from edgepool.ops.errors import InputError
from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.graph.stored import graph_identity, store_graph, stored_graph
from edgepool.ops.quantiser.applying import narrowed_graph
from edgepool.ops.quantiser.report import PrecisionReport
from edgepool.ops.quantiser.rounding import weight_bits
from edgepool.ops.quantiser.scheme import Scheme
from edgepool.ops.quantiser.structure import is_quantised, structure
from edgepool.ops.rows.batch import RowStep
from edgepool.ops.rows.state import first_state
from edgepool.ops.runtime.survey import Survey
from edgepool.options import SAMPLE_ROWS

_FIXED_COST, _COST_A_WEIGHT_BYTE = 2e10, 4000
"""The multiplications that repay planning the trials, and rounding and packing their weights."""

_SAMPLED_SHARE, _LEAST_SAMPLE, _FLOAT16_SAMPLE = 0.25, 36, 24
_SAMPLE_BYTES = 2**27
_CODE = code_digest(Path(__file__).parent)


class Question(NamedTuple):
    """`steps` are those around the graph. A sample that `is_given` stands for a job of any size."""

    asked: str
    graph: FrozenGraph
    survey: Survey
    sample: Sample | None
    is_given: bool
    machine: Machine
    steps: tuple[RowStep, ...] = ()
    embeds: bool = False


def choose(question: Question) -> Decision:
    asked, graph, survey, sample, _, machine, steps, embeds = question
    if why := _reason_for_float32(question):
        return Decision(PrecisionReport(asked, note=why))
    if asked == "float16" and not machine.has_float16:
        return _without_float16(machine)
    if sample is None:
        return _unmeasured(question)
    wanted = _sample_size(question, sample)
    hardware = machine.kinds, machine.has_float16
    key = _CODE, graph_identity(graph), asked, hardware, steps, embeds, sample.digest(wanted)
    entry = Path("precisions", hashlib.sha256(wire.pack(key)).hexdigest()[:32])
    if packed := read_entry(entry):
        return Decision.from_bytes(packed)
    found = structure(graph, survey)
    if not found.work and (asked == "int8" or not machine.has_float16):
        return _as_it_is(asked, graph)
    if not len(rows := sample.rows(wanted)):
        if sample.when_empty:
            raise InputError(sample.when_empty)
        return Decision(PrecisionReport(asked, note="No row of the sample could be read."))
    search = Search(asked, graph, found, measure_for(graph, steps, embeds), machine, rows)
    choice = {"float16": search.float16, "int8": search.int8, "auto": search.fastest}[asked]()
    write_entry(entry, choice.to_bytes())
    return choice


def narrow_graph(graph: FrozenGraph, scheme: Scheme) -> FrozenGraph:
    """Quantised weights are mapped from the cache, as a model file's are."""
    if not scheme.products:
        return replace(graph, float16=scheme.float16, float32_nodes=scheme.float32_nodes)
    key = graph_identity(graph) + scheme.to_bytes()
    return stored_graph(key) or store_graph(key, narrowed_graph(graph, scheme))


def _reason_for_float32(question: Question) -> str | None:
    asked, graph, survey, sample, is_given, *_ = question
    if first_state(graph):
        return "The model carries state, in which errors would add up."
    if asked == "auto" and sample and not is_given:
        weights = sum(sum(x.weights.values()) for x in survey.nodes if x.multiplications)
        cost = _FIXED_COST + _COST_A_WEIGHT_BYTE * weights
        if sample.size < SAMPLE_ROWS or sample.size * survey.multiplications < cost:
            return "The job is too small to repay the measuring. --calibrate measures it anyway."
    return None


def _sample_size(question: Question, sample: Sample) -> int:
    """A small job gets a small sample, and so does one whose rows and results are large."""
    if question.asked == "float16":
        return _FLOAT16_SAMPLE
    graph, tensors = question.graph, question.survey.tensors
    ports = (port.name for port in (*graph.inputs, *graph.outputs))
    size = _SAMPLE_BYTES // max(sum(tensors[name].nbytes for name in ports if name in tensors), 1)
    if question.asked == "auto" and not question.is_given:
        size = min(size, int(sample.size * _SAMPLED_SHARE))
    return min(max(size, _LEAST_SAMPLE), SAMPLE_ROWS)


def _without_float16(machine: Machine) -> Decision:
    if not machine.may_gain_float16:
        return Decision(PrecisionReport("float16", note="This machine has no float16 arithmetic."))
    note = "It was not measured: no live board has float16, and the others compute in float32."
    return Decision(PrecisionReport("float16", "float16", note=note), Scheme(float16=True))


def _as_it_is(asked: str, graph: FrozenGraph) -> Decision:
    if is_quantised(graph):
        return Decision(PrecisionReport(asked, "int8", note="The model is quantised already."))
    return Decision(PrecisionReport(asked, note="The model has no product to quantise."))


def _unmeasured(question: Question) -> Decision:
    """float16 needs no rows, and nor do matrix products, which take their scales as they run."""
    asked, found = question.asked, structure(question.graph, question.survey)
    if asked == "int8" and not found.work:
        return _as_it_is(asked, question.graph)
    if asked == "auto" or (asked == "int8" and found.convolutions):
        raise InputError(
            f"precision={asked!r} needs rows to measure this model on. "
            f"Give calibration={{{question.graph.inputs[0].name!r}: rows}}."
        )
    scheme = Scheme(float16=True)
    if asked == "int8":
        scheme = Scheme(tuple(found.work), weight_bits=weight_bits(question.machine.kinds))
    report = replace(described(asked, scheme, found), note="There were no rows to measure it on.")
    return Decision(report, scheme)
