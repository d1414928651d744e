"""Sealing and opening the packets of one session."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from tallynode.wire.transport.noise import Keys
from tallynode.wire.transport.packet import HEADER_BYTES, Dropped, Header, encode_header
from tallynode.wire.transport.replay import ReplayWindow


def _associated_data(packet: bytes) -> bytes:
    """The header without its nonce, and with the hop count zeroed, since relays change that."""
    return b"".join((packet[:6], b"\0", packet[7:12], packet[24:HEADER_BYTES]))


class Cipher:
    def __init__(self, keys: Keys) -> None:
        self._session_id = keys.session_id
        self._prefix = (keys.session_id ^ keys.session_id >> 32) & 0xFFFF_FFFF
        self._encrypt = ChaCha20Poly1305(keys.send).encrypt
        self._decrypt = ChaCha20Poly1305(keys.receive).decrypt
        self._counter = keys.epoch << 32  # Above any that an earlier run can have used.
        self.window = ReplayWindow()

    def seal(
        self,
        flags: int,
        subprotocol: int,
        channel: int,
        stream_id: int,
        sequence: int,
        origin: int,
        payload: bytes,
        event_count: int,
    ) -> bytes:
        header = encode_header(
            flags,
            subprotocol,
            channel,
            self._prefix,
            self._counter,
            self._session_id,
            stream_id,
            sequence,
            origin,
            len(payload),
            event_count,
        )
        self._counter += 1
        return header + self._encrypt(header[12:24], payload, _associated_data(header))

    def open(self, header: Header, packet: bytes) -> bytes:
        try:
            payload = self._decrypt(packet[12:24], packet[HEADER_BYTES:], _associated_data(packet))
        except InvalidTag:
            raise Dropped("dropped_bad_tag") from None
        if not self.window.accept(header.counter):
            raise Dropped("dropped_replay")
        return payload
