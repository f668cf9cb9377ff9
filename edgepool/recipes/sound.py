"""Makes a model take windows of sound, and finds the state that it keeps between them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edgepool.ops.compiler.tensor import TensorInfo
from edgepool.ops.errors import InputError, ShapeError
from edgepool.ops.graph.frozen import FrozenGraph, Port
from edgepool.ops.graph.real_values import with_real_values
from edgepool.ops.rows.row_axis import Enter, Leave, row_form
from edgepool.ops.rows.state import STATE, first_state, zeros
from edgepool.ops.rows.windows import END, START, SoundWindows
from edgepool.options import JobOptions
from edgepool.recipes import heads
from edgepool.recipes.assembly import Assembly, assemble
from edgepool.recipes.constants import with_constants
from edgepool.recipes.description import Description
from edgepool.recipes.intake import Intake
from edgepool.recipes.media import with_children
from edgepool.recipes.publisher import published

_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")
_RATES, _MOST_SAMPLES = range(1000, 768_001), 2**25
_FLOAT = np.dtype(np.float32)


def for_sound(
    graph: FrozenGraph, outputs: Sequence[Port], model: str | None, options: JobOptions
) -> Assembly:
    """`outputs` are those that the user wants. The graph has the model's own too, for its state."""
    port = _waveform(graph)
    if published("preprocessor_config.json", [model]).get("do_normalize", bool):
        raise InputError(
            "The model's preprocessor_config.json asks for normalised sound, and windows are given "
            "as they are. Prepare them as arrays."
        )
    windows = _windows(port, _rate(model, options), options)
    rates = {x.name: windows.rate for x in graph.inputs if x.name in _RATE_INPUTS}
    graph = with_real_values(with_constants(graph, rates), {port.name: _FLOAT})
    row = {x.name: TensorInfo.of(zeros(x)) for x in graph.inputs if x.name != port.name}
    row[port.name] = TensorInfo(_FLOAT, windows.shape)
    states = _states(graph, row, port.name)
    kept = [x.name for x in outputs if x.name not in states]
    graph = heads.renamed(graph.pruned([*kept, *states]), states)
    assembly = assemble(Intake(graph, row), model, options)
    return with_children(_with_state_hidden(assembly), windows, (START, END))


def _waveform(graph: FrozenGraph) -> Port:
    """The input of real numbers with one long axis. Of several, the one with the longest."""

    def length(port: Port) -> float:
        sides = [n if isinstance(n, int) else np.inf for n in _row_dims(port) if n != 1]
        is_real = port.quantisation or np.dtype(port.dtype or _FLOAT).kind == "f"
        return sides[0] if is_real and len(sides) == 1 else 0

    if not length(port := max(graph.inputs, key=length)):
        inputs = ", ".join(f"{port.name!r} ({port})" for port in graph.inputs)
        raise InputError(
            f"Sound needs a model that takes mono samples, such as float32 [batch, samples], but "
            f"this one takes {inputs}. If that is a spectrogram, give it as arrays."
        )
    return port


def _row_dims(port: Port) -> Sequence[int | str | None]:
    dims = (None, None) if port.dims is None else port.dims
    has_batch = len(dims) > 1 and (dims[0] == 1 or not isinstance(dims[0], int))
    return dims[1:] if has_batch else dims


def _rate(model: str | None, options: JobOptions) -> int:
    rate = options.rate or Description(model).sample_rate
    if rate not in _RATES:
        raise InputError(
            f"Give the sample rate that the model was made for, from {_RATES[0]:,} to "
            f"{_RATES[-1]:,} Hz, as in --rate 16000. A guess would give wrong answers."
        )
    return int(rate or 0)


def _windows(port: Port, rate: int, options: JobOptions) -> SoundWindows:
    dims = _row_dims(port)
    (own,) = (n if isinstance(n, int) else None for n in dims if n != 1)
    length = round(options.window * rate) if options.window else own
    if length is None:
        raise InputError("The model leaves the length of its sound open. Give --window SECONDS.")
    if own not in (None, length):
        raise InputError(
            f"The model takes {own:,} samples, which are {(own or 0) / rate:g} s at {rate:,} Hz. "
            "Leave out --window."
        )
    hop = round(options.hop * rate) if options.hop else length
    if not 1 <= min(length, hop) <= max(length, hop) <= _MOST_SAMPLES:
        raise InputError(
            f"--window and --hop are in seconds, from {1 / rate:g} to {_MOST_SAMPLES / rate:g}."
        )
    return SoundWindows(port.name, rate, tuple(1 if n == 1 else length for n in dims), hop)


def _states(graph: FrozenGraph, row: Mapping[str, TensorInfo], sound: str) -> dict[str, str]:
    """The new name of each output that is the next value of an input.

    That is one of the same type and shape. Where there are several, they pair up in their order.
    """
    try:
        tensors = row_form(graph, row)[1].tensors
    except ShapeError as error:
        raise InputError(
            f"The model cannot take {max(row[sound].shape):,} samples ({error}) Change --window."
        ) from None
    states: dict[str, str] = {}
    for info in dict.fromkeys(info for name, info in row.items() if name != sound):
        inputs = [name for name in row if row[name] == info and name != sound]
        outputs = [port.name for port in graph.outputs if tensors.get(port.name) == info]
        if len(outputs) != len(inputs) or len(outputs) == len(graph.outputs):
            raise InputError(
                f"The input {inputs[0]!r} is not the sound, and no one output is clearly its next "
                f"value. Fix it with --constant {inputs[0]}=VALUE."
            )
        states |= {output: STATE + name for output, name in zip(outputs, inputs, strict=True)}
    return states


def _with_state_hidden(assembly: Assembly) -> Assembly:
    """State is neither a column of the windows nor a result."""
    pipeline = assembly.pipeline
    hidden = first_state(pipeline.graph)
    before = [
        replace(x, ports=tuple(p for p in x.ports if STATE + p.name not in hidden))
        if isinstance(x, Enter)
        else x
        for x in pipeline.before
    ]
    after = [
        replace(x, names=tuple(n for n in x.names if n not in hidden))
        if isinstance(x, Leave)
        else x
        for x in pipeline.after
    ]
    form = replace(pipeline.form, names=tuple(x for x in pipeline.form.names if x not in hidden))
    return assembly._replace(
        pipeline=replace(pipeline, before=tuple(before), after=tuple(after), form=form)
    )
