"""Skills, and how a message becomes a service's prompt and attachments. This module does no I/O."""

import re
from collections.abc import Sequence

from attrs import frozen
from msgspec import UNSET

from tallynode.node.gateway.protocol import Code, Message, MessagePart, RpcError
from tallynode.wire import json_codec
from tallynode.wire.artifacts import MAX_NAME_BYTES


@frozen
class Skill:
    """A service on the mesh that the gateway offers to A2A clients."""

    id: str
    peer: str
    service: str
    structured: bool = False  # The service reads and writes A2A's objects as JSON.


def parse_skill(text: str, structured: bool) -> Skill:
    """Read PEER/SERVICE or ID=PEER/SERVICE. Raises ValueError."""
    if (match := re.fullmatch("(?:([^=/]+)=)?([^=/]+)/(.+)", text.strip())) is None:
        raise ValueError(f"{text!r} is not PEER/SERVICE or ID=PEER/SERVICE")
    name = match[1] or match[3]
    if not re.fullmatch("[A-Za-z0-9][-A-Za-z0-9_.]{0,127}", name):
        rule = "letters, digits, `-`, `_` and `.`"
        raise ValueError(f"{name!r} cannot be a skill's id; write ID=PEER/SERVICE, with {rule}")
    return Skill(name, match[2], match[3], structured)


def _is_attachment(part: MessagePart) -> bool:
    kind = part.media_type.partition(";")[0].strip().lower()
    return part.raw is not None and not (kind.startswith("text/") or kind == "application/json")


def _text(part: MessagePart) -> str:
    if part.text is not None:
        return part.text
    if part.data is not UNSET:
        return json_codec.canonical(part.data).decode()
    if part.raw is None:
        why = "this skill fetches no URL; send the file itself, as `raw`"
    else:
        try:
            return part.raw.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            why = f"the file {part.filename!r} is not UTF-8 at byte {error.start}"
    raise RpcError(Code.CONTENT_TYPE_NOT_SUPPORTED, why)


def prompt_of(message: Message, history: Sequence[Message], structured: bool) -> str:
    """Return the service's prompt. Raises RpcError for a part that the service cannot be given."""
    if structured:
        return json_codec.canonical({"message": message, "history": history}).decode()
    return "\n".join(_text(part) for part in message.parts if not _is_attachment(part))


def files_of(message: Message, structured: bool) -> list[tuple[bytes, str]]:
    """Return the content and name of each part that the prompt does not hold."""
    parts = [] if structured else filter(_is_attachment, message.parts)
    return [(part.raw or b"", part.filename[:MAX_NAME_BYTES]) for part in parts]
