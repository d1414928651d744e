"""Reads a service's `writable`, and lists the files that the sandbox keeps from tasks."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tallynode.config import layout, values
from tallynode.config.keys import credentials_directory
from tallynode.config.model import Config
from tallynode.wire.organisation.files import AUDIENCE_KEY

MAX_WRITABLE_PATHS = 64
BACKUP_DIRECTORIES = ("backup", "backups")  # These are in the node's directory.

# A name that contains one of these belongs to the node, or is a copy made by an editor or a person.
_NAME_PARTS = (
    *(layout.CONFIG, layout.IDENTITY_KEY, layout.MESH_KEY, layout.ROSTER),
    *(layout.JOURNAL, "high-water."),
)
# Git's history may hold the config and the keys.
_NAMES = (layout.ADMIN_SOCKET, layout.ARTIFACTS, layout.HOMES, *BACKUP_DIRECTORIES, ".git")
_CERTIFICATES = ("ca", "cert")  # An adapter gets these as secrets, but they are public.


def is_node_file(name: str, config_name: str) -> bool:
    """Whether tasks are denied the entry of the node's directory that has this name."""
    is_key = ".key" in Path(name.rstrip("~")).suffixes
    is_config = name.lstrip(".#").startswith(config_name)
    return is_key or is_config or name in _NAMES or any(part in name for part in _NAME_PARTS)


def directory_name(service_id: str) -> str:
    """Return the name of the service's own directories. An id may have any character, even `/`."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", service_id):
        return service_id
    return "_" + hashlib.sha256(service_id.encode()).hexdigest()[:16]


def secret_files(config: Config) -> list[Path]:
    """List the secrets that the config names, wherever they are, and systemd's credentials."""
    wallet, facilitator = config.wallet, config.facilitator
    paths = [wallet.key_file if wallet else None, facilitator.token_file if facilitator else None]
    if wallet and wallet.signer:  # A file among a signer's arguments is likely to be its key.
        paths += (
            path for path in named_paths(wallet.signer[1:], config.directory) if path.is_file()
        )
    for service in config.services:
        paths.append(service.env_file)
        if worker := service.worker:
            public = _CERTIFICATES if worker.builtin in ("a2a", "temporal") else ()
            paths += (Path(path) for name, path in worker.secrets if name not in public)
    if organisation := config.organisation:  # The key may be a symbolic link to another place.
        paths += (organisation.directory, organisation.directory / AUDIENCE_KEY)
    paths.append(credentials_directory(config.directory))
    return [path for path in paths if path]


def named_paths(argv: tuple[str, ...] | None, directory: Path) -> Iterator[Path]:
    """Yield the existing paths in a command line, including the file in `agent.py:answer`."""
    for word in argv or ():
        for name in {word, word.rpartition(":")[0]} - {""}:
            if os.path.exists(directory / name):
                yield directory / name


def programs_of(config: Config, *, only_unconfined: bool = False) -> list[Path]:
    """List the files in the command lines that the node runs."""
    lines = [(config.on_unresolved, config.directory)]
    lines.append((config.wallet.signer if config.wallet else None, config.directory))
    for service in config.services:
        if not (only_unconfined and service.sandbox):
            lines += ((argv, service.directory) for argv in (service.argv, service.preflight))
    return [path for line in lines for path in named_paths(*line) if path.is_file()]


def writable(config_path: Path) -> Callable[[object], tuple[Path, ...]]:
    """Return a parser for the list of paths that a service's tasks may change."""

    def parse(value: object) -> tuple[Path, ...]:
        if not isinstance(value, list):
            raise ValueError('must list files and directories, such as ["cache", "runs.txt"]')
        if len(value) > MAX_WRITABLE_PATHS:
            raise ValueError(f"has more than {MAX_WRITABLE_PATHS} paths; name their directory")
        return tuple(_writable_path(config_path, item) for item in value)

    return parse


def _writable_path(config_path: Path, value: object) -> Path:
    path = config_path.parent / values.string(value)
    if not os.path.exists(path):
        raise ValueError(f"{str(path)!r} does not exist; create it with `mkdir` or `touch`")
    if path.samefile(config_path.parent):
        raise ValueError(
            "cannot include the node's directory, where a task could replace the keys; "
            "name a file or a subdirectory"
        )
    node, real = config_path.parent.resolve(), path.resolve()
    if node in real.parents and is_node_file(real.relative_to(node).parts[0], config_path.name):
        raise ValueError(f"{str(path)!r} belongs to the node, so no task may change it")
    return path
