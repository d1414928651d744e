"""What a relay that holds the mesh key can read of the traffic between two other nodes."""

from contextlib import suppress
from hashlib import blake2s

from tallynode.wire.transport import noise, packet
from tallynode.wire.transport.cipher import Cipher


def overheard(datagrams, psk, initiator, responder, responder_key):
    """Return the number of the session's packets, and the plaintext of those that can be opened."""
    routed = [
        packet.decode(datagram)
        for datagram in datagrams
        if datagram.startswith(packet.ENVELOPE_MAGIC)
    ]
    messages = {initiator: [], responder: []}
    for envelope, header, sealed in routed:
        if header.flags & packet.HANDSHAKE and envelope.destination in messages:
            messages[envelope.destination].append(sealed[packet.HEADER_BYTES :])
    seen, opened = 0, []
    for opening in messages[responder]:
        for reply in messages[initiator]:
            digest = noise._Transcript.start(psk, initiator, responder, responder_key).digest
            for part in (opening[:32], opening[32:], reply[:32], reply[32:]):
                digest = blake2s(digest + part).digest()
            for envelope, header, sealed in routed:
                keys = noise.SessionKeys.from_handshake_hash(
                    digest, initiator=envelope.destination == initiator
                )
                if header.session_id == keys.session_id:  # The handshake hash is the right one.
                    seen += 1
                    with suppress(packet.Dropped):
                        opened.append(Cipher(keys).open(header, sealed))
    return seen, opened
