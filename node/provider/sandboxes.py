"""Works out from the config which files belong to a service, and which are kept from it."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from tallynode.config.environment import Variables
from tallynode.config.model import Config
from tallynode.config.sandbox import (
    directory_name,
    is_node_file,
    named_paths,
    programs_of,
    secret_files,
)
from tallynode.journal.admissions import ExecutorSpec
from tallynode.node.executors.launcher import Sandbox


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _texts(paths: Iterable[Path]) -> tuple[str, ...]:
    return tuple(sorted(set(map(str, paths))))


class NodeFiles:
    """The paths in one config that matter to every sandbox."""

    def __init__(self, config: Config) -> None:
        self._config_path = config.path
        self._node = node = _real(config.directory)
        # The sandbox finds the node's own files by name. Listing them here as well would replace
        # every worker whenever a reload adds a key.
        self._secrets = [
            path
            for path in secret_files(config)
            if not (path.parent == config.directory and is_node_file(path.name, config.path.name))
        ]
        self._unconfined_programs = _texts(programs_of(config, only_unconfined=True))
        # A `writable` path outside the node's directory, such as /tmp, belongs to no service.
        written = {_real(path) for service in config.services for path in service.writable}
        directories = {_real(service.directory) for service in config.services}
        self._of_services = {path for path in written if node in path.parents}
        self._of_services |= {path for path in directories if not node.is_relative_to(path)}

    def sandbox_of(self, spec: ExecutorSpec, env: Variables) -> Sandbox:
        writable = self._writable(spec)
        others = self._of_services
        if others:
            used = {parent for path in _used_paths(spec, env) for parent in (path, *path.parents)}
            own = {root for root in map(_real, writable) if root not in self._node.parents}
            others = {path for path in others - used if own.isdisjoint(path.parents)}
        return Sandbox(
            name=directory_name(spec.service),
            node_directory=str(self._config_path.parent),
            config_name=self._config_path.name,
            writable=_texts(writable),
            hidden=_texts((*self._secrets, *others)),
            protected=self._unconfined_programs,
        )

    def _writable(self, spec: ExecutorSpec) -> list[Path]:
        """List the paths that the service may change, but not those below another such path.

        A task could replace a path below another one with a symbolic link to anywhere.
        """
        node = self._config_path.parent
        paths = [
            Path(path) for path in (spec.directory, *spec.writable) if _real(path) != self._node
        ]

        def is_below(path: Path, root: Path) -> bool:
            path, root = Path(os.path.normpath(path)), Path(os.path.normpath(root))
            # A directory above the node's directory gives no access to anything inside the latter.
            return root in path.parents and (node in root.parents or node not in path.parents)

        return [path for path in paths if not any(is_below(path, root) for root in paths)]


def _used_paths(spec: ExecutorSpec, env: Variables) -> set[Path]:
    """Return the paths that a service's entry refers to. Its tasks can read all of them."""
    directory = Path(spec.directory)
    lists = (os.environ.get("PATH", ""), *(value for _, value in env))
    words = (*spec.argv, *(spec.preflight or ()), *spec.writable, ".", sys.executable, __file__)
    words += tuple(word for text in lists for word in text.split(os.pathsep))
    # The interpreter of a virtual environment is a symbolic link, and needs both of its ends.
    paths = list(named_paths(words, directory))
    return {*map(_real, paths), *(_real(path.parent) for path in paths)}
