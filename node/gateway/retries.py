"""Which messages are one and the same, and so one purchase. Pure.

Only what the client sent can tell them apart: the gateway's skills may change between two attempts.
"""

from blake3 import blake3
from msgspec.structs import replace

from tallynode.node.cli.format import Record
from tallynode.node.gateway.protocol import Message
from tallynode.wire import json_codec


def digest_of(message: Message) -> str:
    """Without any `metadata`, where clients put a trace id for each attempt."""
    parts = [replace(it, metadata=None) for it in message.parts]
    return blake3(json_codec.canonical((parts, message.reference_task_ids))).hexdigest()


def key_of(*names: str) -> str:
    """The id of an order, and of the task that it begins. It must never change."""
    return "a2a-" + blake3(json_codec.encode(names)).hexdigest(16)


def keys_of(message: Message, skill: str) -> list[str]:
    """A message has the first of these that no other message took before it."""
    place = (message.task_id,) if message.task_id else (message.context_id, skill)
    names = message.message_id, digest_of(message)
    return [key_of(names[0]), key_of(*names), key_of(*names, *place)]


def repeats(message: Message, named_skill: str | None, turn: Record) -> bool:
    """For a turn with its id. A retry may add the ids that it has learnt, or leave a name out."""
    return (
        turn["digest"] == digest_of(message)
        and (message.task_id == turn["task"] if message.task_id else turn["number"] == 0)
        and message.context_id in ("", turn["context"])
        and (bool(message.task_id) or named_skill in (None, turn["skill"]))
    )
