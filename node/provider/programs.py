"""Turning the stored `ExecutorSpec` of a service into the program that the launcher starts."""

import importlib.util
import logging
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from blake3 import blake3
from msgspec.structs import replace

from tallynode.config.environment import Variables, read_env_file
from tallynode.config.errors import ConfigError
from tallynode.config.executors import read_secret
from tallynode.config.model import WorkerSettings
from tallynode.journal.admissions import ExecutorSpec, Terms
from tallynode.node.executors.launcher import Program
from tallynode.node.provider.sandboxes import NodeFiles

log = logging.getLogger(__name__)

_ADAPTERS = {
    "a2a": "tallynode.node.executors.adapters.agent",
    "temporal": "tallynode.node.executors.adapters.workflow",
}
# The worker that checks typed input. With two processes, one slow check delays no other owner.
VALIDATOR = Program(
    kind="worker",
    argv=(sys.executable, "-P", "-m", "tallynode.node.executors.validator"),
    directory="/",
    processes=2,
)
_DEFAULTS = WorkerSettings()
_MAX_HASHED_BYTES = 1 << 20  # A larger file is compared by its size, time and inode.


def catalog_programs(
    catalog: Iterable[Terms], node_files: NodeFiles
) -> dict[ExecutorSpec, Program]:
    """Build the programs of a catalog, with the versions by which a reload replaces workers.

    Services with equal programs share processes. The version therefore covers the revisions of all
    of those services, so that no new revision can join a process that has loaded old code.
    """
    sharing = defaultdict[Program, list[Terms]](list)
    for terms in catalog:
        sharing[program_of(terms.executor_spec, node_files)].append(terms)
    programs = {}
    for program, services in sharing.items():
        version = _version(services) if program.kind == "worker" else ""
        for terms in services:
            programs[terms.executor_spec] = replace(program, version=version)
    return programs


def _version(services: list[Terms]) -> str:
    revisions = sorted((terms.offer.service_id, terms.offer.revision) for terms in services)
    files = [_fingerprint(path) for path in _program_files(services[0].executor_spec)]
    return blake3(ascii((revisions, files)).encode()).hexdigest()


def _program_files(spec: ExecutorSpec) -> list[Path]:
    """Return every path that a word of the command line may name, as a file or as a module."""
    words = list(spec.argv)
    if spec.worker is not None and spec.worker.builtin == "function":
        words[1] = words[1].rpartition(":")[0]
    names = [shutil.which(words[0]) or words[0], *words]
    for module in (word.replace(".", "/") for word in words[1:]):
        names += f"{module}.py", f"{module}/__init__.py", f"{module}/__main__.py"
    return [Path(spec.directory, name) for name in names]


def _fingerprint(path: Path) -> object:
    with suppress(OSError):
        if path.is_file():
            status = path.stat()
            if status.st_size > _MAX_HASHED_BYTES:
                return status.st_size, status.st_mtime_ns, status.st_ino
            return blake3(path.read_bytes()).digest()
    return None


def program_of(spec: ExecutorSpec, node_files: NodeFiles) -> Program:
    """Build the program. This reads its secrets, because a spec holds only their paths."""
    settings = spec.worker or _DEFAULTS
    env = _variables(spec)
    return Program(
        kind=spec.executor,
        argv=_argv(spec.argv, settings.builtin) + ("typed",) * settings.typed,
        directory=spec.directory,
        max_memory_bytes=spec.max_memory_bytes,
        processes=settings.processes,
        concurrency=settings.concurrency,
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
