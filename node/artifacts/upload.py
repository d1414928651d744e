"""A buyer's inputs go to the provider before anything is reserved, and so before any money."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tallynode.journal import artifacts
from tallynode.journal.artifacts import Artifact
from tallynode.journal.database import Db
from tallynode.node.artifacts.quota import CROWDED
from tallynode.node.artifacts.store import LOCAL, SPARE_HOLDS, ArtifactStore
from tallynode.node.artifacts.transfer import UNREACHABLE, BlobClient, BlobTransfer, persist
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.requester import checks
from tallynode.node.requester.refusals import BUSY, permanent_error, retryable_error
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief, Offer
from tallynode.wire.artifacts import (
    SERVICE,
    FinishUpload,
    Item,
    Put,
    Stage,
    Staged,
    UploadProgress,
    file_name,
    fit_brief,
    inputs_of,
    ref_of,
)

ASK_SECS = 20.0


def _gone(digest: str) -> Refused:
    return Refused("no_artifact", f"this node does not have {ref_of(digest)}; attach it again")


class Uploader:
    def __init__(self, store: ArtifactStore, courier: BlobClient) -> None:
        self._store = store
        self._courier = courier

    async def attach(self, brief: Brief, names: Sequence[str] = ()) -> None:
        """Keep a brief's inputs for as long as its order is unfinished. Raises Refused."""

        def hold(db: Db) -> None:
            for it in inputs_of(brief):
                found = artifacts.find(db, LOCAL, it.digest)
                if found is None or found.state != "whole":
                    raise _gone(it.digest)
                name = names[it.slot] if it.slot < len(names) else ""
                artifacts.hold(db, found, brief.task_id, it.slot, file_name(name))
                self._store.renew(db, found)
            artifacts.trim_holds(db, LOCAL, SPARE_HOLDS)

        await self._store.journal.write(hold)

    async def fit(self, provider: int, wanted: Brief, offer: Offer | None) -> Brief:
        """The brief as it can travel to this provider. Raises a Setback if it cannot."""
        brief = fit_brief(wanted, offer.bounds if offer else None)
        if inputs_of(brief):
            try:
                able = offer and await self._courier.mesh.supports(provider, SERVICE, ASK_SECS)
            except CallFailed as error:
                raise retryable_error(UNREACHABLE, str(error)) from None
            if not able:
                why = reasons.invalid_brief(
                    replace(wanted, revision=None)
                ) or reasons.invalid_brief(wanted)
                why = why or (reasons.out_of_bounds(wanted, offer.bounds) if offer else None)
                cause = "the provider is not a tallynode, and takes no attachment or long prompt"
                raise permanent_error("brief_unfit", f"{why}; {cause}" if why else cause)
        checks.require_fit(brief, offer)
        return brief

    async def deliver(self, provider: int, brief: Brief, prompt: str) -> None:
        """Returns once the provider has verified and synced every input. Raises a Setback."""
        if not inputs_of(brief):
            return
        try:
            if prompt != brief.prompt:
                await self._store.keep(prompt.encode())
            await self.attach(brief)
            with self._courier.under_way(BlobTransfer(provider, brief.task_id, "send")) as transfer:
                await persist(transfer, partial(self._attempt, transfer, brief))
        except Refused as error:
            if error.code in (UNREACHABLE, CROWDED):
                raise retryable_error(
                    BUSY if error.code == CROWDED else UNREACHABLE, str(error)
                ) from None
            raise permanent_error(error.code, str(error)) from None

    def _items(self, db: Db, brief: Brief) -> list[tuple[Item, Artifact]]:
        items = []
        for it in inputs_of(brief):
            if (held := artifacts.held(db, LOCAL, brief.task_id, it.slot, it.digest)) is None:
                raise _gone(it.digest)
            items.append((Item(it.slot, it.digest, held[0].size, held[1]), held[0]))
        return items

    async def _attempt(self, transfer: BlobTransfer, brief: Brief) -> bool:
        call, peer = self._courier.call, transfer.peer
        items = self._store.journal.read(lambda db: self._items(db, brief))
        staged = await call(peer, Stage(brief, tuple(item for item, _ in items)), Staged)
        if len(staged.items) != len(items):
            raise Refused("bad_reply", "the provider staged other inputs than it was asked to")
        transfer.size, before = sum(item.size for item, _ in items), 0
        sent = set()  # One file may be attached twice.
        for (item, file), progress in zip(items, staged.items, strict=True):
            have = item.size if item.digest in sent else min(progress.have, item.size)
            sent.add(item.digest)
            transfer.done = before + have
            if not progress.whole:
                put = partial(self._put, peer, item.digest, file)
                await self._courier.pump(transfer, have, item.size, put)
                if not await self._seal(peer, item.digest, file):
                    return False
            before += item.size
        return True

    async def _put(self, peer: int, digest: str, file: Artifact, offset: int, length: int) -> int:
        await self._store.keep_leased(file, offset, length)
        data = await self._store.content(file).read(offset, length)
        return (await self._courier.call(peer, Put(digest, offset, data), UploadProgress)).have

    async def _seal(self, peer: int, digest: str, file: Artifact) -> bool:
        try:
            return (await self._courier.call(peer, FinishUpload(digest), UploadProgress)).whole
        except Refused as error:
            if error.code == "corrupt":  # If our copy is at fault, attaching it again mends that.
                await self._store.is_intact(file)
            raise
