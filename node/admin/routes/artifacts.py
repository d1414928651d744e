"""The routes of the artifact store: its usage, and the upload of attachments."""

from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal import artifacts
from tallynode.journal.values import LOCAL
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.artifacts.store import ArtifactStore, Content
from tallynode.node.requester.requester import Requester
from tallynode.wire.admin import artifacts as api
from tallynode.wire.admin.artifacts import MAX_READ_BYTES
from tallynode.wire.admin.endpoint import NoFields
from tallynode.wire.artifacts import UploadProgress


async def read_range(content: Content, wanted: api.ByteRange) -> bytes:
    """Read a part of a result. A request without a length is refused rather than cut short."""
    if wanted.length is None and content.size - wanted.offset > MAX_READ_BYTES:
        advice = f"give `offset` and a `length` up to {MAX_READ_BYTES}"
        raise Problem(409, "too_large", f"the result has {content.size} bytes; {advice}")
    length = MAX_READ_BYTES if wanted.length is None else wanted.length
    return await content.read(wanted.offset, length)


def _digest(request: api.ArtifactRef) -> str:
    return request.ref.removeprefix("blob:")


def routes(
    config: Callable[[], Config], journal: Journal, store: ArtifactStore, requester: Requester
) -> Routes:
    async def usage(_: NoFields) -> api.StoreUsage:
        used = journal.read(artifacts.usage)
        transfers = [
            api.TransferView(
                str(transfer.peer),
                transfer.task_id,
                transfer.direction,
                transfer.done,
                transfer.size,
            )
            for transfer in requester.transfers
        ]
        return api.StoreUsage(used.files, used.bytes, config().artifacts.max_bytes, transfers)

    async def begin(request: api.BeginUpload) -> UploadProgress:
        return await store.begin(_digest(request), request.size)

    async def piece(request: api.UploadPiece) -> UploadProgress:
        return await store.write(LOCAL, _digest(request), request.offset, request.data)

    async def seal(request: api.ArtifactRef) -> UploadProgress:
        return await store.seal(LOCAL, _digest(request))

    return [
        Route(api.USAGE, usage, read_only_handler=usage),
        Route(api.BEGIN, begin),
        Route(api.PIECE, piece),
        Route(api.SEAL, seal),
    ]
