"""From how a service is said to run, to the program that the launcher starts."""

import importlib.util
import logging
import sys
from pathlib import Path

from tallynode.config.errors import ConfigError
from tallynode.config.executors import read_secret
from tallynode.config.model import WorkerSettings
from tallynode.journal.admissions import ExecutorSpec
from tallynode.node.executors.launcher import Program

log = logging.getLogger(__name__)

_BRIDGES = {
    "a2a": "tallynode.node.executors.adapters.agent",
    "temporal": "tallynode.node.executors.adapters.workflow",
}
_PLAIN = WorkerSettings()


def program_of(recipe: ExecutorSpec) -> Program:
    """Reads its secrets, of which a recipe holds only the paths."""
    options = recipe.worker or _PLAIN
    return Program(
        kind=recipe.executor,
        argv=_argv(recipe.argv, options.builtin),
        directory=recipe.directory,
        max_memory_bytes=recipe.max_memory_bytes,
        processes=options.processes,
        reattach=options.reattach,
        secrets=_secrets(options),
    )


def _argv(argv: tuple[str, ...], builtin: str | None) -> tuple[str, ...]:
    """Our own files are looked for now: tallynode may have moved since the recipe was stored."""
    if builtin is None:
        return argv
    python, argument = argv
    if builtin in _BRIDGES:
        return sys.executable, "-P", "-m", _BRIDGES[builtin], argument
    helper = importlib.util.find_spec("tallynode")
    if helper is None or helper.origin is None:
        raise LookupError("the package `tallynode` is missing from this installation")
    return python, str(Path(helper.origin).with_name("_function.py")), argument


def _secrets(options: WorkerSettings) -> tuple[tuple[str, str], ...]:
    found = []
    for name, path in options.secrets:
        try:
            found.append((name, read_secret(Path(path))))
        except ConfigError as error:  # Of a service that has left the config, whose tasks drain.
            log.warning("a worker goes without its secret %r: %s", name, error)
    return tuple(found)
