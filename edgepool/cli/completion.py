"""`--install-completion` and `--show-completion`, for the shell that started this process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edgepool.ops.errors import InputError

_SCRIPTS = {
    "bash": "~/.bash_completions/edgepool.sh",
    "zsh": "~/.zfunc/_edgepool",
    "fish": "~/.config/fish/completions/edgepool.fish",
}
_LOADING_LINES = {
    "bash": "source '{script}'",
    "zsh": "fpath+=~/.zfunc; autoload -Uz compinit; compinit",
}


def _install(shell: str, source: str) -> None:
    script = Path(_SCRIPTS[shell]).expanduser()
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(source)
    if shell in _LOADING_LINES:
        line = bytes(_LOADING_LINES[shell].format(script=script), "utf-8", "surrogateescape")
        with (Path.home() / f".{shell}rc").open("a+b") as settings:
            settings.seek(0)
            if line not in settings.read():
                settings.write(b"\n" + line + b"\n")
    print(f"Completion for {shell} is in {script}. It works from the next terminal on.")


def _option(name: str, use: Callable[[str, str], None], help: str) -> Callable[[Any], Any]:
    """A flag that hands `use` the shell's name and its script, and ends the command."""

    def answer(context: click.Context, _: click.Parameter, wanted: bool) -> None:
        if not wanted or context.resilient_parsing:
            return
        import psutil
        from click.shell_completion import get_completion_class

        parents = (parent.name() for parent in psutil.Process().parents())
        shell = next((parent for parent in parents if parent in _SCRIPTS), "")
        if not (completer := get_completion_class(shell)):
            raise InputError(f"Run {name} from one of these shells: {', '.join(_SCRIPTS)}.")
        use(shell, completer(context.command, {}, "edgepool", "_EDGEPOOL_COMPLETE").source())
        context.exit()

    return click.option(name, is_flag=True, expose_value=False, callback=answer, help=help)


install_option = _option(
    "--install-completion", _install, "Install completion for the current shell."
)
show_option = _option(
    "--show-completion", lambda _, source: print(source), "Print that shell's script instead."
)
