"""The roster: the list of a mesh's members and keys, signed by the mesh's owner.

A roster holds the mesh key, so a roster is a secret. Because the key and the members are signed
together, a node that passes a key on always knows who may have that key.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Annotated, Self

from blake3 import blake3
from msgspec import Meta, Struct
from msgspec.structs import replace

from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, Identity, node_id_of, verify
from tallynode.wire.msgpack_codec import dump, load

SERVICE = "tally.roster"

MAX_MEMBERS = 2048
MAX_REMOVED = 2048  # Beyond this number the oldest entry is forgotten. That node has no key either.
MAX_OLD_KEYS = 32  # A member that has missed more rotations than this needs a new invitation.
FINGERPRINT_BYTES = 8

_DOMAIN = b"tally.roster.v1\0"  # No other message that the identity key signs has this prefix.
_KEY_CONTEXT = "tallynode mesh key v1"
_FINGERPRINT_CONTEXT = "tallynode mesh key fingerprint v1"

Key = Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Unsigned = Annotated[int, Meta(ge=0)]
Name = Annotated[str, Meta(max_length=64)]


class RosterFull(Exception):
    """The roster has MAX_MEMBERS members, and cannot take another."""


def fingerprint(key: bytes) -> bytes:
    """Return a short value that tells mesh keys apart, and reveals nothing of the key."""
    return blake3(key, derive_key_context=_FINGERPRINT_CONTEXT).digest(FINGERPRINT_BYTES)


class MeshKey(Struct, frozen=True, array_like=True):
    """A mesh key, with the proof of who made the key.

    The key is a hash of its maker's public key and a random salt, so the key is a commitment to its
    maker. A key that came from elsewhere, such as from Net, has no salt and proves nothing.
    """

    key: Key
    salt: Key | None = None

    @classmethod
    def make(cls, owner: bytes, salt: bytes) -> Self:
        return cls(blake3(owner + salt, derive_key_context=_KEY_CONTEXT).digest(), salt)

    def was_made_by(self, owner: bytes) -> bool:
        return self.salt is not None and self == self.make(owner, self.salt)

    def __repr__(self) -> str:
        return f"MeshKey({fingerprint(self.key).hex()})"


class Member(Struct, frozen=True, array_like=True):
    """A node on the roster. `entity` is its public key, if the owner knew that key."""

    node_id: Unsigned
    name: Name | None = None
    entity: Key | None = None


class Roster(Struct, frozen=True):
    """One version of a mesh's membership. Each change has a higher `serial`."""

    owner: Key
    serial: Unsigned
    # The current key comes first, and is followed by the old keys from the newest to the oldest.
    keys: Annotated[tuple[MeshKey, ...], Meta(min_length=1, max_length=1 + MAX_OLD_KEYS)]
    members: Annotated[tuple[Member, ...], Meta(max_length=MAX_MEMBERS)] = ()
    removed: Annotated[tuple[Member, ...], Meta(max_length=MAX_REMOVED)] = ()

    @property
    def owner_id(self) -> int:
        return node_id_of(self.owner)

    def find_key(self, key: bytes) -> MeshKey | None:
        return next((each for each in self.keys if each.key == key), None)

    def with_member(self, member: Member) -> Self:
        """Add or update a member, who may have been removed before. Raises RosterFull."""
        members = {each.node_id: each for each in self.members} | {member.node_id: member}
        if len(members) > MAX_MEMBERS:
            raise RosterFull
        removed = tuple(each for each in self.removed if each.node_id != member.node_id)
        return replace(self, members=tuple(members.values()), removed=removed)

    def rotated(self, salt: bytes, removing: Collection[Member] = ()) -> Self:
        """Make a new key. A removal always needs one, since the removed node keeps the old key."""
        ids = {member.node_id for member in removing}
        return replace(
            self,
            keys=(MeshKey.make(self.owner, salt), *self.keys[:MAX_OLD_KEYS]),
            members=tuple(member for member in self.members if member.node_id not in ids),
            removed=(*self.removed, *removing)[-MAX_REMOVED:],
        )


class SignedRoster(Struct, frozen=True, dict=True):
    """A roster as it is stored and sent: the bytes that the owner signed, and the signature."""

    body: bytes
    signature: bytes

    @classmethod
    def sign(cls, owner: Identity, roster: Roster) -> Self:
        body = dump(roster)
        return cls(body, owner.sign(_DOMAIN + body))

    @cached_property
    def roster(self) -> Roster:
        """The roster. Raises Malformed unless the owner that the roster names has signed it."""
        roster = load(self.body, Roster)
        if not verify(roster.owner, _DOMAIN + self.body, self.signature):
            raise Malformed("a roster is not signed by the owner that it names")
        return roster

    def __repr__(self) -> str:
        return f"SignedRoster({len(self.body)} bytes)"


class Version(Struct, frozen=True):
    """What a node holds. This is the request of `tally.roster`, and is no secret."""

    owner: Unsigned | None  # The node id of the owner that the node obeys.
    serial: Unsigned  # The serial of that owner's roster, or 0 if the node has none.
    key: Annotated[bytes, Meta(max_length=FINGERPRINT_BYTES)]  # The fingerprint of the mesh key.

    def is_behind(self, other: "Version") -> bool:
        return self.owner in (None, other.owner) and self.serial < other.serial


class RosterReply(Struct, frozen=True):
    """The response of `tally.roster`. Only a member that is behind is sent the roster."""

    version: Version
    roster: SignedRoster | None = None
