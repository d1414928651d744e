"""An invitation: all that a node needs to dial another, as one word.

    tallynode1_ base32(mesh key, node id, Noise key, address, NUL, name, checksum)

Only letters, digits and an underscore, so a shell leaves it alone and a double click selects it.
"""

import base64
import hashlib
import re
import struct
from pathlib import Path

from attrs import field, frozen

from tallynode.config import values
from tallynode.config.model import HostPort

VERSION = 1
MAX_CHARACTERS = 4096

_HEAD = struct.Struct(">32sQ32s")
_CHECKSUM_BYTES = 4


@frozen
class Invitation:
    psk: bytes = field(repr=False)
    node_id: int
    noise_public_key: bytes
    address: HostPort
    name: str


def plain_name(name: str) -> str:
    """Its sender chooses it, and its taker types it into a shell. Raises ValueError."""
    if not re.fullmatch(r"(?!any$)[a-z][a-z0-9_.-]{0,31}", name, re.ASCII | re.IGNORECASE):
        raise ValueError('a name is a letter and up to 31 letters, digits or "_.-", and not "any"')
    return name


def default_name(directory: Path, node_id: int) -> str:
    try:
        return plain_name(directory.name)
    except ValueError:
        return f"node-{str(node_id)[:6]}"


def _sealed(body: bytes) -> str:
    checksum = hashlib.sha256(bytes([VERSION]) + body).digest()[:_CHECKSUM_BYTES]
    return base64.b32encode(body + checksum).decode().rstrip("=").lower()


def write(it: Invitation) -> str:
    head = _HEAD.pack(it.psk, it.node_id, it.noise_public_key)
    tail = f"{it.address}\0{it.name}".encode()
    return f"tallynode{VERSION}_{_sealed(head + tail)}"


def read(text: str) -> Invitation:
    """Raises ValueError, whose message quotes nothing of the secret."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"this has over {MAX_CHARACTERS} characters, so it is no invitation")
    # Mail wraps it, and chat puts it in quotes.
    word = re.sub(r"[\s\u200b\ufeff]", "", text).strip("\"'`<>.\u2018\u2019\u201c\u201d").lower()
    if (match := re.fullmatch(r"tallynode([0-9]{1,4})_(.*)", word)) is None:
        raise ValueError(f"this is no invitation; one begins with tallynode{VERSION}_")
    if int(match[1]) != VERSION:
        raise ValueError("this invitation is from a newer tallynode; upgrade this one")
    try:
        body = base64.b32decode(match[2].upper() + "=" * (-len(match[2]) % 8))[:-_CHECKSUM_BYTES]
    except ValueError:
        body = b""
    if len(body) <= _HEAD.size or _sealed(body) != match[2]:
        raise ValueError("this invitation is cut short or mistyped; copy all of it again")
    psk, node_id, noise_public_key = _HEAD.unpack_from(body)
    address, _, name = body[_HEAD.size :].decode(errors="replace").partition("\0")
    try:
        return Invitation(
            psk, node_id, noise_public_key, values.remote_address(address), plain_name(name)
        )
    except ValueError as error:
        raise ValueError(f"this invitation has a bad address or name: {error}") from None
