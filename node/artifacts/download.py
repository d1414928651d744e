"""Downloads the content of a `blob:` result, and verifies the content against its hash."""

from contextlib import suppress
from functools import partial
from types import NoneType

import trio
from attrs import Factory, define

from tallynode.journal.artifacts import Artifact
from tallynode.journal.orders import Key, Order
from tallynode.journal.values import LOCAL
from tallynode.node.artifacts.store import ArtifactStore, Content
from tallynode.node.artifacts.transfer import BlobClient, BlobTransfer, retry_transfer
from tallynode.node.support.errors import Refused
from tallynode.wire.artifacts import NOT_A_BLOB, SERVICE, Get, Piece, ResultReceived, digest_of
from tallynode.wire.trust import Trust

ACKNOWLEDGE_TIMEOUT_SECS = 2.0


@define
class _Fetch:
    """A fetch in progress. Others that want the same artifact wait for its end."""

    key: Key
    ended: trio.Event = Factory(trio.Event)
    error: Refused | None = None


class Downloader:
    """Gets the results of orders, and keeps those that are artifacts in the local store."""

    def __init__(self, store: ArtifactStore, client: BlobClient) -> None:
        self._store = store
        self._client = client
        self._fetching: dict[str, _Fetch] = {}  # By digest.

    async def fetch(self, order: Order, *, recheck: bool = False) -> Content:
        """Return the result of a completed order, whether inline or an artifact. Raises Refused.

        With `recheck`, a copy that came earlier is hashed again, and replaced if it is damaged.
        """
        ref = order.state.result_ref if order.state and order.state.state == "completed" else None
        if ref is None:
            state = order.state.state if order.state else order.phase
            raise Refused("no_output", f"an order that is {state} has no result")
        if (digest := digest_of(ref)) is None or order.download == "text":
            return Content.of(ref.encode())
        while (other := self._fetching.get(digest)) is not None:
            await other.ended.wait()  # The other download's timeout bounds this wait.
            if other.key == order.key and other.error is not None:
                raise Refused(other.error.code, str(other.error))
        fetch = self._fetching[digest] = _Fetch(order.key)
        try:
            found = await self._find_or_download(order, digest, recheck)
        except Refused as error:
            fetch.error = error
            raise
        finally:
            self._fetching.pop(digest).ended.set()
        return Content.of(ref.encode()) if found is None else self._store.content(found)

    async def acknowledge(self, order: Order) -> None:
        """Tell the provider that we have the result, which frees our quota at the provider.

        The provider may then retire the result, so the order must already record our copy as kept.
        If this call is lost, the result counts against our quota until the provider retires it.
        """
        peer, task_id = order.key
        if self._client.mesh.announces(peer, SERVICE):
            with suppress(Refused):
                call = ResultReceived(task_id)
                await self._client.call(peer, call, NoneType, ACKNOWLEDGE_TIMEOUT_SECS)

    async def _find_or_download(self, order: Order, digest: str, recheck: bool) -> Artifact | None:
        mesh, is_kept = self._client.mesh, order.download == "kept"
        is_artifact = is_kept or mesh.proven(order.provider) is Trust.SEALED
        found = self._whole(digest) if is_artifact else None
        if found is None or (recheck and not await self._store.is_intact(found)):
            if order.web is not None:
                raise Refused("no_result", "the result of this fetch is no longer kept")
            return await self._download(order, digest)
        if is_kept:
            return found
        await self._store.retain_result(found)
        return None if await self._is_only_text(order) else found

    def _whole(self, digest: str) -> Artifact | None:
        found = self._store.find(LOCAL, digest)
        return found if found and found.state == "whole" else None

    async def _is_only_text(self, order: Order) -> bool:
        """Ask the provider whether the result is text that only looks like a reference.

        We hold an artifact with the result's digest, but that artifact may have come from another
        task. Only the provider knows whether this task produced an artifact too.
        """
        peer, task_id = order.key
        if self._client.mesh.announces(peer, SERVICE):
            try:
                await self._client.call(peer, Get(task_id, 0, 0), Piece, ACKNOWLEDGE_TIMEOUT_SECS)
            except Refused as error:
                return error.code == NOT_A_BLOB
        return False

    async def _download(self, order: Order, digest: str) -> Artifact | None:
        """Download the artifact, or return None if the result only looks like a reference.

        A Net provider's result is opaque text, which may happen to begin with `blob:`.
        """
        peer, task_id = order.key
        if not await self._client.is_served_by(peer):
            return None
        try:
            with self._client.tracking(BlobTransfer(peer, task_id, "fetch")) as transfer:
                await retry_transfer(transfer, partial(self._attempt, transfer, digest))
        except Refused as error:
            if error.code == NOT_A_BLOB:
                return None
            raise
        found = self._whole(digest)
        if found is None:
            raise Refused("over_quota", "the result was evicted as soon as it was downloaded")
        await self._store.retain_result(found)
        return found

    async def _attempt(self, transfer: BlobTransfer, digest: str) -> bool:
        """Download what is missing, and say whether the artifact is then complete."""
        store, call, peer = self._store, self._client.call, transfer.peer

        async def get(offset: int, length: int) -> int:
            piece = await call(peer, Get(transfer.task_id, offset, length), Piece)
            if len(piece.data) != length:
                raise Refused("bad_reply", "the provider sent a piece of the wrong length")
            return (await store.write(LOCAL, digest, offset, piece.data)).have

        transfer.size = (await call(peer, Get(transfer.task_id, 0, 0), Piece)).size
        transfer.done = (await store.begin(digest, transfer.size)).have
        await self._client.transfer_pieces(transfer, transfer.done, transfer.size, get)
        return (await store.seal(LOCAL, digest)).whole
