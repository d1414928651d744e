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
from tallynode.config.layout import CONFIG, GATEWAY_KEY
from tallynode.config.sandbox import is_node_file
from tallynode.wire.identity import KEY_BYTES

log = logging.getLogger(__name__)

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
    path = Path(directory, GATEWAY_KEY) if directory else None
    return path if path and os.path.exists(path) else None


def _hide_from_tasks(directory: Path, path: Path) -> None:
    """Link to a token's file from the node's directory, under a name that the sandbox hides.

    The sandbox hides the target of such a link too. The config does not name a gateway's token,
    and a task that could read the token could buy with the node's money.
    """
    node, target = directory.resolve(), path.resolve()
    if target.parent == node and is_node_file(target.name, CONFIG):
        return
    if target.is_relative_to(node):  # A relative link stays right when the directory is moved.
        target = target.relative_to(node)
    try:
        with suppress(FileExistsError):
            (node / f"{GATEWAY_KEY}.{sha256(bytes(target)).hexdigest()[:16]}").symlink_to(target)
    except OSError as error:
        why = "cannot make a link in %r, so this node's tasks may be able to read %r: %s"
        log.warning(why, str(node), str(path), error.strerror)


def load_token(directory: Path, named: Path | None) -> tuple[BearerToken, Path]:
    """Return the token and its file, which is created if absent. Raises ConfigError or OSError."""
    credential = None if named else _credential()
    path = named or credential or directory / GATEWAY_KEY
    if not os.path.lexists(path):
        with suppress(FileExistsError):
            write_key(path, os.urandom(KEY_BYTES))
    text = read_text(path, MAX_KEY_FILE_BYTES).strip()
    if len(text) < MIN_CHARS or not re.fullmatch("[!-~]+", text):
        rule = f"one word of at least {MIN_CHARS} ASCII characters"
        raise ConfigError(path, None, f"must hold {rule}; remove it to have a new token made")
    if credential is None and path.stat().st_mode & 0o007:
        log.warning("any user can read the token in %r; run chmod 600 on it", str(path))
    if named:
        _hide_from_tasks(directory, path)
    return BearerToken(text), path
