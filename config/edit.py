"""Edits node.toml, and keeps every byte that an edit does not concern."""

import re
import tomllib
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from tallynode.config.errors import ConfigError
from tallynode.config.files import replace_file

_BYTE_ORDER_MARK = "\ufeff"
_BEFORE_ARRAY_HEADING = re.compile(r"^(?=[ \t]*\[\[)", re.MULTILINE)

# A change to a TOML document. It must do nothing if the document lacks the table that it changes.
_Change = Callable[[MutableMapping[str, Any]], None]


class ConfigEditor:
    """Holds the text of a valid node.toml, edits the text in memory, and saves it on request.

    Every edit is checked: the new text must parse to the old settings plus the intended change.
    Otherwise the edit raises ConfigError and leaves the text as it was.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved = path.read_bytes().decode()
        # tomlkit reads LF and CRLF, but neither a byte order mark nor a CR on its own. The editor
        # removes those two here, and `save` puts them back.
        self._prefix = _BYTE_ORDER_MARK if self._saved.startswith(_BYTE_ORDER_MARK) else ""
        self._uses_bare_cr = "\r" in self._saved and "\n" not in self._saved
        self._text = self._saved.removeprefix(self._prefix)
        if self._uses_bare_cr:
            self._text = self._text.replace("\r", "\n")

    def append_peer(self, keys: dict[str, str | bool]) -> None:
        """Add a [[peers]] entry at the end of the file."""
        expected = _parse(self._text)
        expected.setdefault("peers", []).append(keys)
        separator = "\n" if self._text.endswith("\n") else "\n\n"
        entry = separator + tomlkit.dumps({"peers": [keys]})
        if "\r\n" in self._text:
            entry = entry.replace("\n", "\r\n")
        cause = "is written as a list, which cannot be added to; use [[peers]] headings"
        self._accept(self._text + entry, expected, ConfigError(self._path, "peers", cause))

    def set_listen(self, address: str) -> None:
        def change(document: MutableMapping[str, Any]) -> None:
            if "node" in document:
                document["node"]["listen"] = address

        self._apply(change, "node.listen", address)

    def set_peer_address(self, name: str, address: str) -> None:
        def change(document: MutableMapping[str, Any]) -> None:
            for peer in document.get("peers", ()):
                if peer.get("name") == name:
                    peer["address"] = address

        self._apply(change, f"address (peer {name!r})", address)

    def save(self) -> None:
        text = self._prefix + (self._text.replace("\n", "\r") if self._uses_bare_cr else self._text)
        if text != self._saved:
            replace_file(self._path, text.encode(), like=self._path)
            self._saved = text

    def _apply(self, change: _Change, key: str, value: str) -> None:
        # Given a whole file, tomlkit moves the entries of an array such as [[peers]] next to each
        # other, away from their comments. It therefore gets one entry's part of the file at a time.
        parts = _BEFORE_ARRAY_HEADING.split(self._text)
        expected = _parse(self._text)
        change(expected)
        error = ConfigError(
            self._path, key, f"cannot be edited safely; set it to {value!r} by hand"
        )
        self._accept("".join(_edited(part, change) for part in parts), expected, error)

    def _accept(self, text: str, expected: dict[str, Any], error: ConfigError) -> None:
        try:
            if _parse(text) != expected:
                raise error
        except tomllib.TOMLDecodeError:
            raise error from None
        self._text = text


def _parse(text: str) -> dict[str, Any]:
    """Parse the text as `load` does, which accepts any kind of line end."""
    return tomllib.loads(re.sub("\r\n?", "\n", text))


def _edited(part: str, change: _Change) -> str:
    try:
        document = tomlkit.parse(part)
    except TOMLKitError:  # The file was split inside a multi-line string that has a line "[[…".
        return part
    unchanged = document.unwrap()
    change(document)
    return part if document.unwrap() == unchanged else document.as_string()
