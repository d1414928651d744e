"""Recognizes a message that a client sends again, so that the message is bought only once.

Messages are compared only by what the client sent, because the gateway's skills may change between
two attempts. This module does no I/O.
"""

from blake3 import blake3
from msgspec.structs import replace

from tallynode.node.gateway.protocol import Message
from tallynode.wire import json_codec
from tallynode.wire.admin.conversations import TurnView


def digest_of(message: Message) -> str:
    """Hash a message's content. `metadata` is left out, as clients put a new trace id there."""
    parts = [replace(part, metadata=None) for part in message.parts]
    return blake3(json_codec.canonical((parts, message.reference_task_ids))).hexdigest()


def key_of(*names: str) -> str:
    """Derive a turn's key, which is its order's task id and, for a first turn, the A2A task's id.

    Keys are stored in the journal, so this derivation must never change.
    """
    return "a2a-" + blake3(json_codec.encode(names)).hexdigest(16)


def keys_of(message: Message, skill: str) -> list[str]:
    """List a message's possible keys. It gets the first one that no different message has taken."""
    scope = (message.task_id,) if message.task_id else (message.context_id, skill)
    names = message.message_id, digest_of(message)
    return [key_of(names[0]), key_of(*names), key_of(*names, *scope)]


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
