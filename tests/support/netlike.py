"""A mesh that links as a Net node does, for tests that need a Net peer on the in-memory network.

It never offers or accepts a sealed session, announces neither the sealing tag nor a Noise key, and
gives an identity proof only when a test calls `Connection.start_proof`. The tests in tests/interop
check the same paths against the real Net wheel.
"""

import json
import math

from tallynode.node.mesh.announcer import Announcer
from tallynode.node.mesh.link.connection import Connection
from tallynode.node.mesh.link.dialer import Dialer
from tallynode.node.mesh.link.link import Link
from tallynode.node.mesh.link.links import Links
from tallynode.node.mesh.mesh import Mesh
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.transport import announcement, noise
from tallynode.wire.transport.packet import encode_handshake


class NetLikeMesh(Mesh):
    """Each part is built as usual, and then changed to the subclass below."""

    def __init__(self, *, peers, **options):
        super().__init__(peers=[], **options)
        self._context.announcer.__class__ = _Announcer
        self._links.__class__ = _Links
        self.set_peers(peers)


def mesh_class(seals):
    return Mesh if seals else NetLikeMesh


class _Announcer(Announcer):
    def _sign(self):
        usual = json.loads(super()._sign())
        capabilities = usual["capabilities"]
        return announcement.encode(
            self._identity,
            usual["version"],
            usual["timestamp_ns"],
            set(capabilities["tags"]) - {announcement.SEALS_TAG},
            capabilities["metadata"],
            reflex_addr=usual.get("reflex_addr"),
        )


class _Links(Links):
    def get_or_create(self, node_id):
        link = super().get_or_create(node_id)
        link.__class__, link.dialer.__class__ = _Link, _Dialer
        return link

    def _read_opening(self, opening, envelope, hint):
        usual_size = noise.ROUTED_OPENING_BYTES if envelope else noise.EMPTY_MESSAGE_BYTES
        if len(opening) not in (usual_size, noise.SEALED_OPENING_BYTES):
            raise Malformed("this is not an opening")
        context, senders = self._context, [envelope.source] if envelope else self._configured
        secret = context.random(KEY_BYTES)
        return noise.respond(context.identity, context.psk, opening, senders, secret)


class _Link(Link):
    def _must_be_sealed(self, now):
        return False

    def add(self, *arguments, **options):
        connection = super().add(*arguments, **options)
        connection.__class__ = _Connection
        return connection


class _Dialer(Dialer):
    def _open_handshake(self, noise_key, psk, routed):
        context = self._context
        ids, secret = (context.identity.node_id, self._node_id), context.random(KEY_BYTES)
        initiator = noise.Initiator(*ids, noise_key, psk, secret, routed=routed)
        return initiator, encode_handshake(initiator.opening, ids if routed else None)


class _Connection(Connection):
    def confirm(self, now):
        super().confirm(now)
        self.credentials.proofs_left, self._prove_at = 0, math.inf
