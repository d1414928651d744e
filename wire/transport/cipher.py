"""Encrypts and decrypts the packets of one session."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from tallynode.wire.transport.noise import SessionKeys
from tallynode.wire.transport.packet import HEADER_BYTES, Dropped, Header, encode_header
from tallynode.wire.transport.replay import ReplayWindow


def _associated_data(packet: bytes) -> bytes:
    """Return the header without its nonce, and with a zero hop count, which relays change."""
    return b"".join((packet[:6], b"\0", packet[7:12], packet[24:HEADER_BYTES]))


class Cipher:
    """A session's AEAD keys, its send counter and its replay window."""

    def __init__(self, keys: SessionKeys) -> None:
        self._session_id = keys.session_id
        self._prefix = (keys.session_id ^ keys.session_id >> 32) & 0xFFFF_FFFF
        self._encrypt = ChaCha20Poly1305(keys.send).encrypt
        self._decrypt = ChaCha20Poly1305(keys.receive).decrypt
        # A resumed session starts above every counter that an earlier run can have used.
        self._counter = keys.epoch << 32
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
