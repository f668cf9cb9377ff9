"""The command line.

A module with commands offers them as a `commands` group. Each command imports what it needs when
it runs, so that `edgepool --help` answers at once.
"""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from edgepool.cli import bench, board, fleet, jobs, plan, run
from edgepool.cli.console import ExitCode, print_json, say
from edgepool.ops.errors import Error, Refused

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (
    run,
    jobs,
    plan,
    bench,
    fleet,
    board,
):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"edgepool {version('edgepool')}")
        raise typer.Exit


@app.callback()
def edgepool(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Runs an ONNX or TFLite model over a pile of data, on every board you own."""


def main() -> None:
    # No kernel uses BLAS, whose idle threads would cost start-up time and memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing and planning make many lasting objects, which the collector would keep scanning.
    gc.set_threshold(200_000)
    # SIGTERM unwinds like Ctrl-C, so that rows are saved and child processes end.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="edgepool")
    except Refused as error:
        _stop(str(error), ExitCode.REFUSED)
    except (Error, OSError) as error:
        _stop(str(error), ExitCode.FAILED)
    except MemoryError:
        _stop("This machine ran out of memory. Try a smaller --batch-size.", ExitCode.FAILED)
    finally:
        # After Ctrl-C inside an `exec`, as while a dataclass is made, CPython ignores the exit code
        # until another one has run.
        exec("")
        atexit.register(gc.freeze)  # Collecting garbage at exit takes longer than a small job.


def _stop(message: str, code: ExitCode) -> NoReturn:
    say(f"edgepool: {message}")
    if "--json" in sys.argv:
        print_json({"state": code.name.lower(), "error": message})
    sys.exit(code)
