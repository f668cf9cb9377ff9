import os
import subprocess
import sys
from pathlib import Path

SESSION = """
edgepool --install-completion >&2 && edgepool --install-completion >&2 && . ~/.bashrc
compopt() { echo "$2"; }
offer() {
    COMP_WORDS=(edgepool "$@") COMP_CWORD=$# COMPREPLY=()
    _edgepool_completion edgepool && printf %s "${COMPREPLY[@]/%/ }"
}
offer ru; offer run --top; offer run mod; offer run model.onnx --labels cla
"""


def test_bash_completes_commands_options_and_files(tmp_path):
    (settings := tmp_path / ".bashrc").write_bytes(b"# caf\xe9")
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "HOME": str(tmp_path), "PATH": search_path}
    printed = subprocess.check_output(["bash", "-c", SESSION], env=environment, text=True)
    assert printed.split() == ["run", "--top-k", "default", "default"]
    assert settings.read_bytes().startswith(b"# caf\xe9\n")
    assert settings.read_bytes().count(b"source") == 1
