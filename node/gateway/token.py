"""The gateway's bearer token."""

import hmac
import logging
import os
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from tallynode.config.errors import ConfigError
from tallynode.config.files import read_text
from tallynode.config.keys import MAX_KEY_FILE_BYTES, write_key
from tallynode.wire.identity import KEY_BYTES

log = logging.getLogger(__name__)

FILE = "gateway.key"
MIN_CHARS = 32


class BearerToken:
    """The token that clients must send. Hashes are compared, so timing reveals nothing about it."""

    def __init__(self, text: str) -> None:
        self._hash = sha256(text.encode()).digest()
        # The journal files this token's tasks under the fingerprint, so its form must never change.
        self.fingerprint = sha256(b"tallynode gateway client\0" + self._hash).hexdigest()[:32]

    def accepts(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        matches = hmac.compare_digest(sha256(given.strip().encode()).digest(), self._hash)
        return matches and scheme.lower() == "bearer"


def _credential() -> Path | None:
    """Return the token's file if systemd has passed one as a credential."""
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(directory, FILE) if directory and os.path.exists(Path(directory, FILE)) else None


def load_token(directory: Path, named: Path | None) -> tuple[BearerToken, Path]:
    """Return the token and its file, which is created if absent. Raises ConfigError or OSError."""
    credential = None if named else _credential()
    path = named or credential or directory / FILE
    if not os.path.lexists(path):
        with suppress(FileExistsError):
            write_key(path, os.urandom(KEY_BYTES))
    text = read_text(path, MAX_KEY_FILE_BYTES).strip()
    if len(text) < MIN_CHARS or not re.fullmatch("[!-~]+", text):
        rule = f"one word of at least {MIN_CHARS} ASCII characters"
        raise ConfigError(path, None, f"must hold {rule}; remove it to have a new token made")
    if credential is None and path.stat().st_mode & 0o007:
        log.warning("any user can read the token in %r; run chmod 600 on it", str(path))
    return BearerToken(text), path
