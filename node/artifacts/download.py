"""A buyer gets the content of a `blob:` result, and believes only its hash."""

from contextlib import suppress
from functools import partial
from types import NoneType

import trio

from tallynode.journal.artifacts import Artifact
from tallynode.journal.orders import Order
from tallynode.node.artifacts.store import LOCAL, ArtifactStore, Content
from tallynode.node.artifacts.transfer import UNREACHABLE, BlobClient, BlobTransfer, persist
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.support.errors import Refused
from tallynode.wire.artifacts import NOT_A_BLOB, SERVICE, Get, Piece, ResultReceived, digest_of
from tallynode.wire.trust import Trust

ASK_SECS = 20.0
DONE_SECS = 2.0


class Downloader:
    def __init__(self, store: ArtifactStore, courier: BlobClient) -> None:
        self._store = store
        self._courier = courier
        self._fetching: dict[str, trio.Event] = {}

    async def fetch(self, order: Order, *, recheck: bool = False) -> Content:
        """The result of a completed order, as an artifact or not. Raises Refused.

        With `recheck`, a copy that came earlier is hashed again, and replaced if it is damaged.
        """
        ref = order.state.result_ref if order.state and order.state.state == "completed" else None
        if ref is None:
            state = order.state.state if order.state else order.phase
            raise Refused("no_output", f"an order that is {state} has no result")
        if (digest := digest_of(ref)) is None:
            return Content.of(ref.encode())
        while (other := self._fetching.get(digest)) is not None:
            await other.wait()  # Bounded by its patience.
        self._fetching[digest] = trio.Event()
        try:
            mesh = self._courier.mesh
            found = self._whole(digest) if mesh.proven(order.provider) is Trust.SEALED else None
            if found is None or (recheck and not await self._store.is_intact(found)):
                found = await self._download(order, digest)
            elif recheck and mesh.announces(order.provider, SERVICE):
                found = await self._acknowledge(order, found)
        finally:
            self._fetching.pop(digest).set()
        return Content.of(ref.encode()) if found is None else self._store.content(found)

    def _whole(self, digest: str) -> Artifact | None:
        found = self._store.find(LOCAL, digest)
        return found if found and found.state == "whole" else None

    async def _acknowledge(self, order: Order, copy: Artifact) -> Artifact | None:
        """The copy may be of another task's result, and this one counts against our quota."""
        peer, task_id = order.key
        try:
            await self._courier.call(peer, Get(task_id, 0, 0), Piece, DONE_SECS)
            await self._courier.call(peer, ResultReceived(task_id), NoneType, DONE_SECS)
        except Refused as error:
            if error.code == NOT_A_BLOB:
                return None
        return copy

    async def _download(self, order: Order, digest: str) -> Artifact | None:
        """None if the reference is only text: Net's results are opaque."""
        peer, task_id = order.key
        try:
            if not await self._courier.mesh.supports(peer, SERVICE, ASK_SECS):
                return None
        except CallFailed as error:
            raise Refused(UNREACHABLE, str(error)) from None
        try:
            with self._courier.under_way(BlobTransfer(peer, task_id, "fetch")) as transfer:
                await persist(transfer, partial(self._attempt, transfer, digest))
        except Refused as error:
            if error.code == NOT_A_BLOB:
                return None
            raise
        found = self._whole(digest)
        if found is None:
            raise Refused("over_quota", "the result was evicted as soon as it had come")
        with suppress(Refused):  # Unheard, it costs us only quota, until the result is retired.
            await self._courier.call(peer, ResultReceived(task_id), NoneType, DONE_SECS)
        return found

    async def _attempt(self, transfer: BlobTransfer, digest: str) -> bool:
        store, call, peer = self._store, self._courier.call, transfer.peer

        async def get(offset: int, length: int) -> int:
            piece = await call(peer, Get(transfer.task_id, offset, length), Piece)
            if len(piece.data) != length:
                raise Refused("bad_reply", "the provider sent a piece of the wrong length")
            return (await store.write(LOCAL, digest, offset, piece.data)).have

        transfer.size = (await call(peer, Get(transfer.task_id, 0, 0), Piece)).size
        transfer.done = (await store.begin(digest, transfer.size)).have
        await self._courier.pump(transfer, transfer.done, transfer.size, get)
        return (await store.seal(LOCAL, digest)).whole
