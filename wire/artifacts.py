"""`tally.blob`: how a brief names artifacts, and the calls that move them."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from tallynode.wire.a2a.bodies import MAX_BRIEF_BYTES
from tallynode.wire.a2a.documents import Bounds, Brief
from tallynode.wire.json_codec import encode

SERVICE = "tally.blob"
NOT_A_BLOB = "not_a_blob"  # This code says that the `result_ref` is itself the result.

MAX_BYTES = 1 << 30
MAX_PROMPT_BYTES = 32 << 20  # A prompt is text in memory, unlike an attachment.
MAX_PIECE_BYTES = 512 << 10
MAX_NAME_BYTES = 255
MAX_INPUTS = 32  # A brief has no room to name even this many.

_REF = re.compile("blob:([0-9a-f]{64})(#prompt)?")

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Ref = Annotated[str, Meta(pattern=r"^blob:[0-9a-f]{64}\Z")]
Offset = Annotated[int, Meta(ge=0, le=MAX_BYTES)]


class Input(Struct, frozen=True):
    """One of a brief's `context_refs` that names an artifact."""

    slot: int  # The reference's index in `context_refs`.
    digest: str
    is_prompt: bool


def ref_of(digest: str) -> str:
    return f"blob:{digest}"


def digest_of(ref: str | None) -> str | None:
    match = _REF.fullmatch(ref or "")
    return match[1] if match and not match[2] else None


def inputs_of(brief: Brief) -> list[Input]:
    found = ((slot, _REF.fullmatch(ref)) for slot, ref in enumerate(brief.context_refs))
    return [Input(slot, match[1], bool(match[2])) for slot, match in found if match]


def with_prompt_as_artifact(brief: Brief) -> Brief:
    """Return the same brief with its prompt replaced by a reference to an artifact."""
    from blake3 import blake3  # Every command imports this module, and few of them need the hash.

    ref = f"blob:{blake3(brief.prompt.encode()).hexdigest()}#prompt"
    return replace(brief, prompt="", context_refs=(*brief.context_refs, ref))


def with_prompt_inline(brief: Brief, slot: int, prompt: str) -> Brief:
    refs = brief.context_refs
    return replace(brief, prompt=prompt, context_refs=refs[:slot] + refs[slot + 1 :])


def fit_brief(brief: Brief, bounds: Bounds | None) -> Brief:
    """Return the brief, with its prompt moved to an artifact if the prompt is too long."""
    room = MAX_BRIEF_BYTES if bounds is None else bounds.max_prompt_bytes
    too_long = len(brief.prompt.encode()) > room or len(encode(brief)) > MAX_BRIEF_BYTES
    return with_prompt_as_artifact(brief) if too_long and brief.prompt else brief


def same_inputs(stored: Brief, wanted: Brief) -> bool:
    """Return whether both briefs have the same prompt and attachments, inline or not."""
    if wanted.prompt and not stored.prompt:
        wanted = with_prompt_as_artifact(wanted)
    return (stored.prompt, inputs_of(stored)) == (wanted.prompt, inputs_of(wanted))


def file_name(name: str) -> str:
    """Make a requester's file name safe to use in a path, a list of lines and an argv."""
    plain = "".join(c if c.isprintable() and c != "/" else "_" for c in name[:MAX_NAME_BYTES])
    plain = plain.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return plain if plain.strip(".") else "attachment"


class Item(Struct, frozen=True):
    """One artifact that the requester wants to upload."""

    slot: Annotated[int, Meta(ge=0, le=MAX_BRIEF_BYTES)]
    digest: Digest
    size: Annotated[int, Meta(ge=0, le=2**62)]
    name: Annotated[str, Meta(max_length=MAX_NAME_BYTES)]


class _Call(Struct, frozen=True, tag_field="op", tag=str.lower):
    pass


class Stage(_Call, frozen=True):
    """Asks the provider to reserve room for a brief's inputs. The reply is a Staged."""

    brief: Brief
    items: Annotated[tuple[Item, ...], Meta(max_length=MAX_INPUTS)]


class Put(_Call, frozen=True):
    """Uploads one piece of an artifact. The reply is an UploadProgress."""

    digest: Digest
    offset: Offset
    data: Annotated[bytes, Meta(max_length=MAX_PIECE_BYTES)]


class FinishUpload(_Call, frozen=True, tag="seal"):
    """Asks the provider to verify and sync a complete artifact. The reply is an UploadProgress."""

    digest: Digest


class Get(_Call, frozen=True):
    """Reads one piece of the result of one of the caller's tasks. The reply is a Piece."""

    task_id: str
    offset: Offset
    length: Annotated[int, Meta(ge=0, le=MAX_PIECE_BYTES)]


class ResultReceived(_Call, frozen=True, tag="done"):
    """Says that the caller has a task's result, so the provider may evict it. The reply is nil."""

    task_id: str


ANY_CALL: Any = Stage | Put | FinishUpload | Get | ResultReceived


class UploadProgress(Struct, frozen=True):
    """How much of an artifact the provider has."""

    have: Offset  # Every byte before this offset has arrived.
    whole: bool


class Staged(Struct, frozen=True):
    """The progress of each item of a Stage, in the same order."""

    items: tuple[UploadProgress, ...]


class Piece(Struct, frozen=True):
    """One piece of a task's result."""

    size: Offset  # The size of the whole result.
    data: bytes


class BlobRefusal(Struct, frozen=True):
    """The body of a reply whose status is STATUS_REFUSED."""

    code: Annotated[str, Meta(pattern=r"^[a-z_]{1,32}\Z")]
    message: str
