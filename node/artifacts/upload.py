"""Uploads a task's inputs to its provider, before anything is reserved or paid."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from tallynode.journal import artifacts
from tallynode.journal.artifacts import Artifact
from tallynode.journal.database import Db
from tallynode.journal.values import LOCAL
from tallynode.node.artifacts.store import SPARE_HOLDS, ArtifactStore
from tallynode.node.artifacts.transfer import BlobClient, BlobTransfer, retry_transfer
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.artifacts import (
    FinishUpload,
    Item,
    Put,
    Stage,
    Staged,
    UploadProgress,
    digest_of,
    file_name,
    inputs_of,
    ref_of,
)


def _missing_error(digest: str) -> Refused:
    return Refused("no_artifact", f"this node does not have {ref_of(digest)}; attach it again")


class Uploader:
    """Sends the attachments and the long prompt of a brief to a provider."""

    def __init__(self, store: ArtifactStore, client: BlobClient) -> None:
        self._store = store
        self._client = client

    async def attach(self, brief: Brief, names: Sequence[str] = ()) -> None:
        """Keep a brief's inputs for as long as its order is unfinished. Raises Refused."""

        def hold(db: Db) -> None:
            for task_input in inputs_of(brief):
                found = artifacts.find(db, LOCAL, task_input.digest)
                if found is None or found.state != "whole":
                    raise _missing_error(task_input.digest)
                name = names[task_input.slot] if task_input.slot < len(names) else ""
                artifacts.hold(db, found, brief.task_id, task_input.slot, file_name(name))
                self._store.renew(db, found)
            artifacts.trim_holds(db, LOCAL, SPARE_HOLDS)

        await self._store.journal.write(hold)

    async def keep_inputs(self, brief: Brief, prompt: str) -> None:
        """Do what `attach` does, and store `prompt` too if the brief only refers to that text."""
        if prompt != brief.prompt:
            await self._store.keep(prompt.encode())
        if inputs_of(brief):
            await self.attach(brief)

    def input_bytes(self, brief: Brief) -> int:
        """Return the size of a brief's prompt and attachments together. Raises Refused."""
        size = len(brief.prompt.encode())
        for task_input in inputs_of(brief):
            if (found := self._store.find(LOCAL, task_input.digest)) is None:
                raise _missing_error(task_input.digest)
            size += found.size
        return size

    async def is_accepted_by(self, provider: int) -> bool:
        """Say whether the provider takes uploads. Raises Refused if it cannot be reached."""
        return await self._client.is_served_by(provider)

    async def upload(self, provider: int, brief: Brief, prompt: str) -> None:
        """Return once the provider has verified and synced every input. Raises Refused."""
        await self.keep_inputs(brief, prompt)
        with self._client.tracking(BlobTransfer(provider, brief.task_id, "send")) as transfer:
            await retry_transfer(transfer, partial(self._attempt, transfer, brief))

    async def upload_file(
        self, peer: int, ref: str, stage: Callable[[int], Awaitable[UploadProgress]]
    ) -> None:
        """Send one file that belongs to no brief. `stage` reserves room for a size at the peer."""
        digest = digest_of(ref) or ""
        if (file := self._store.find(LOCAL, digest)) is None or file.state != "whole":
            raise _missing_error(digest)

        async def attempt() -> bool:
            if (progress := await stage(file.size)).whole:
                return True
            transfer.done = min(progress.have, file.size)
            put = partial(self._put, peer, digest, file)
            await self._client.transfer_pieces(transfer, transfer.done, file.size, put)
            return await self._finish(peer, digest, file)

        with self._client.tracking(BlobTransfer(peer, ref, "send", file.size)) as transfer:
            await retry_transfer(transfer, attempt)

    def _items(self, db: Db, brief: Brief) -> list[tuple[Item, Artifact]]:
        items = []
        for task_input in inputs_of(brief):
            if (
                held := artifacts.held(db, LOCAL, brief.task_id, task_input.slot, task_input.digest)
            ) is None:
                raise _missing_error(task_input.digest)
            items.append((Item(task_input.slot, task_input.digest, held[0].size, held[1]), held[0]))
        return items

    async def _attempt(self, transfer: BlobTransfer, brief: Brief) -> bool:
        """Send whatever the provider lacks, and say whether it then has every input."""
        call, peer = self._client.call, transfer.peer
        items = self._store.journal.read(lambda db: self._items(db, brief))
        staged = await call(peer, Stage(brief, tuple(item for item, _ in items)), Staged)
        if len(staged.items) != len(items):
            raise Refused("bad_reply", "the provider staged other inputs than it was asked to")
        transfer.size, before = sum(item.size for item, _ in items), 0
        sent = set()  # A file that is attached twice is sent only once.
        for (item, file), progress in zip(items, staged.items, strict=True):
            have = item.size if item.digest in sent else min(progress.have, item.size)
            sent.add(item.digest)
            transfer.done = before + have
            if not progress.whole:
                put = partial(self._put, peer, item.digest, file)
                await self._client.transfer_pieces(transfer, have, item.size, put)
                if not await self._finish(peer, item.digest, file):
                    return False
            before += item.size
        return True

    async def _put(self, peer: int, digest: str, file: Artifact, offset: int, length: int) -> int:
        await self._store.keep_leased(file, offset, length)
        data = await self._store.content(file).read(offset, length)
        return (await self._client.call(peer, Put(digest, offset, data), UploadProgress)).have

    async def _finish(self, peer: int, digest: str, file: Artifact) -> bool:
        try:
            return (await self._client.call(peer, FinishUpload(digest), UploadProgress)).whole
        except Refused as error:
            if error.code == "corrupt":
                # This check discards our copy if it is damaged, so that it can be attached again.
                await self._store.is_intact(file)
            raise
