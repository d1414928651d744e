"""Turning the stored `ExecutorSpec` of a service into the program that the launcher starts."""

import importlib.util
import logging
import sys
from pathlib import Path

from tallynode.config.environment import Variables, read_env_file
from tallynode.config.errors import ConfigError
from tallynode.config.executors import read_secret
from tallynode.config.model import WorkerSettings
from tallynode.journal.admissions import ExecutorSpec
from tallynode.node.executors.launcher import Program
from tallynode.node.provider.sandboxes import NodeFiles

log = logging.getLogger(__name__)

_ADAPTERS = {
    "a2a": "tallynode.node.executors.adapters.agent",
    "temporal": "tallynode.node.executors.adapters.workflow",
}
_DEFAULTS = WorkerSettings()


def program_of(spec: ExecutorSpec, node_files: NodeFiles) -> Program:
    """Build the program. This reads its secrets, because a spec holds only their paths."""
    settings = spec.worker or _DEFAULTS
    env = _variables(spec)
    return Program(
        kind=spec.executor,
        argv=_argv(spec.argv, settings.builtin),
        directory=spec.directory,
        max_memory_bytes=spec.max_memory_bytes,
        processes=settings.processes,
        reattach=settings.reattach,
        secrets=_secrets(settings),
        env=env,
        sandbox=node_files.sandbox_of(spec, env) if spec.sandbox else None,
    )


def hook_of(program: Program, argv: tuple[str, ...]) -> Program:
    """Build a preflight, which has the directory, variables and sandbox of the service."""
    return Program(
        kind="command",
        argv=argv,
        directory=program.directory,
        env=program.env,
        sandbox=program.sandbox,
    )


def _variables(spec: ExecutorSpec) -> Variables:
    from_file: Variables = ()
    try:
        from_file = read_env_file(Path(spec.env_file)) if spec.env_file else ()
    except ConfigError as error:
        # The service has left the config, and only its remaining tasks are being run.
        log.warning("a program goes without its env_file: %s", error)
    return tuple(dict((*from_file, *spec.env)).items())


def _argv(argv: tuple[str, ...], builtin: str | None) -> tuple[str, ...]:
    """Locate a built-in worker afresh, because tallynode may have moved since the spec was made."""
    if builtin is None:
        return argv
    python, argument = argv
    if builtin in _ADAPTERS:
        return sys.executable, "-P", "-m", _ADAPTERS[builtin], argument
    package = importlib.util.find_spec("tallynode")
    if package is None or package.origin is None:
        raise LookupError("the package `tallynode` is missing from this installation")
    return python, str(Path(package.origin).with_name("_function.py")), argument


def _secrets(settings: WorkerSettings) -> tuple[tuple[str, str], ...]:
    found = []
    for name, path in settings.secrets:
        try:
            found.append((name, read_secret(Path(path))))
        except ConfigError as error:
            # The service has left the config, and only its remaining tasks are being run.
            log.warning("a worker goes without its secret %r: %s", name, error)
    return tuple(found)
