"""The provider's side of the RPC service `tally.blob`. A caller reaches only what it owns."""

from collections import Counter
from collections.abc import Callable
from typing import Protocol

from tallynode.journal import admissions, artifacts
from tallynode.journal.admissions import Admission, Phase, Terms
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.access.guard import Access, owned
from tallynode.node.access.rules import Caller
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.artifacts.tasks import TaskFiles, sends_files
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.artifacts import (
    ANY_CALL,
    NOT_A_BLOB,
    BlobRefusal,
    FinishUpload,
    Get,
    Piece,
    Put,
    ResultReceived,
    Stage,
    Staged,
    digest_of,
)
from tallynode.wire.errors import Malformed
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import INTERNAL, OK, Response


class Results(Protocol):
    """What the provider must know and decide about the download of a task's result."""

    async def allow_download(self, admission: Admission) -> None:
        """Raise Refused if the task's owner may not have the result."""

    def note_read(self, admission: Admission) -> None:
        """Note that the task's owner has stored the whole result."""


class BlobService:
    """Receives the inputs of tasks, and sends their results.

    `terms_for` returns the terms on which a new brief would be admitted, or why it would not be.
    """

    def __init__(
        self,
        store: ArtifactStore,
        files: TaskFiles,
        terms_for: Callable[[Caller, Brief], Terms | str],
        results: Results,
        access: Access,
        counters: Counter[str],
    ) -> None:
        self._store = store
        self._files = files
        self._terms_for = terms_for
        self._results = results
        self._access = access
        self._counters = counters

    async def handle(self, request: Request) -> Response:
        """Raises Denied."""
        caller = self._access.checked_caller(request)
        try:
            call = load(request.body, ANY_CALL)
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            return Response(STATUS_BAD_REQUEST, reasons.shorten(str(error)).encode())
        try:
            return Response(OK, dump(await self._answer(caller, call)))
        except Refused as error:
            self._counters["refused_artifact"] += 1
            denial = BlobRefusal(error.code, reasons.shorten(str(error), 512))
            return Response(STATUS_REFUSED, dump(denial))
        except JournalUnavailable:
            return Response(INTERNAL, b"the journal is unavailable; try again")

    async def _answer(
        self, caller: Caller, call: Stage | Put | FinishUpload | Get | ResultReceived
    ) -> object:
        owner = caller.owner
        match call:
            case Stage():
                return await self._stage(caller, call)
            case Put():
                self._counters["artifact_bytes_received"] += len(call.data)
                return await self._store.write(owner, call.digest, call.offset, call.data)
            case FinishUpload():
                return await self._store.seal(owner, call.digest)
            case Get():
                return await self._get(self._finished_task(caller, call.task_id), call)
            case ResultReceived():
                task = self._finished_task(caller, call.task_id)
                self._results.note_read(task)
                if file := self._store.journal.read(lambda db: self._files.result_file(db, task)):
                    await self._store.journal.write(lambda db: artifacts.mark_fetched(db, file))
                return None

    async def _stage(self, caller: Caller, call: Stage) -> Staged:
        brief = call.brief
        known = self._find(caller, brief.task_id)
        if not sends_files(known.origin if known else caller.origin):
            raise Refused("rejected", "only a task made on a sealed link has inputs; use a new id")
        if known is not None and known.brief == brief and known.terms is not None:
            terms = known.terms  # A reservation keeps its offer.
        elif isinstance(found := self._terms_for(caller, brief), str):
            raise Refused("rejected", found)
        else:
            terms = found
        return Staged(await self._files.stage(caller.owner, brief, terms, call.items))

    def _find(self, caller: Caller, task_id: str) -> Admission | None:
        key = caller.owner, task_id
        return owned(caller, self._store.journal.read(lambda db: admissions.get(db, key)))

    def _finished_task(self, caller: Caller, task_id: str) -> Admission:
        task = self._find(caller, task_id)
        if task is None or task.phase is not Phase.FINISHED:
            raise Refused(
                "no_result", "the provider has no result for this task, or has retired it"
            )
        return task

    async def _get(self, task: Admission, call: Get) -> Piece:
        ref = task.outcome.result_ref if task.outcome else None
        if ref is None or digest_of(ref) is None:
            raise Refused(NOT_A_BLOB, "this task's result is not an artifact")
        if (content := self._files.output(task)) is None:
            raise Refused("no_result", "the provider does not have this result's content")
        # A task may print text that only looks like a reference. That text is then the result.
        if content.size <= len(ref) + 1 and await content.read(0, len(ref)) == ref.encode():
            raise Refused(NOT_A_BLOB, "this task's result is the reference itself")
        await self._results.allow_download(task)
        data = await content.read(call.offset, call.length)
        self._counters["artifact_bytes_sent"] += len(data)
        return Piece(content.size, data)
