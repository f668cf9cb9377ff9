"""Loads kernels as machine code from a cache on disk, and has the missing ones compiled.

Numba runs in a child process. So a warm start never imports it, a worker never carries its memory,
and its settings cannot disturb a program that uses Numba itself.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from llvmlite import binding

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.errors import Error
from edgepool.ops.neon.jit.memory import Code
from edgepool.ops.neon.jit.sources import source_digest
from edgepool.ops.neon.machine import InstructionSet, instruction_set

Variant = tuple[int | float | str, ...]
_IDLE_SECONDS = 15
_log = logging.getLogger("edgepool")
_lock = threading.RLock()


class Compiler:
    """The compiler's child process. It starts when first needed, and is ended when idle."""

    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: threading.Timer | None = None
        self._owner = os.getpid()
        atexit.register(self.close)

    def build(self, name: str, variant: Variant, symbol: str, form: str = "object") -> bytes:
        """The kernel as an object file, or as `assembly`."""
        with _lock:
            process = self._started()
            assert process.stdin is not None
            assert process.stdout is not None
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(json.dumps([name, variant, symbol, form]).encode() + b"\n")
                    process.stdin.flush()
                answer = process.stdout.readline().decode()
                if not answer.endswith("\n"):
                    process.wait()
                    self._errors.seek(0)
                    said = self._errors.read().decode(errors="replace")[-4000:]
                    raise Error(f"Compiling the kernel {name}{list(variant)} failed.\n{said}")
            except BaseException:
                self.close()  # An answer left unread would be taken for the next kernel's.
                raise
            self._idle = threading.Timer(_IDLE_SECONDS, self.close)
            self._idle.daemon = True
            self._idle.start()
            return bytes.fromhex(answer)

    def close(self) -> None:
        with _lock:
            if self._process is not None and self._owner == os.getpid():
                with self._errors, contextlib.suppress(BrokenPipeError), self._process:
                    self._process.kill()
            self._process = None

    def _started(self) -> subprocess.Popen[bytes]:
        if self._idle is not None:
            self._idle.cancel()
        if self._process is not None and (
            self._owner != os.getpid() or self._process.poll() is not None
        ):
            self.close()  # It is a parent's, or was ended while idle, as by Ctrl-C at a prompt.
        if self._process is None:
            _log.warning("Compiling kernels for this CPU. They are cached for the next time.")
            self._owner, self._errors = os.getpid(), tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "edgepool.ops.neon.jit.compiler"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=_environment(self._isa),
            )
        return self._process


def _environment(isa: InstructionSet) -> dict[str, str]:
    """Numba's own machine code is thrown away, so it is told to spend no time on it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
        "EDGEPOOL_COMPILE_FOR": isa.name,
        "NUMBA_OPT": "0",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "OPENBLAS_NUM_THREADS": "1",
    }


@functools.cache
def _runtime() -> tuple[binding.ExecutionEngine, Compiler]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    return engine, Compiler(instruction_set())


_loaded: dict[tuple[str, Variant], Code] = {}


def kernel(name: str, *variant: int | float | str) -> Code:
    with _lock:
        if (name, variant) not in _loaded:
            _loaded[name, variant] = _load(name, variant)
        return _loaded[name, variant]


def _load(name: str, variant: Variant) -> Code:
    engine, compiler = _runtime()
    isa, sources = instruction_set(), source_digest(name.partition(".")[0])
    digest = hashlib.sha256(sources + repr((isa, variant)).encode()).hexdigest()
    symbol = f"{name.replace('.', '_')}_{digest[:24]}"
    entry = Path("neon", isa.name, symbol)
    code = read_entry(entry)
    if code is None:
        code = compiler.build(name, variant, symbol)
        write_entry(entry, code)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Code(engine.get_function_address(symbol))
