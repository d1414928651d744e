"""What is kept of a session, so that the link is back at once after our restart.

A sealed session is never stored: its peer is dialled again. A Net node does not dial again, and
refuses our dial for as long as it calls us, so its session goes on under a higher packet counter.
"""

from attrs import evolve
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from tallynode.journal.peers import Contact
from tallynode.journal.values import node_bytes
from tallynode.node.mesh.context import MeshContext
from tallynode.node.mesh.link.connection import Connection
from tallynode.wire.transport.noise import Keys
from tallynode.wire.trust import Trust

_KEY_CONTEXT = "tallynode stored session v1"


def _cipher(context: MeshContext) -> AESSIV:
    """A journal or its backup shows no session without both key files."""
    material = context.identity.noise_secret + context.psk
    return AESSIV(blake3(material, derive_key_context=_KEY_CONTEXT).digest(64))


def contact_of(context: MeshContext, connection: Connection) -> Contact | None:
    host, port = connection.address
    if connection.sealed:
        return None if connection.relayed else Contact(host, port, connection.credentials.noise_key)
    secret = _cipher(context).encrypt(connection.keys.digest, [node_bytes(connection.node_id)])
    trust = int(Trust.PROVED if connection.trust is Trust.PROVED else Trust.CLAIMED)
    return Contact(host, port, None, secret, connection.dialled, connection.relayed, trust)


def keys_of(context: MeshContext, node_id: int, contact: Contact) -> Keys | None:
    if contact.session is None or not context.peer_store.epoch:
        return None
    try:
        digest = _cipher(context).decrypt(contact.session, [node_bytes(node_id)])
    except InvalidTag:
        return None  # A key file has changed.
    keys = Keys.from_handshake_hash(digest, initiator=contact.dialled)
    return evolve(keys, epoch=context.peer_store.epoch)
