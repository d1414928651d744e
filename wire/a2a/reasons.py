"""Refusals that have nothing to do with money, in Net's exact words.

A requester has only these words from which to tell whether trying again can help.
"""

import unicodedata

from tallynode.wire.a2a.bodies import MAX_BRIEF_BYTES
from tallynode.wire.a2a.documents import Bounds, Brief
from tallynode.wire.json_codec import encode

MAX_REASON_BYTES = 256  # Fixed by Net.

# Chosen by us, so that a reservation, which repeats the id beside the price, fits in one reply.
# The limit counts JSON's escapes.
MAX_TASK_ID_BYTES = 512
MARKET_PREFIX = "market:"

AT_CAPACITY = "this service is at capacity; retry once an in-flight task finishes"
RELEASED = "the reservation was released without launching"
INVALID_INPUT = "invalid input: "  # This begins the refusal of a typed service. Net has none.
_RETRYABLE = (AT_CAPACITY, RELEASED, "this task is already admitted as ", "admission journal ")
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t", "\0": "\\0"}


def _escape(char: str) -> str:
    if char in _ESCAPES:
        return _ESCAPES[char]
    if char.isprintable() and unicodedata.category(char) not in ("Mn", "Me"):
        return char
    return f"\\u{{{ord(char):x}}}"


def _quoted(text: str) -> str:
    """Quote a string as Rust's debug format does, which is what Net's messages use."""
    return '"' + "".join(map(_escape, text)) + '"'


def shorten(text: str, limit: int = MAX_REASON_BYTES) -> str:
    data = text.encode()
    if len(data) <= limit:
        return text
    kept = data[:limit].decode(errors="ignore")
    return f"{kept}… [{len(data) - len(kept.encode())} more bytes dropped]"


def undecodable(cause: object) -> str:
    return f"a2a decode error: {cause}"


def invalid_input(cause: str) -> str:
    return INVALID_INPUT + cause


def no_service(name: str | None) -> str:
    return f"no service named {_quoted(name or '')} is served here"


def stale_revision(got: str | None, current: str) -> str:
    asked, served = _quoted(got or ""), _quoted(current)
    return f"service revision {asked} is retired; this executor serves {served}"


def id_reused(task_id: str) -> str:
    return (
        f"task id {_quoted(task_id)} already names a different brief for this submitter; "
        "re-submitting an id is idempotent only for an identical brief"
    )


def retired(task_id: str) -> str:
    return f"task {_quoted(task_id)} already ran and its result has been retired"


def out_of_bounds(brief: Brief, bounds: Bounds) -> str | None:
    longest_tag = max((len(tag.encode()) for tag in brief.tags), default=0)
    for name, size, limit in (
        ("prompt_bytes", len(brief.prompt.encode()), bounds.max_prompt_bytes),
        ("context_refs", len(brief.context_refs), bounds.max_context_refs),
        ("tags", len(brief.tags), bounds.max_tags),
        ("tag_bytes", longest_tag, bounds.max_tag_bytes),
    ):
        if size > limit:
            return f"brief exceeds the offered limit for {name}: at most {limit}"
    return None


def invalid_brief(brief: Brief) -> str | None:
    """Return why no service could accept this brief, whatever its bounds, or None."""
    id_bytes = len(encode(brief.task_id)) - len('""')
    if not 0 < id_bytes <= MAX_TASK_ID_BYTES or "\0" in brief.task_id:
        return f"a task id has 1 to {MAX_TASK_ID_BYTES} bytes as JSON, none of them NUL"
    if brief.task_id.startswith(MARKET_PREFIX):
        return f"task ids that begin with {_quoted(MARKET_PREFIX)} are reserved"
    if (size := len(encode(brief))) > MAX_BRIEF_BYTES:
        return f"the brief is {size} bytes as JSON, over the wire's limit of {MAX_BRIEF_BYTES}"
    return None


def is_retryable(reason: str) -> bool:
    """Return whether the same request may succeed later, with nothing changed."""
    return reason.startswith(_RETRYABLE)
