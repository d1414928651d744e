"""Moves the files of a posted form into the artifact store."""

from collections.abc import Sequence
from functools import partial

from blake3 import blake3

from tallynode.journal.values import LOCAL
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.console.context import PageRequest
from tallynode.node.console.forms import Upload
from tallynode.wire.artifacts import ref_of

_PIECE_BYTES = 1 << 20


def _digest(upload: Upload) -> str:
    upload.file.seek(0)
    hasher = blake3()
    while piece := upload.file.read(_PIECE_BYTES):
        hasher.update(piece)
    upload.file.seek(0)
    return hasher.hexdigest()


async def _store(store: ArtifactStore, upload: Upload) -> str:
    digest = await store.on_disk(partial(_digest, upload), long=True)
    if not (await store.begin(digest, upload.size)).whole:
        for offset in range(0, upload.size, _PIECE_BYTES):
            piece = await store.on_disk(partial(upload.file.read, _PIECE_BYTES))
            await store.write(LOCAL, digest, offset, piece)
        await store.seal(LOCAL, digest)
    return ref_of(digest)


async def store_uploads(request: PageRequest, uploads: Sequence[Upload]) -> list[tuple[str, str]]:
    """Store each file as an artifact of this node's own, and return its reference and its name."""
    return [(await _store(request.backend.artifacts, upload), upload.name) for upload in uploads]
