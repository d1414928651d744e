"""Changing node.toml as its owner would: every other byte stays, and no reader sees half of it."""

import copy
import json
import os
import re
import stat
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from tallynode.config.errors import ConfigError

_BOM = "\ufeff"


def _parsed(text: str) -> dict[str, Any] | None:
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(re.sub("\r\n?", "\n", text.removeprefix(_BOM)))
    return None


def _toml(value: str | bool) -> str:
    return json.dumps(value, ensure_ascii=False)


class ConfigText:
    """A valid config. An edit counts only if the result parses to exactly what was meant."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = self._saved = path.read_bytes().decode()
        self._document = _parsed(self._text) or {}

    def append_peer(self, keys: dict[str, str | bool]) -> None:
        meant = copy.deepcopy(self._document)
        meant.setdefault("peers", []).append(keys)
        end = found[0] if (found := re.search("\r\n?|\n", self._text)) else "\n"
        lines = ["", "[[peers]]", *(f"{key} = {_toml(value)}" for key, value in keys.items()), ""]
        gap = "" if self._text.endswith(("\n", "\r")) else end
        if not self._accept(self._text + gap + end.join(lines), meant):
            cause = "is written as a list, which cannot be added to; use [[peers]] headings"
            raise ConfigError(self._path, "peers", cause)

    def replace(self, value: str, *where: str | int) -> None:
        meant: Any = copy.deepcopy(self._document)
        table = meant
        for step in where[:-1]:
            table = table[step]
        old, table[where[-1]] = table[where[-1]], value
        for found in re.finditer(f"""(["']){re.escape(old)}\\1""", self._text):
            edited = self._text[: found.start()] + _toml(value) + self._text[found.end() :]
            if self._accept(edited, meant):
                return
        raise ConfigError(self._path, str(where[-1]), f"change {old!r} to {value!r} by hand")

    def _accept(self, text: str, meant: dict[str, Any]) -> bool:
        if is_right := _parsed(text) == meant:
            self._text, self._document = text, meant
        return is_right

    def save(self) -> None:
        if self._text != self._saved:
            replace_file(self._path, self._text.encode(), like=self._path)


def replace_file(path: Path, data: bytes, *, like: Path) -> None:
    """Atomically, through a symbolic link, and with the mode and owner of `like`."""
    path, model = path.resolve(), like.stat()
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            os.fchown(descriptor, model.st_uid, model.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(model.st_mode))
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
