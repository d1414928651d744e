"""The error for a mistake in a node's settings, and texts that several errors share.

Every command imports this module, so it must stay quick to import.
"""

from pathlib import Path


class ConfigError(Exception):
    """A mistake in node.toml or in a key file, with the file, the key and the cause."""

    def __init__(self, file: Path, key: str | None, cause: str) -> None:
        super().__init__(file, key, cause)
        self.file = file
        self.key = key
        self.cause = cause

    def __str__(self) -> str:
        where = f"{self.file}: {self.key}" if self.key else str(self.file)
        return f"{where}: {self.cause}"


def how_to_install(extra: str) -> str:
    return f"in tallynode's checkout, run:  pipx install --force '.[{extra}]'"


def describe_not_utf8(error: UnicodeDecodeError) -> str:
    """Say where a file stops being UTF-8 and how to fix that, without quoting the file."""
    line = error.object.count(b"\n", 0, error.start) + 1
    return f"line {line} is not UTF-8; save the file as UTF-8, not as UTF-16 or ANSI"
