"""Channel subscriptions. Net answers only a caller that has subscribed to the reply channel."""

import struct

from attrs import frozen

from tallynode.wire.errors import Malformed

# All fixed by Net.
ACCEPTED = 0
UNAUTHORIZED = 1  # The subscriber's announcement is missing.
UNKNOWN_CHANNEL = 2

_SUBSCRIBE, _UNSUBSCRIBE, _ACK = range(3)
_NAMED = struct.Struct("<BQB")
_ACK_LAYOUT = struct.Struct("<BQBB")
_NO_TOKEN = bytes(2)


@frozen
class Subscribe:
    """A request to receive a channel's frames."""

    nonce: int
    channel: str

    def encode(self) -> bytes:
        name = self.channel.encode()
        return _NAMED.pack(_SUBSCRIBE, self.nonce, len(name)) + name + _NO_TOKEN


@frozen
class Unsubscribe:
    """A request to stop receiving a channel's frames."""

    nonce: int
    channel: str


@frozen
class SubscriptionAck:
    """The answer to the Subscribe or Unsubscribe that has the same nonce."""

    nonce: int
    accepted: bool
    reason: int

    def encode(self) -> bytes:
        return _ACK_LAYOUT.pack(_ACK, self.nonce, self.accepted, self.reason)


def decode(event: bytes) -> Subscribe | Unsubscribe | SubscriptionAck:
    try:
        kind, nonce, length = _NAMED.unpack_from(event)
        if kind == _ACK:
            _, _, accepted, reason = _ACK_LAYOUT.unpack(event)
            if accepted <= 1:
                return SubscriptionAck(nonce, bool(accepted), reason)
        end = _NAMED.size + length
        channel = event[_NAMED.size : end].decode()
        if kind == _UNSUBSCRIBE and end == len(event):
            return Unsubscribe(nonce, channel)
        if kind == _SUBSCRIBE:
            end += 2 + struct.unpack_from("<H", event, end)[0]  # Skip the access token.
            if end < len(event):
                end += 1 + event[end]  # Skip the queue group.
            if end == len(event):
                return Subscribe(nonce, channel)
    except (struct.error, UnicodeError):
        pass
    raise Malformed("not a membership message")
