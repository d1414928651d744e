"""Exchanges the ticket of a single-use invitation for the mesh key, by asking the inviter."""

import os
import select
import socket
import time
from contextlib import ExitStack, suppress

from tallynode.config.invitation import Invitation, default_name
from tallynode.config.model import Config
from tallynode.node.support.errors import Refused
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES
from tallynode.wire.members.joining import (
    MAX_DATAGRAM_BYTES,
    NONCE_BYTES,
    Joiner,
    Rejection,
    Ticket,
    Welcome,
)

TIMEOUT_SECS = 10.0
RESEND_SECS = 0.5
MAX_ADDRESSES = 8

# The error code and the message for each reason of a Rejection.
_REJECTIONS = {
    "expired": ("invitation_expired", "this invitation has expired; ask for a new one"),
    "used": ("invitation_used", "another node has used this invitation; tell the inviter"),
    "cancelled": (
        "invitation_cancelled",
        "this invitation was made before the mesh key was rotated; ask for a new one",
    ),
    "removed": (
        "removed",
        "the mesh's owner has removed this node, and only the owner can undo that",
    ),
    "full": ("roster_full", "the inviter has no room for another member or invitation"),
    "unsaved": ("inviter_failed", "the inviter cannot write to its disk; try again later"),
}


def _refused(code: str, cause: str) -> Refused:
    return Refused(code, f"{cause}\nNothing was changed.")


def redeem(config: Config, invitation: Invitation, ticket: Ticket) -> Welcome:
    """Return the inviter's welcome, or raise Refused."""
    identity = config.identity
    name = config.name or default_name(config.directory, identity.node_id)
    secret, nonce = os.urandom(KEY_BYTES), os.urandom(NONCE_BYTES)
    try:
        joiner = Joiner(identity, name, ticket, invitation.noise_public_key, secret, nonce)
    except Malformed as error:
        raise _refused("bad_invitation", str(error)) from None
    answer = _ask(joiner, invitation)
    if isinstance(answer, Welcome):
        return answer
    if answer is not None:
        raise _refused(*_REJECTIONS[answer.reason])
    if time.time() >= ticket.expires_at:
        raise _refused(*_REJECTIONS["expired"])
    cause = (
        f"{invitation.name} does not answer at {invitation.address}; a single-use invitation "
        "works only while the inviter runs and its UDP port is open"
    )
    raise _refused("unreachable", cause)


def _ask(joiner: Joiner, invitation: Invitation) -> Welcome | Rejection | None:
    """Send the request to each of the inviter's addresses until one of them answers."""
    address = invitation.address
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        raise _refused("unreachable", f"{address} does not resolve to an address") from None
    with ExitStack() as stack:
        targets = {}
        for family, kind, _, _, target in found[:MAX_ADDRESSES]:
            with suppress(OSError):  # This host may lack one of the address families.
                targets[stack.enter_context(socket.socket(family, kind))] = target
        resend_at = time.monotonic()
        deadline = resend_at + TIMEOUT_SECS
        while (now := time.monotonic()) < deadline:
            if now >= resend_at:
                resend_at = now + RESEND_SECS
                for sock, target in targets.items():
                    with suppress(OSError):
                        sock.sendto(joiner.request, target)
            for sock in select.select(list(targets), [], [], resend_at - now)[0]:
                with suppress(OSError, Malformed):
                    return joiner.read_reply(sock.recv(MAX_DATAGRAM_BYTES, socket.MSG_DONTWAIT))
    return None
