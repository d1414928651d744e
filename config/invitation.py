"""Encodes and decodes an invitation: everything that a node needs to dial another, as one word.

    tallynode1_ base32(mesh key, node id, Noise key, address, NUL, name, checksum)
    tallynode2_ base32(ticket, node id, Noise key, address, NUL, name, checksum)

The second form is a single-use invitation, whose ticket the inviter exchanges for the mesh key.

The word has only letters, digits and an underscore, so that it needs no quotes in a shell and a
double click selects all of it.
"""

import base64
import hashlib
import re
import struct
from pathlib import Path

from attrs import field, frozen

from tallynode.config import addresses
from tallynode.config.model import HostPort
from tallynode.wire.members.joining import TICKET_BYTES, Ticket
from tallynode.wire.members.roster import fingerprint

MAX_CHARACTERS = 4096

_WITH_KEY, _WITH_TICKET = 1, 2
_HEADS = {
    _WITH_KEY: struct.Struct(">32sQ32s"),
    _WITH_TICKET: struct.Struct(f">{TICKET_BYTES}sQ32s"),
}
_CHECKSUM_BYTES = 4


@frozen
class Invitation:
    """The mesh key or a ticket, and the identity, address and name of the node that invites."""

    secret: bytes | Ticket = field(repr=False)
    node_id: int
    noise_public_key: bytes
    address: HostPort
    name: str

    def is_for(self, mesh_key: bytes) -> bool:
        if isinstance(self.secret, Ticket):
            return self.secret.key_fingerprint == fingerprint(mesh_key)
        return self.secret == mesh_key


def plain_name(name: str) -> str:
    """Check the name in an invitation, and raise ValueError if it is not plain.

    The sender chooses the name and the recipient types it into a shell, so few characters are safe.
    """
    if not re.fullmatch(r"(?!any$)[a-z][a-z0-9_.-]{0,31}", name, re.ASCII | re.IGNORECASE):
        raise ValueError('a name is a letter and up to 31 letters, digits or "_.-", and not "any"')
    return name


def default_name(directory: Path, node_id: int) -> str:
    try:
        return plain_name(directory.name)
    except ValueError:
        return f"node-{str(node_id)[:6]}"


def _encode_with_checksum(version: int, body: bytes) -> str:
    checksum = hashlib.sha256(bytes([version]) + body).digest()[:_CHECKSUM_BYTES]
    return base64.b32encode(body + checksum).decode().rstrip("=").lower()


def write(invitation: Invitation) -> str:
    secret, version = invitation.secret, _WITH_KEY
    if isinstance(secret, Ticket):
        secret, version = secret.encode(), _WITH_TICKET
    head = _HEADS[version].pack(secret, invitation.node_id, invitation.noise_public_key)
    tail = f"{invitation.address}\0{invitation.name}".encode()
    return f"tallynode{version}_{_encode_with_checksum(version, head + tail)}"


def read(text: str) -> Invitation:
    """Decode an invitation. Raises ValueError, whose message never quotes the secret text."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"this has over {MAX_CHARACTERS} characters, so it is not an invitation")
    # Mail programs wrap a long word, and people put quotes around it in a chat.
    word = re.sub(r"[\s\u200b\ufeff]", "", text).strip("\"'`<>.\u2018\u2019\u201c\u201d").lower()
    if (match := re.fullmatch(r"tallynode([0-9]{1,4})_(.*)", word)) is None:
        raise ValueError(
            "this is not an invitation; an invitation begins with tallynode1_ or tallynode2_"
        )
    version = int(match[1])
    if (head := _HEADS.get(version)) is None:
        raise ValueError("this invitation is from a newer tallynode; upgrade this one")
    try:
        body = base64.b32decode(match[2].upper() + "=" * (-len(match[2]) % 8))[:-_CHECKSUM_BYTES]
    except ValueError:
        body = b""
    if len(body) <= head.size or _encode_with_checksum(version, body) != match[2]:
        raise ValueError("this invitation is cut short or mistyped; copy all of it again")
    secret, node_id, noise_public_key = head.unpack_from(body)
    if version == _WITH_TICKET:
        secret = Ticket.decode(secret)
    address, _, name = body[head.size :].decode(errors="replace").partition("\0")
    try:
        return Invitation(
            secret, node_id, noise_public_key, addresses.remote_address(address), plain_name(name)
        )
    except ValueError as error:
        raise ValueError(f"this invitation has a bad address or name: {error}") from None
