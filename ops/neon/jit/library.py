"""Loads kernels as machine code from a cache on disk, and has the missing ones compiled.

Numba runs in child processes. So a warm start never imports it, a worker never carries its memory,
and its settings cannot disturb a program that uses Numba itself.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from edgepool.ops.cache import read_entry, write_entry
from edgepool.ops.errors import Error
from edgepool.ops.limits import cpu_quota, machine_memory
from edgepool.ops.neon.jit.linking import load
from edgepool.ops.neon.jit.memory import Code
from edgepool.ops.neon.jit.sources import source_digest
from edgepool.ops.neon.machine import InstructionSet, instruction_set

Variant = tuple[int | float | str, ...]
_IDLE_SECONDS = 15
_COMPILER_BYTES = 300 * 2**20
_KERNELS_A_COMPILER = 3
"""A compiler takes about as long to start as to compile this many."""

_KERNELS_A_LIFE = 100
"""Numba keeps half a megabyte of each kernel, so a compiler starts afresh after this many."""

_log = logging.getLogger("edgepool")
_lock = threading.RLock()


class Compiler:
    """A child process that compiles. It starts when first needed, and is ended when idle."""

    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: threading.Timer | None = None
        self._owner, self._built = os.getpid(), 0
        atexit.register(self.close)

    @property
    def is_running(self) -> bool:
        """It may be a parent's, or have been ended while idle, as by Ctrl-C at a prompt."""
        return bool(self._process and self._owner == os.getpid() and self._process.poll() is None)

    def build(self, name: str, variant: Variant, symbol: str, form: str = "image") -> bytes:
        """The kernel as an image to load, or as `assembly`."""
        with _lock:
            try:
                self.ask(name, variant, symbol, form)
                return self.answer()
            except BaseException:
                self.close()  # An answer left unread would be taken for the next kernel's.
                raise

    def ask(self, name: str, variant: Variant, symbol: str, form: str = "image") -> int:
        """Gives the descriptor that the answer will come from."""
        process, self._asked = self._started(), f"{name}{list(variant)}"
        assert process.stdin is not None
        assert process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([name, variant, symbol, form]).encode() + b"\n")
            process.stdin.flush()
        return process.stdout.fileno()

    def answer(self) -> bytes:
        assert self._process is not None
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline().decode()).endswith("\n"):
            self._process.wait()
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace")[-4000:]
            raise Error(f"Compiling the kernel {self._asked} failed.\n{said}")
        self._built += 1
        if not self._built % _KERNELS_A_LIFE:
            self.close()
        self._idle = threading.Timer(_IDLE_SECONDS, self.close)
        self._idle.daemon = True
        self._idle.start()
        return bytes.fromhex(line)

    def close(self) -> None:
        with _lock:
            if self._process is not None and self._owner == os.getpid():
                with self._errors, contextlib.suppress(BrokenPipeError), self._process:
                    self._process.kill()
            self._process = None

    def _started(self) -> subprocess.Popen[bytes]:
        if self._idle is not None:
            self._idle.cancel()
        if self._process is None or not self.is_running:
            self.close()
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


class _Kernel(NamedTuple):
    name: str
    variant: Variant

    @property
    def entry(self) -> Path:
        isa, sources = instruction_set(), source_digest(self.name.partition(".")[0])
        digest = hashlib.sha256(sources + repr((isa, self.variant)).encode()).hexdigest()
        return Path("neon", isa.name, f"{self.name.replace('.', '_')}_{digest[:24]}")


_loaded: dict[tuple[str, Variant], Code] = {}
_images: dict[_Kernel, bytes] = {}
_wanted: list[_Kernel] = []
_compilers: list[Compiler] = []


def kernel(name: str, *variant: int | float | str) -> Code:
    if (code := _loaded.get((name, variant))) is None:
        _wanted.append(wanted := _Kernel(name, variant))
        code = _loaded.setdefault((name, variant), Code(functools.partial(_address, wanted)))
    return code


def allow_compilers(count: int) -> None:
    """Lets this many compile side by side, where there are cores and memory for them."""
    count = min(count, len(os.sched_getaffinity(0)))
    with _lock:
        _compilers.extend(Compiler(instruction_set()) for _ in range(count - len(_compilers)))


def compile_missing(kernels: Iterable[tuple[str, Variant]]) -> None:
    with _lock:
        _fetch([_Kernel(*named) for named in kernels])


def _address(needed: _Kernel) -> int:
    with _lock:
        if needed not in _images:
            _fetch([needed, *(_wanted.pop() for _ in range(len(_wanted)))])
        return load(_images[needed])


def _is_at_hand(wanted: _Kernel) -> bool:
    if wanted not in _images and (image := read_entry(wanted.entry)):
        _images[wanted] = image
    return wanted in _images


def _fetch(kernels: list[_Kernel]) -> None:
    if not (missing := [k for k in dict.fromkeys(kernels) if not _is_at_hand(k)]):
        return
    idle, answers = _affordable(len(missing)), select.poll()
    busy: dict[int, tuple[Compiler, _Kernel]] = {}
    chosen = list(idle)
    try:
        while missing or busy:
            if missing and idle:
                if not _is_at_hand(wanted := missing.pop(0)):  # Another process may have made it.
                    compiler = idle.pop()
                    answers.register(pipe := compiler.ask(*wanted, "kernel"), select.POLLIN)
                    busy[pipe] = compiler, wanted
                continue
            for pipe, _ in answers.poll():
                compiler, wanted = busy.pop(pipe)
                answers.unregister(pipe)
                _images[wanted] = compiler.answer()
                write_entry(wanted.entry, _images[wanted])
                idle.append(compiler)
    except BaseException:
        for compiler in chosen:
            compiler.close()  # An answer left unread would be taken for the next kernel's.
        raise


def _affordable(kernels: int) -> list[Compiler]:
    import psutil

    allow_compilers(1)
    if not (running := sum(compiler.is_running for compiler in _compilers)):
        _log.warning("Compiling kernels for this CPU. They are cached for the next time.")
    more = min(kernels // _KERNELS_A_COMPILER, psutil.virtual_memory().available // _COMPILER_BYTES)
    most = min(cpu_quota() or len(_compilers), machine_memory() // _COMPILER_BYTES - 1)
    return _compilers[: max(min(running + more, most), 1)]
