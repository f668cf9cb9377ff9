"""The command line.

Each command imports what it needs when it runs, so that `edgepool --help` answers at once.
"""

import atexit
import gc
import os
import signal
import sys
from typing import Any, NoReturn

import click

from edgepool.cli import bench, board, completion, fleet, jobs, plan, run
from edgepool.cli.console import ExitCode, print_json, say
from edgepool.ops.errors import Error, Refused


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(ExitCode.INTERRUPTED)
        except click.UsageError as error:
            _tell_scripts(error.format_message(), ExitCode.REFUSED)
            raise


@click.group(
    cls=_Commands,
    commands=[
        *(run.run, jobs.submit, jobs.jobs, jobs.status, jobs.results, jobs.cancel),
        *(plan.plan, bench.bench, fleet.broker, fleet.worker, fleet.workers, fleet.drain),
        *(board.doctor, board.warm, board.dashboard),
    ],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
)
@click.version_option(
    package_name="edgepool", message="%(prog)s %(version)s", help="Print the version."
)
@completion.install_option
@completion.show_option
def app() -> None:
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
    _tell_scripts(message, code)
    sys.exit(code)


def _tell_scripts(message: str, code: ExitCode) -> None:
    if "--json" in sys.argv:
        print_json({"state": code.name.lower(), "error": message})
