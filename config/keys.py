"""Key files: 32 bytes as 64 hex digits."""

import os
import string
from pathlib import Path

from tallynode.config.errors import ConfigError
from tallynode.config.hosting import Hosting
from tallynode.config.layout import IDENTITY_KEY, JOURNAL, MESH_KEY
from tallynode.config.text import read_text
from tallynode.wire.identity import KEY_BYTES, Identity

MAX_KEY_FILE_BYTES = 4096


def parse_key(text: str) -> bytes:
    """Raises ValueError, whose message quotes nothing of what may be a secret."""
    digits = text.strip()
    expected = f"must be {2 * KEY_BYTES} hex digits and nothing else"
    for position, character in enumerate(digits, 1):
        if character not in string.hexdigits:
            raise ValueError(f"{expected}, but character {position} is not a hex digit")
    if len(digits) != 2 * KEY_BYTES:
        raise ValueError(f"{expected}, but has {len(digits)}")
    return bytes.fromhex(digits)


def read_key(path: Path) -> bytes:
    """A node's two keys may be systemd credentials of the same names instead."""
    credential = credential_for(path) if path.name in (IDENTITY_KEY, MESH_KEY) else None
    if credential is None:
        return _read_file(path)
    key = _read_file(credential)
    # Otherwise the daemon and a command beside it would be two different nodes.
    if os.access(path, os.R_OK) and _read_file(path) != key:
        raise ConfigError(path, None, f"differs from the credential {credential}; remove one")
    return key


def credential_for(path: Path) -> Path | None:
    if given := os.environ.get("CREDENTIALS_DIRECTORY"):
        place = Path(given)
    elif hosting := Hosting.of(path.parent):  # A command that is run beside the service.
        place = hosting.credentials
    else:
        return None
    return place / path.name if os.path.exists(place / path.name) else None


def _read_file(path: Path) -> bytes:
    if not os.path.lexists(path) and os.path.exists(path.with_name(JOURNAL)):
        raise ConfigError(
            path,
            None,
            "does not exist; put it back or, if it is a systemd credential, start the service "
            "or set CREDENTIALS_DIRECTORY to where it is",
        )
    try:
        return parse_key(read_text(path, MAX_KEY_FILE_BYTES))
    except ValueError as error:
        raise ConfigError(path, None, str(error)) from None


def load_identity(directory: Path) -> Identity:
    """Reads only identity.key, so it works while node.toml is broken."""
    return Identity.from_seed(read_key(directory / IDENTITY_KEY))


def write_key(path: Path, key: bytes) -> None:
    """Create a key file that only its owner can read. Raises OSError, also if it exists."""
    if len(key) != KEY_BYTES:
        raise ValueError(f"a key has {KEY_BYTES} bytes, not {len(key)}")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(key.hex() + "\n")
            file.flush()
            os.fsync(descriptor)
    except OSError:
        path.unlink()  # Half a key would block the next attempt.
        raise
    directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
