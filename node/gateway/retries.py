"""Recognizes a message that a client sends again, so that the message is bought only once.

Messages are compared only by what the client sent, because the gateway's skills may change between
two attempts. This module does no I/O.
"""

from blake3 import blake3
from msgspec.structs import replace

from tallynode.node.gateway.protocol import Message
from tallynode.wire import json_codec
from tallynode.wire.admin.conversations import KEY_PREFIX, TurnView


def digest_of(message: Message) -> str:
    """Hash a message's content. `metadata` is left out, as clients put a new trace id there."""
    parts = [replace(part, metadata=None) for part in message.parts]
    return blake3(json_codec.canonical((parts, message.reference_task_ids))).hexdigest()


def key_of(*names: str) -> str:
    """Derive a turn's key, which is its order's task id and, for a first turn, the A2A task's id.

    Keys are stored in the journal, so this derivation must never change.
    """
    return KEY_PREFIX + blake3(json_codec.encode(names)).hexdigest(16)


def keys_of(message: Message, skill: str, client: str) -> dict[str, str]:
    """List a message's possible keys. It gets the first one that no different message has taken.

    Each key depends on the client, so that two clients can use the same message id. Its value is
    the key that version 0.1.0 derived in its place, under which the message may be stored already.
    """
    scope = (message.task_id,) if message.task_id else (message.context_id, skill)
    names = message.message_id, digest_of(message)
    candidates = names[:1], names, (*names, *scope)
    return {key_of(client, *each): key_of(*each) for each in candidates}


def repeats(message: Message, named_skill: str | None, turn: TurnView) -> bool:
    """Return whether `message` is a retry of `turn`, which has one of the message's keys.

    A retry may add the context id that the client has since learned, or leave the skill out.
    """
    return (
        turn.digest == digest_of(message)
        and (message.task_id == turn.task if message.task_id else turn.number == 0)
        and message.context_id in ("", turn.context)
        and (bool(message.task_id) or named_skill in (None, turn.skill))
    )
