"""Reads the variables of a service's programs: `env` and `env_file`."""

import io
import re
from collections.abc import Callable
from pathlib import Path

from tallynode.config import values
from tallynode.config.errors import ConfigError
from tallynode.config.executors import MAX_SECRET_BYTES, locate_secret
from tallynode.config.files import read_text

MAX_VARIABLES = 256
MAX_VALUE_BYTES = 1 << 16  # Linux takes twice as much for one variable.

Variables = tuple[tuple[str, str], ...]


def _check(name: str, value: str) -> None:
    """Raise ValueError for a variable that cannot be passed on. No error quotes the value."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,255}", name):
        raise ValueError("a name must have only letters, digits and _, and not begin with a digit")
    if name.startswith("TALLYNODE_"):
        raise ValueError(f"{name} cannot be set; names that begin with TALLYNODE_ are the node's")
    if "\0" in value or len(value.encode()) > MAX_VALUE_BYTES:
        raise ValueError(
            f"{name} must have at most {MAX_VALUE_BYTES:,} bytes, and no NUL character"
        )


def variables(value: object) -> Variables:
    if not isinstance(value, dict):
        raise ValueError('must be a table of variables, such as { HF_HOME = "/srv/models" }')
    if len(value) > MAX_VARIABLES:
        raise ValueError(f"may set at most {MAX_VARIABLES} variables")
    for name, text in value.items():
        if isinstance(text, bool) or not isinstance(text, str | int):
            raise ValueError(f"the value of {values.show(name)} must be a string in quotes")
        _check(name, str(text))
    return tuple((name, str(text)) for name, text in value.items())


def read_env_file(path: Path) -> Variables:
    """Read a file of `NAME=value` lines, which may be a systemd credential. Raises ConfigError."""
    from dotenv.parser import parse_stream  # Most commands never need this library.

    found = {}
    for entry in parse_stream(io.StringIO(read_text(locate_secret(path), MAX_SECRET_BYTES))):
        try:
            if entry.error or (entry.key is not None and entry.value is None):
                raise ValueError("must be NAME=value, with both quotes if the value is quoted")
            if entry.key is not None and entry.value is not None:
                _check(entry.key, entry.value)
                found[entry.key] = entry.value
        except ValueError as error:
            # The library counts the blank lines before an entry as part of the entry.
            text = entry.original.string
            line = entry.original.line + text.removesuffix(text.lstrip()).count("\n")
            raise ConfigError(path, f"line {line}", str(error)) from None
    if len(found) > MAX_VARIABLES:
        raise ConfigError(path, None, f"may set at most {MAX_VARIABLES} variables")
    return tuple(found.items())


def env_file(base: Path) -> Callable[[object], Path]:
    def parse(value: object) -> Path:
        path = base / values.string(value)
        try:
            read_env_file(path)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return path

    return parse
