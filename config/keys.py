"""Reads and writes key files, which hold 32 bytes as 64 hex digits."""

import os
from pathlib import Path

from tallynode.config.errors import ConfigError
from tallynode.config.files import read_text, replace_file, sync_directory
from tallynode.config.hosting import Hosting
from tallynode.config.layout import IDENTITY_KEY, JOURNAL, MESH_KEY, ROTATED_MESH_KEY
from tallynode.config.values import parse_key
from tallynode.wire.identity import KEY_BYTES, Identity

MAX_KEY_FILE_BYTES = 4096


def read_key(path: Path) -> bytes:
    """Read a key file. The identity key and the mesh key may be systemd credentials instead."""
    credential = credential_for(path) if path.name in (IDENTITY_KEY, MESH_KEY) else None
    if credential is None:
        return _read_file(path)
    key = _read_file(credential)
    # If the two differed, the daemon (which reads the credential) and a command (which may read the
    # file) would act as two different nodes.
    if os.access(path, os.R_OK) and _read_file(path) != key:
        raise ConfigError(path, None, f"differs from the credential {credential}; remove one")
    return key


def read_mesh_key(directory: Path) -> bytes:
    rotated = directory / ROTATED_MESH_KEY
    return read_key(rotated if os.path.lexists(rotated) else directory / MESH_KEY)


def write_mesh_key(directory: Path, key: bytes) -> None:
    """Replace the key that `read_mesh_key` returns. Raises OSError."""
    path, rotated = directory / MESH_KEY, directory / ROTATED_MESH_KEY
    is_overridden = os.path.lexists(rotated) or credential_for(path) is not None
    replace_file(rotated if is_overridden else path, key.hex().encode() + b"\n")


def credentials_directory(node_directory: Path) -> Path | None:
    """Return the directory in which systemd would keep the node's credentials."""
    if given := os.environ.get("CREDENTIALS_DIRECTORY"):
        return Path(given)
    hosting = Hosting.of(node_directory)  # This process may run outside the systemd unit.
    return hosting.credentials if hosting else None


def credential_for(path: Path) -> Path | None:
    """Return the systemd credential that has the same name as the file, if one is loaded."""
    if (credentials := credentials_directory(path.parent)) is None:
        return None
    return credentials / path.name if os.path.exists(credentials / path.name) else None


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
    """Read the node's identity from identity.key alone, so that node.toml may be broken."""
    return Identity.from_seed(read_key(directory / IDENTITY_KEY))


def write_key(path: Path, key: bytes) -> None:
    """Create a key file that only its owner can read.

    Raises OSError, also if the file exists.
    """
    if len(key) != KEY_BYTES:
        raise ValueError(f"a key has {KEY_BYTES} bytes, not {len(key)}")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(key.hex() + "\n")
            file.flush()
            os.fsync(descriptor)
    except OSError:
        path.unlink()  # A partly written file would block the next attempt.
        raise
    sync_directory(path.parent)
