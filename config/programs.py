"""Checks the programs that the config names.

A program that cannot run is a config error, so the daemon never sells a service that cannot start.
"""

import json
import os
import re
import shlex
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from tallynode.config.hosting import Hosting
from tallynode.config.values import show, string

_FIRST_LINE_BYTES = 256  # Linux reads this much of a script to find its interpreter.


def directory(base: Path) -> Callable[[object], Path]:
    def parse(value: object) -> Path:
        path = base / string(value)
        if not os.path.isdir(path):
            raise ValueError(f"{str(path)!r} is not a directory")
        if not os.access(path, os.X_OK):
            raise ValueError(f"this user may not enter {str(path)!r}")
        _check_task_user_access(path, base, stat.S_IXOTH)
        return path

    return parse


def argv(base: Path, working_directory: Path) -> Callable[[object], tuple[str, ...]]:
    """Return a parser for a command line. A relative program path is relative to `base`."""

    def parse(value: object) -> tuple[str, ...]:
        program, *arguments = _words(value)
        path = _locate(program, base)
        _check_script(path, working_directory)
        _check_task_user_access(path, base, stat.S_IROTH | stat.S_IXOTH)
        if "/" in program and working_directory != base:
            program = str(base / program)
        return (program, *arguments)

    return parse


def readable(base: Path, name: str) -> Path:
    """Return the path of a file that a task's program will load, after checking its access."""
    path = base / name
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError(f"{str(path)!r} is not a file that this user can read")
    _check_task_user_access(path, base, stat.S_IROTH)
    return path


def _words(value: object) -> list[str]:
    if isinstance(value, str):
        raise ValueError(f"must be a list, since no shell is involved: write {_as_list(value)}")
    if not isinstance(value, list) or not value or value[0] == "":
        raise ValueError('must list a program and its arguments, such as ["./run.sh", "--fast"]')
    for item in value:
        if not isinstance(item, str):
            raise ValueError(f"every item must be a string in quotes, but one is {show(item)}")
        if b"\0" in os.fsencode(item):
            raise ValueError("a program cannot be given a NUL character")
    return value


def _as_list(line: str) -> str:
    if not line.strip() or len(line) > 200:
        return '["program", "argument"]'
    if re.search(r"[|&;<>$`*]", line):
        return json.dumps(["sh", "-c", line])
    try:
        return json.dumps(shlex.split(line))
    except ValueError:  # The line has an unclosed quote.
        return json.dumps(line.split())


def _locate(program: str, base: Path) -> Path:
    hint = "; give each argument as an item of its own" if " " in program else ""
    path = base / program
    if "/" not in program:
        if found := shutil.which(program):
            return Path(found)
        if os.path.isfile(path):
            hint = f"; for the file beside the config, write {show('./' + program)}"
        raise ValueError(f"there is no program {show(program)} on the PATH{hint}")
    if not os.path.exists(path):
        raise ValueError(f"{str(path)!r} does not exist, or this user cannot reach it{hint}")
    if not os.path.isfile(path):
        raise ValueError(f"{str(path)!r} is not a file")
    if not os.access(path, os.X_OK):
        raise ValueError(f"{str(path)!r} is not executable; `chmod +x` makes it so")
    return path


def _check_task_user_access(path: Path, base: Path, needed: int) -> None:
    """Check that the user who runs tasks under the shipped systemd units has access to `path`.

    That user is in the group of the node's directory. A path outside the directory is not checked,
    because a drop-in file for the unit may have given the user more rights there.
    """
    if (hosting := Hosting.of(base)) is None or base not in path.parents:
        return
    base_status = base.stat()
    if not base_status.st_mode & stat.S_IXGRP:  # `service install` has not run yet.
        return
    for step in (path, *path.parents[: path.parents.index(base)]):
        status = step.stat()
        granted = status.st_mode >> 3 if status.st_gid == base_status.st_gid else status.st_mode
        if granted & needed != needed:
            fix = f"sudo chmod a+rx {shlex.quote(str(step))}"
            raise ValueError(
                f"tasks run as {hosting.task_user}, who has no access to it; run:  {fix}"
            )
        needed = stat.S_IXOTH


def _check_script(path: Path, working_directory: Path) -> None:
    """Catch scripts that Linux refuses to start, though a shell might run them."""
    try:
        with path.open("rb") as file:
            head = file.read(_FIRST_LINE_BYTES)
    except OSError:  # A binary needs no read permission.
        return
    if b"\0" in head and b"#" not in head[:4]:
        return
    if not head.startswith(b"#!"):
        raise ValueError(
            f"{str(path)!r} must begin with a line such as #!/bin/sh, "
            "with no blank line or byte order mark before it"
        )
    line = head[2:].partition(b"\n")[0]
    if line.endswith(b"\r"):
        raise ValueError(f"{str(path)!r} has Windows line ends (CRLF); save it with LF")
    interpreter = os.fsdecode(b"".join(line.split()[:1]))
    found = working_directory / interpreter
    if not (os.path.isfile(found) and os.access(found, os.X_OK)):
        raise ValueError(f"{str(path)!r} needs the interpreter {interpreter!r}, which is missing")
