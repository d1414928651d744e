"""Decides which mesh keys a node uses with which peers, and which sessions the node keeps."""

from collections.abc import Mapping
from functools import cached_property

from attrs import Factory, field, frozen

from tallynode.wire.transport.packet import routing_id


@frozen
class Keyring:
    """The mesh key, the old keys, and the nodes that may or may not use them."""

    key: bytes = field(repr=False)
    old_keys: tuple[bytes, ...] = field(default=(), repr=False)  # The newest comes first.
    members: Mapping[int, bytes | None] = Factory(dict)  # Each one's public key, if that is known.
    removed: frozenset[int] = frozenset()

    def allows(self, node_id: int, key: bytes, *, sealed: bool, entity: bytes | None) -> bool:
        """Return whether a session whose handshake used `key` may exist.

        Any key but the current one needs a member on a sealed session. The peer must then sign with
        its identity key before the session carries anything, so an old key alone is worth nothing.
        `entity` is None until the peer has signed.
        """
        if node_id in self.removed:
            return False
        if entity is not None and self.members.get(node_id) not in (None, entity):
            return False  # Another public key has the same node id, which is only 64 bits.
        return key == self.key or (sealed and node_id in self.members)

    @cached_property
    def _routing_ids(self) -> frozenset[int]:
        return frozenset(map(routing_id, self.members))

    def old_keys_for(self, sender: int) -> tuple[bytes, ...]:
        """Return the old keys with which to read an opening from this routing id."""
        return self.old_keys if sender in self._routing_ids else ()

    def keys_to_dial(self, node_id: int, chance: int | None) -> tuple[bytes, ...]:
        """Return the keys with which to dial. `chance` is a random byte, or None for a first dial.

        A member that does not answer may have missed a rotation, so a retry also uses one old key.
        Half of the time that is the newest old key.
        """
        if node_id in self.removed:
            return ()
        if chance is None or not self.old_keys or node_id not in self.members:
            return (self.key,)
        return self.key, self.old_keys[chance % len(self.old_keys) if chance >= 128 else 0]
