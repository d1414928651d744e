"""The files of the tasks that this node sells: their inputs, and results too large for the journal.

A requester first uploads the inputs that its brief names (`stage`). Admission then checks that the
inputs are complete, and reserves room for the result (`admit`). For the launch, the inputs are
linked into a workspace (`prepare_job`), from which the result is moved into the store afterwards
(`collect_result`).
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import trio
from attrs import frozen
from msgspec.structs import replace

from tallynode.journal import artifacts
from tallynode.journal.admissions import Admission, Origin, Phase, Terms
from tallynode.journal.artifacts import RESULT, Artifact
from tallynode.journal.database import Db
from tallynode.journal.values import Owner
from tallynode.node.artifacts import disk
from tallynode.node.artifacts.store import SPARE_HOLDS, ArtifactStore, Content
from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import MAX_HELD_OUTPUT_BYTES, Attachment, Job, Outcome
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.artifacts import (
    Input,
    Item,
    UploadProgress,
    digest_of,
    file_name,
    inputs_of,
    ref_of,
    with_prompt_inline,
)
from tallynode.wire.trust import Trust

# An output up to this size is kept in the journal. A larger one is kept as a file, provided that
# room was reserved for it.
JOURNALED_OUTPUT_BYTES = 1 << 20

_ADAPTERS = ("a2a", "temporal")  # The work of these executors cannot see this host's files.


class FilesRefused(Refused):
    """A task cannot be admitted, because an input is unusable or its result has no room."""


@frozen
class ResultFile:
    """An output that is synced in the store, and is not yet recorded in the journal."""

    room: Artifact
    digest: str
    size: int

    def record(self, db: Db, now: int) -> None:
        artifacts.mark_whole(db, self.room, self.digest, self.size, is_text=False)
        artifacts.lease(db, self.room, now, 0)


def sends_files(origin: Origin | None) -> bool:
    """Whether a task's `context_refs` name artifacts, which only a tallynode's do.

    The references of any other requester are passed on as text, whatever they look like.
    """
    return origin is not None and origin.trust is Trust.SEALED


def needs_workspace(admission: Admission, job: Job) -> bool:
    """Whether the task has input files, or may produce a result that is kept as a file."""
    has_inputs = bool(_inputs(admission.brief, admission.origin))
    return has_inputs or job.max_output_bytes > JOURNALED_OUTPUT_BYTES


def without_workspace(job: Job) -> Job:
    """Limit a job's output to what can be held in memory, because no file will take the output."""
    return replace(job, max_output_bytes=min(job.max_output_bytes, MAX_HELD_OUTPUT_BYTES))


def problems(db: Db, admission: Admission) -> Iterator[str]:
    """Report, for `verify`, the inputs that a task still needs and that are missing."""
    # A task that has ended needs no inputs, and a reservation gives up its inputs when it lapses.
    if admission.phase not in (Phase.SETTLING, Phase.PAID, Phase.STRANDED, Phase.RUNNING):
        return
    for needed in _inputs(admission.brief, admission.origin):
        try:
            _require_held(db, admission.owner, admission.task_id, needed)
        except Refused:
            yield f"its input {ref_of(needed.digest)} is gone"


def _inputs(brief: Brief | None, origin: Origin | None) -> list[Input]:
    return inputs_of(brief) if brief and brief.context_refs and sends_files(origin) else []


def require_size(needed: Input, size: int, terms: Terms) -> None:
    spec = terms.executor_spec
    if not needed.is_prompt:
        if spec.worker and spec.worker.builtin in _ADAPTERS:
            raise Refused("brief_unfit", "this service runs elsewhere, and takes no attachment")
        if size > (limit := spec.max_attachment_bytes):
            cause = f"an attachment has {size} bytes, and this service takes at most {limit}"
            raise Refused("too_large", cause)
    elif size > spec.max_long_prompt_bytes:
        limit = max(spec.max_long_prompt_bytes, terms.offer.bounds.max_prompt_bytes)
        cause = f"brief exceeds the offered limit for prompt_bytes: at most {limit}"
        raise Refused("brief_unfit", cause)


def _require_one_prompt(brief: Brief, inputs: list[Input]) -> None:
    if sum(needed.is_prompt for needed in inputs) + bool(brief.prompt) > 1:
        raise Refused("brief_unfit", "the brief has more than one prompt")


def _require_held(db: Db, owner: Owner, task_id: str, needed: Input) -> tuple[Artifact, str]:
    """Return the artifact that was uploaded for one input, and its file name."""
    held = artifacts.held(db, owner, task_id, needed.slot, needed.digest)
    if held is None or held[0].state != "whole":
        raise Refused("missing_input", f"{ref_of(needed.digest)} has not been sent for this task")
    if needed.is_prompt and not held[0].is_text:
        raise Refused("brief_unfit", "the prompt is not UTF-8")
    return held


class TaskFiles:
    """Connects the artifact store to the tasks that this node sells."""

    def __init__(self, store: ArtifactStore) -> None:
        self._store = store
        self._read = store.journal.read

    async def stage(
        self, owner: Owner, brief: Brief, terms: Terms, items: tuple[Item, ...]
    ) -> tuple[UploadProgress, ...]:
        """Claim room for all of a brief's inputs, or for none. Raises Refused."""
        inputs = inputs_of(brief)
        _require_one_prompt(brief, inputs)
        named = [(needed.slot, needed.digest) for needed in inputs]
        if named != [(item.slot, item.digest) for item in items]:
            raise Refused("bad_request", "the items are not those that the brief names")
        for needed, item in zip(inputs, items, strict=True):
            require_size(needed, item.size, terms)

        def claim(db: Db) -> list[Artifact]:
            # Leases are renewed first, so that no input is evicted to make room for another.
            for item in items:
                if known := artifacts.find(db, owner, item.digest):
                    self._store.renew(db, known)
            claimed = [self._store.claim(db, owner, item.digest, item.size) for item in items]
            for item, artifact in zip(items, claimed, strict=True):
                artifacts.hold(db, artifact, brief.task_id, item.slot, file_name(item.name))
            artifacts.trim_holds(db, owner, SPARE_HOLDS)
            return claimed

        return tuple(map(self._store.progress, await self._store.journal.write(claim)))

    async def keep_prompt(self, owner: Owner, brief: Brief, terms: Terms, prompt: str) -> None:
        """Store a prompt that has arrived whole, if the brief names it as an artifact."""
        for needed in inputs_of(brief):
            data = prompt.encode()
            item = Item(needed.slot, needed.digest, len(data), "")
            if not (await self.stage(owner, brief, terms, (item,)))[0].whole:
                await self._store.write(owner, needed.digest, 0, data)
                await self._store.seal(owner, needed.digest)

    def admit(
        self, db: Db, owner: Owner, origin: Origin | None, brief: Brief, terms: Terms
    ) -> None:
        """Check a task's inputs, and reserve room for its result if that may be a file.

        Call this in the transaction that creates or renews the admission, which from then on keeps
        the inputs from being evicted. Raises FilesRefused, and the transaction must then roll back.
        """
        try:
            self._admit(db, owner, _inputs(brief, origin), brief, terms)
        except Refused as error:
            raise FilesRefused(error.code, str(error)) from None

    def _admit(self, db: Db, owner: Owner, inputs: list[Input], brief: Brief, terms: Terms) -> None:
        found = []
        if inputs:
            _require_one_prompt(brief, inputs)
        for needed in inputs:
            artifact, _ = _require_held(db, owner, brief.task_id, needed)
            require_size(needed, artifact.size, terms)
            # The lease keeps the input from being evicted to make room for the result.
            self._store.renew(db, artifact)
            found.append(artifact)
        if (size := terms.executor_spec.max_output_bytes) > JOURNALED_OUTPUT_BYTES:
            if earlier := artifacts.held(db, owner, brief.task_id, RESULT, None):
                artifacts.drop(db, earlier[0])
            artifacts.hold(db, self._store.add(db, owner, None, size), brief.task_id, RESULT, "")
        for artifact in found:  # From here on the admission protects its inputs, not the lease.
            artifacts.lease(db, artifact, self._store.now(), 0)

    def input_bytes(self, db: Db, owner: Owner, origin: Origin | None, brief: Brief) -> int:
        """Return the size of a task's prompt and attachments together. Raises FilesRefused."""
        try:
            held = [
                _require_held(db, owner, brief.task_id, each) for each in _inputs(brief, origin)
            ]
        except Refused as error:
            raise FilesRefused(error.code, str(error)) from None
        return len(brief.prompt.encode()) + sum(artifact.size for artifact, _ in held)

    def attachment_names(self, owner: Owner, brief: Brief) -> list[str]:
        """Return the names under which a task will find its attachments. Raises Refused."""
        attached = (needed for needed in inputs_of(brief) if not needed.is_prompt)
        return [self._held(owner, brief.task_id, needed)[1] for needed in attached]

    async def input_summary(
        self, admission: Admission, length: int
    ) -> tuple[str | None, list[str]]:
        """Return at least `length` characters of a task's prompt, and its attachments' names.

        An input that has been deleted gives None for the prompt, or its reference for a name.
        """
        prompt, names = admission.brief.prompt if admission.brief else None, []
        for needed in _inputs(admission.brief, admission.origin):
            try:
                artifact, name = self._held(admission.owner, admission.task_id, needed)
                if needed.is_prompt:
                    data = await self._store.content(artifact).read(
                        0, min(4 * length, artifact.size)
                    )
                    prompt = data.decode(errors="ignore")
            except Refused:
                prompt, name = None if needed.is_prompt else prompt, ref_of(needed.digest)
            if not needed.is_prompt:
                names.append(name)
        return prompt, names

    async def with_prompt_inline(self, owner: Owner, brief: Brief) -> Brief:
        """Put a prompt that was sent as an artifact back into the brief. Raises Refused."""
        for needed in inputs_of(brief):
            if needed.is_prompt:
                artifact, _ = self._held(owner, brief.task_id, needed)
                data = await self._store.content(artifact).read(0, artifact.size)
                return with_prompt_inline(brief, needed.slot, data.decode(errors="replace"))
        return brief

    @asynccontextmanager
    async def workspace(self, service_id: str) -> AsyncIterator[disk.Workspace]:
        """Name the places for one task's files, and remove the files when the block is left."""
        workspace = self._store.new_workspace(service_id)
        try:
            yield workspace
        finally:
            with trio.CancelScope(shield=True), suppress(Refused):
                await self._store.on_disk(partial(disk.close_workspace, workspace))

    async def prepare_job(
        self, admission: Admission, brief: Brief, job: Job, workspace: disk.Workspace
    ) -> tuple[Job, Artifact | None]:
        """Link a task's inputs into its workspace. Raises Refused or JournalUnavailable.

        Return the job with its files, and the room for its result if any was reserved.
        """
        store, inputs = self._store, _inputs(brief, admission.origin)
        room = self._read(lambda db: artifacts.held(db, *admission.key, RESULT, None))
        links, attachments = [], []
        for needed in inputs:
            artifact, name = self._held(admission.owner, admission.task_id, needed)
            # The file is hashed again, because it may have waited for days, and an earlier task
            # may have written to it.
            if not await store.is_intact(artifact):
                raise Refused("corrupt", f"the file of {ref_of(needed.digest)} is damaged or gone")
            if not needed.is_prompt:
                link = workspace.inputs / str(needed.slot) / name
                links.append((store.path(artifact), link))
                attachments.append(
                    Attachment(ref_of(needed.digest), name, str(link), artifact.size)
                )
        await store.on_disk(partial(disk.open_workspace, workspace, links))
        if inputs:
            brief = await self.with_prompt_inline(admission.owner, brief)
        job = replace(
            job if room else without_workspace(job),
            prompt=brief.prompt,
            context_refs=brief.context_refs,
            attachments=tuple(attachments),
            result_file=str(workspace.result),
        )
        return job, room[0] if room else None

    async def collect_result(
        self, job: Job, outcome: Outcome, room: Artifact | None
    ) -> tuple[Outcome, ResultFile | None]:
        """Take a result file out of the workspace: into the outcome if small, else into `room`."""
        if outcome.kind != "completed" or not outcome.in_file:
            return outcome, None
        store, path = self._store, Path(job.result_file or "")
        too_large = replace(outcomes.too_much_output(job), log=outcome.log)
        try:
            if (size := await store.on_disk(partial(disk.regular_size, path))) is None:
                return replace(outcomes.NO_RESULT_FILE, log=outcome.log), None
            if size > job.max_output_bytes:
                return too_large, None
            if room is None or size <= JOURNALED_OUTPUT_BYTES:
                output = await store.on_disk(partial(disk.read, path, 0, size))
                return replace(outcome, output=output, in_file=False), None
            moved = await store.on_disk(partial(disk.move_in, path, store.path(room)), long=True)
        except Refused as error:
            return replace(outcomes.not_stored(str(error)), log=outcome.log), None
        if moved.size > job.max_output_bytes:  # A process was still writing to the file.
            return too_large, None
        return outcome, ResultFile(room, moved.digest, moved.size)

    def result_file(self, db: Db, admission: Admission) -> Artifact | None:
        """Return a finished task's result, if that is kept as a file."""
        digest = digest_of(admission.outcome.result_ref) if admission.outcome else None
        held = digest and artifacts.held(db, *admission.key, RESULT, digest)
        return held[0] if held else None

    def output(self, admission: Admission) -> Content | None:
        """Return a finished task's whole output, whether that is in a file or in the journal."""
        if (file := self._read(lambda db: self.result_file(db, admission))) is not None:
            return self._store.content(file)
        key = admission.key

        async def read(offset: int, length: int) -> bytes:
            piece = self._read(lambda db: artifacts.output_piece(db, *key, offset, length))
            return piece[1] if piece else b""

        head = self._read(lambda db: artifacts.output_piece(db, *key, 0, 0))
        return None if head is None else Content(head[0], read)

    def _held(self, owner: Owner, task_id: str, needed: Input) -> tuple[Artifact, str]:
        return self._read(lambda db: _require_held(db, owner, task_id, needed))
