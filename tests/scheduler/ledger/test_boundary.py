"""Only scheduler/ledger/ knows a Redis key or the name of an operation."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
KEYLESS_COMMANDS = {"DBSIZE", "ECHO", "PING"}


def trespasses(source):
    """The lines that could reach a key: by a command, the script or redis-py."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Attribute(owner, "command" | "exchange" as method), arguments):
                command = getattr(arguments[0], "value", None) if arguments else None
                is_link = "link" in ast.unparse(owner).lower()
                if is_link and (method == "exchange" or command not in KEYLESS_COMMANDS):
                    yield node.lineno
            case ast.Import() | ast.ImportFrom():
                module = getattr(node, "module", None)
                names = [".".join(filter(None, [module, alias.name])) for alias in node.names]
                if any("ledger.script" in n or n.split(".")[0] == "redis" for n in names):
                    yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        'self._link.command("HGET", "edgepool:pool", "version")',
        "link.command(*words)",
        "link.exchange(commands)",
        "from edgepool.scheduler.ledger import script",
        "from edgepool.scheduler.ledger.script import key",
        "import redis",
    ],
)
def test_each_way_to_a_key_is_noticed(source):
    assert list(trespasses(source)) == [1]


def test_no_code_outside_the_ledger_names_a_key_or_calls_the_script():
    allowed = ("scheduler/ledger/", "scheduler/broker/link.py", "scheduler/broker/address.py")
    packages = ("edgepool", "scheduler", "worker")
    files = {path.resolve() for name in packages for path in (ROOT / name).rglob("*.py")}
    assert len(files) > 50
    assert [
        f"{path}:{line}"
        for path in files
        if not str(path.relative_to(ROOT.resolve())).startswith(allowed)
        for line in trespasses(path.read_text())
    ] == []
