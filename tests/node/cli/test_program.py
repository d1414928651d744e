"""The list of commands, which imports a command only when the command is chosen."""

import subprocess
import sys

import pytest

from tallynode.node.cli import program
from tests.support.daemon import TALLYNODE


@pytest.mark.parametrize("name", program.COMMANDS)
def test_every_listed_command_loads_and_has_help(name, capsys):
    assert program.load_command(name).name == name
    assert program.run([name, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"Usage: tallynode {name} [OPTIONS]")


def test_help_lists_every_command_and_imports_none():
    command = [sys.executable, "-v", TALLYNODE, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    listed = [line.split()[0] for line in done.stdout.partition("Commands:\n")[2].splitlines()]
    assert listed == sorted(program.COMMANDS)
    assert "import 'tallynode.node.cli.program'" in done.stderr
    assert "tallynode.node.cli.commands" not in done.stderr
    assert "import 'msgspec'" not in done.stderr
