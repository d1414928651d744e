"""Reads and writes mesh.roster, in which a node keeps its mesh's owner, members and old keys."""

from pathlib import Path

from tallynode.config.errors import ConfigError
from tallynode.config.files import replace_file
from tallynode.config.layout import ROSTER
from tallynode.wire.errors import Malformed
from tallynode.wire.members import state as rules
from tallynode.wire.members.state import MemberState
from tallynode.wire.msgpack_codec import dump

MAX_BYTES = 4 << 20


def read_state(directory: Path, key: bytes) -> MemberState:
    """Return the state of the node whose key file holds `key`. Raises ConfigError."""
    path = directory / ROSTER
    try:
        with open(path, "rb") as file:
            return rules.for_key(rules.decode(file.read(MAX_BYTES)), key)
    except FileNotFoundError:
        return MemberState(key)
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except Malformed:
        cause = "is damaged; delete it, and this node gets the roster again from another member"
    raise ConfigError(path, None, cause)


def write_state(directory: Path, state: MemberState) -> None:
    """Replace the file atomically. Raises OSError."""
    replace_file(directory / ROSTER, dump(state))
