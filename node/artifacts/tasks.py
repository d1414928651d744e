"""The artifacts of tasks sold: what admission requires, and the files that an executor sees."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio
from attrs import evolve, frozen

from tallynode.journal import artifacts
from tallynode.journal.admissions import Admission, Origin, Phase, Terms
from tallynode.journal.artifacts import RESULT, Artifact
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Owner
from tallynode.node.artifacts import disk
from tallynode.node.artifacts.store import SPARE_HOLDS, ArtifactStore, Content
from tallynode.node.executors import outcomes
from tallynode.node.executors.launcher import MAX_HELD_OUTPUT_BYTES, Attachment, Job, Outcome
from tallynode.node.executors.spool import NO_RESULT_FILE, unstored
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

_ELSEWHERE = ("a2a", "temporal")  # Executors whose work cannot see this host's files.

Launch = Callable[[Job, trio.Event], Awaitable[Outcome]]

JOURNALED_OUTPUT_BYTES = 1 << 20  # An output of more is a file, if room was kept for one.


class Unfit(Refused):
    """A brief's inputs are not here, or there is no room for its result."""


@frozen
class Result:
    """An output that is a synced file of the store, and that the journal has yet to hear of."""

    room: Artifact
    digest: str
    size: int

    def record(self, db: Db, now: int) -> None:
        artifacts.note_whole(db, self.room, self.digest, self.size, is_text=False)
        artifacts.lease(db, self.room, now, 0)


def sends_files(origin: Origin | None) -> bool:
    """Only a tallynode does. Anyone else's references are opaque, whatever they look like."""
    return origin is not None and origin.trust is Trust.SEALED


def _inputs(brief: Brief | None, origin: Origin | None) -> list[Input]:
    return inputs_of(brief) if brief and brief.context_refs and sends_files(origin) else []


def _require_size(it: Input, size: int, terms: Terms) -> None:
    if not it.is_prompt:
        if terms.executor_spec.worker and terms.executor_spec.worker.builtin in _ELSEWHERE:
            raise Refused("brief_unfit", "this service runs elsewhere, and takes no attachment")
        if size > (limit := terms.executor_spec.max_attachment_bytes):
            cause = f"an attachment has {size} bytes, and this service takes at most {limit}"
            raise Refused("too_large", cause)
    elif size > (limit := terms.executor_spec.max_long_prompt_bytes):
        limit = max(limit, terms.offer.bounds.max_prompt_bytes)
        cause = f"brief exceeds the offered limit for prompt_bytes: at most {limit}"
        raise Refused("brief_unfit", cause)


def _require_one_prompt(brief: Brief, inputs: list[Input]) -> None:
    if sum(it.is_prompt for it in inputs) + bool(brief.prompt) > 1:
        raise Refused("brief_unfit", "the brief has more than one prompt")


def _require_held(db: Db, owner: Owner, task_id: str, it: Input) -> tuple[Artifact, str]:
    held = artifacts.held(db, owner, task_id, it.slot, it.digest)
    if held is None or held[0].state != "whole":
        raise Refused("missing_input", f"{ref_of(it.digest)} has not been sent for this task")
    if it.is_prompt and not held[0].is_text:
        raise Refused("brief_unfit", "the prompt is not UTF-8")
    return held


def problems(db: Db, it: Admission) -> Iterator[str]:
    """For `verify`."""
    ended = it.phase in (Phase.FINISHED, Phase.RETIRED, Phase.INTERRUPTED, Phase.REVOKED)
    # A reservation gives up its inputs when it lapses.
    for needed in () if ended or it.phase is Phase.RESERVED else _inputs(it.brief, it.origin):
        try:
            _require_held(db, it.owner, it.task_id, needed)
        except Refused:
            yield f"its input {ref_of(needed.digest)} is gone"


class TaskFiles:
    def __init__(self, store: ArtifactStore) -> None:
        self._store = store
        self._read = store.journal.read

    async def stage(
        self, owner: Owner, brief: Brief, terms: Terms, items: tuple[Item, ...]
    ) -> tuple[UploadProgress, ...]:
        """Claim room for all of a brief's inputs, or for none. Raises Refused."""
        inputs = inputs_of(brief)
        _require_one_prompt(brief, inputs)
        if [(it.slot, it.digest) for it in inputs] != [(it.slot, it.digest) for it in items]:
            raise Refused("bad_request", "the items are not those that the brief names")
        for it, item in zip(inputs, items, strict=True):
            _require_size(it, item.size, terms)

        def claim(db: Db) -> list[Artifact]:
            for item in items:  # First, so that no input is evicted to make room for another.
                if known := artifacts.find(db, owner, item.digest):
                    self._store.renew(db, known)
            claimed = [self._store.claim(db, owner, item.digest, item.size) for item in items]
            for item, it in zip(items, claimed, strict=True):
                artifacts.hold(db, it, brief.task_id, item.slot, file_name(item.name))
            artifacts.trim_holds(db, owner, SPARE_HOLDS)
            return claimed

        return tuple(map(self._store.progress, await self._store.journal.write(claim)))

    def admit(
        self, db: Db, owner: Owner, origin: Origin | None, brief: Brief, terms: Terms
    ) -> None:
        """In the transaction that makes or revives the admission, which then keeps its inputs.

        Raises Unfit, which must roll the transaction back.
        """
        try:
            self._admit(db, owner, _inputs(brief, origin), brief, terms)
        except Refused as error:
            raise Unfit(error.code, str(error)) from None

    def _admit(self, db: Db, owner: Owner, inputs: list[Input], brief: Brief, terms: Terms) -> None:
        found = []
        if inputs:
            _require_one_prompt(brief, inputs)
            for it in inputs:
                found.append(_require_held(db, owner, brief.task_id, it)[0])
                _require_size(it, found[-1].size, terms)
                self._store.renew(db, found[-1])  # Or the result's room might evict it.
        if (most := terms.executor_spec.max_output_bytes) > JOURNALED_OUTPUT_BYTES:
            if earlier := artifacts.held(db, owner, brief.task_id, RESULT, None):
                artifacts.drop(db, earlier[0])
            artifacts.hold(db, self._store.add(db, owner, None, most), brief.task_id, RESULT, "")
        for artifact in found:
            artifacts.lease(db, artifact, self._store.now(), 0)

    async def unfold(self, owner: Owner, brief: Brief) -> Brief:
        """The brief with its ordinary prompt, however that travelled. Raises Refused."""
        for it in inputs_of(brief):
            if it.is_prompt:
                found, _ = self._read(
                    partial(_require_held, owner=owner, task_id=brief.task_id, it=it)
                )
                data = await self._store.content(found).read(0, found.size)
                return with_prompt_inline(brief, it.slot, data.decode(errors="replace"))
        return brief

    async def run(
        self, task: Admission, job: Job, cancel: trio.Event, launch: Launch
    ) -> tuple[Outcome, Result | None]:
        """Launch a job with its files, or not at all."""
        brief = task.brief
        inputs = _inputs(brief, task.origin)
        if brief is None or (not inputs and job.max_output_bytes <= JOURNALED_OUTPUT_BYTES):
            return await launch(job, cancel), None
        held = evolve(job, max_output_bytes=min(job.max_output_bytes, MAX_HELD_OUTPUT_BYTES))
        if (
            task.external_run is not None and task.external_run.resumed
        ):  # It has started, and had its inputs.
            return await launch(held, cancel), None
        workspace = self._store.new_workspace()
        try:
            try:
                room = self._read(lambda db: artifacts.held(db, *task.key, RESULT, None))
                job = await self._furnish(
                    job if room else held, task.owner, brief, inputs, workspace
                )
            except (Refused, JournalUnavailable) as error:
                return outcomes.not_started(f"its files could not be prepared: {error}"), None
            ending = await launch(job, cancel)
            if ending.kind != "completed" or not ending.in_file:
                return ending, None
            try:
                return await self._collect(job, ending, room[0] if room else None)
            except Refused as error:
                return evolve(unstored(str(error)), log=ending.log), None
        finally:
            with trio.CancelScope(shield=True), suppress(Refused):
                await self._store.on_disk(partial(disk.remove, workspace))

    async def _furnish(
        self, job: Job, owner: Owner, brief: Brief, inputs: list[Input], workspace: Path
    ) -> Job:
        store, links, attachments = self._store, [], []
        for it in inputs:
            found, name = self._read(
                partial(_require_held, owner=owner, task_id=job.task_id, it=it)
            )
            # Again: it may have waited for days, and an earlier task may have written to it.
            if not await store.is_intact(found):
                raise Refused("corrupt", f"the file of {ref_of(it.digest)} is damaged or gone")
            if not it.is_prompt:
                link = workspace / str(it.slot) / name
                links.append((store.path(found), link))
                attachments.append(Attachment(ref_of(it.digest), name, str(link), found.size))
        await store.on_disk(partial(disk.open_workspace, workspace, links))
        plain = await self.unfold(owner, brief) if inputs else brief
        return evolve(
            job,
            prompt=plain.prompt,
            context_refs=plain.context_refs,
            attachments=tuple(attachments),
            result_file=str(workspace / "result"),
        )

    async def _collect(
        self, job: Job, ending: Outcome, room: Artifact | None
    ) -> tuple[Outcome, Result | None]:
        store, path = self._store, Path(job.result_file or "")
        size = await store.on_disk(partial(disk.regular_size, path))
        if size is None:
            return evolve(NO_RESULT_FILE, log=ending.log), None
        if size > job.max_output_bytes:
            return evolve(outcomes.too_much_output(job), log=ending.log), None
        if room is None or size <= JOURNALED_OUTPUT_BYTES:
            output = await store.on_disk(partial(disk.read, path, 0, size))
            return evolve(ending, output=output, in_file=False), None
        found = await store.on_disk(partial(disk.take_in, path, store.path(room)), long=True)
        if found.size > job.max_output_bytes:  # It was still being written.
            return evolve(outcomes.too_much_output(job), log=ending.log), None
        return ending, Result(room, found.digest, found.size)

    def result_file(self, db: Db, task: Admission) -> Artifact | None:
        digest = digest_of(task.outcome.result_ref) if task.outcome else None
        held = digest and artifacts.held(db, *task.key, RESULT, digest)
        return held[0] if held else None

    def output(self, task: Admission) -> Content | None:
        """A finished task's whole output, wherever it is kept."""
        if (file := self._read(lambda db: self.result_file(db, task))) is not None:
            return self._store.content(file)

        async def read(offset: int, length: int) -> bytes:
            piece = self._read(lambda db: artifacts.output_piece(db, *task.key, offset, length))
            return piece[1] if piece else b""

        head = self._read(lambda db: artifacts.output_piece(db, *task.key, 0, 0))
        return None if head is None else Content(head[0], read)
