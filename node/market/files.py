"""The files of market tasks. A small one is in its thread entry, and others are in the store."""

import unicodedata

from attrs import frozen

from tallynode.journal import artifacts
from tallynode.journal.artifacts import Artifact
from tallynode.journal.market import files, tasks
from tallynode.node.market.context import MarketContext
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin import market_views as views
from tallynode.wire.admin.market_requests import MAX_INLINE_BYTES
from tallynode.wire.artifacts import UploadProgress, digest_of

# These characters reverse the text that follows, and so can disguise a file's extension.
_DIRECTION_CONTROLS = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


@frozen
class TaskFile:
    """A file that is about to be added to a thread."""

    name: str
    content: bytes | Artifact

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.size


def _checked_name(name: str) -> str:
    if not name.strip() or name.startswith("."):
        raise Refused("bad_request", "a file's name cannot be blank, or begin with a dot")
    if "/" in name or "\\" in name:
        raise Refused("bad_request", "a file's name cannot have a slash")
    for character in name:
        is_control = unicodedata.category(character) in ("Cc", "Zl", "Zp")
        if is_control or unicodedata.bidirectional(character) in _DIRECTION_CONTROLS:
            why = f"a file's name cannot have the control character U+{ord(character):04X}"
            raise Refused("bad_request", why)
    return name


def inline(name: str, data: bytes) -> TaskFile:
    if len(data) > MAX_INLINE_BYTES:
        limit = f"the limit is {MAX_INLINE_BYTES}, unless it is uploaded and named in `files`"
        raise Refused("too_long", f"the artifact has {len(data)} bytes; {limit}")
    return TaskFile(_checked_name(name), data)


def uploaded(context: MarketContext, named: requests.Files | None) -> list[TaskFile]:
    """Find the files that a request names among those that its sender has uploaded."""
    found = []
    for file in named or ():
        stored = artifacts.find(context.db, context.uploader, digest_of(file.ref) or "")
        if stored is None or stored.state != "whole":
            raise Refused("no_artifact", f"the file {file.name!r} has not been uploaded")
        found.append(TaskFile(_checked_name(file.name), stored))
    return found


def stage(context: MarketContext, request: requests.StageFile) -> UploadProgress:
    """Reserve room for a member's file. The member then sends the pieces to `tally.blob`."""
    context.actor(request.actor)
    store, digest = context.artifact_store(), digest_of(request.ref) or ""
    return store.progress(store.claim(context.db, context.uploader, digest, request.size))


def locate(
    context: MarketContext, request: requests.Fetch
) -> tuple[views.Artifact, Artifact | None]:
    """Return the reply to `fetch`, and the stored file that the caller must read its data from."""
    task, _ = context.task(request.task, context.viewer(request.actor))
    found = tasks.thread(context.db, task.id, request.entry - 1, 1) if request.entry else []
    if not found or (entry := found[0]).artifact_name is None or entry.artifact_bytes is None:
        raise Refused("no_such_artifact", f"entry {request.entry} of this task is not an artifact")
    reply = views.Artifact(entry.artifact_name, b"", entry.artifact_bytes, entry.artifact_ref)
    offset, length = wanted_range(request)
    if request.length is None and entry.artifact_bytes - offset > length:
        advice = f"give `offset` and a `length` of up to {length}, which needs tallynode 0.2.0"
        raise Refused("too_long", f"the file has {entry.artifact_bytes} bytes; {advice}")
    if entry.artifact_ref is None:
        reply.data = tasks.artifact_piece(context.db, task.id, entry.number, offset, length)
        return reply, None
    if (stored := files.get(context.db, task.id, entry.number)) is None:
        why = "the market keeps a file only for a limited time after the end of its task"
        raise Refused("no_such_artifact", f"the file {reply.name!r} has been removed; {why}")
    return reply, stored


def wanted_range(request: requests.Fetch) -> tuple[int, int]:
    return request.offset or 0, MAX_INLINE_BYTES if request.length is None else request.length


def fetch(context: MarketContext, request: requests.Fetch) -> views.Artifact:
    """Describe a file. `MarketStore` adds the data of a file that is in the artifact store."""
    return locate(context, request)[0]
