"""Running claimed tasks, and recording how they ended."""

import logging
from functools import partial

import trio
from attrs import evolve

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, ExecutorSpec, Key, Phase
from tallynode.journal.database import Db
from tallynode.node.artifacts.tasks import Launch, Result, TaskFiles
from tallynode.node.executors.launcher import Job, Launcher, Outcome, Program
from tallynode.node.provider import events as on
from tallynode.node.provider import results
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.health import Health
from tallynode.node.provider.reattach import Tracker, note_cancel, outside_of
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.wire.a2a.documents import Brief

log = logging.getLogger(__name__)

_STOPPED = Outcome("lost", log="the daemon stopped before the task had ended")


def _job(admission: Admission, brief: Brief, recipe: ExecutorSpec, program: Program) -> Job:
    return Job(
        program=program,
        id=admission.admission_id,
        task_id=brief.task_id,
        service=admission.service,
        revision=admission.revision,
        prompt=brief.prompt,
        context_refs=brief.context_refs,
        tags=brief.tags,
        timeout_secs=recipe.timeout_secs,
        max_output_bytes=recipe.max_output_bytes,
    )


def _as_told(key: Key, ending: Outcome, cancel: trio.Event) -> Outcome:
    """An owner whose cancel was taken was told that the task would end so."""
    if cancel.is_set() and ending.kind not in ("cancelled", "lost"):
        return evolve(ending, kind="cancelled", unseen=ending.kind == "not_started")
    if ending.kind in ("not_started", "lost"):
        # Not its log, which may quote the prompt.
        log.warning("task %r of %s: %s; see `task show`", key[1], key[0], ending.kind)
    return ending


def _record(
    key: Key, ending: Outcome, result: Result | None, event: on.Event, draft: Transaction
) -> None:
    if (it := draft.require(key)).phase is Phase.RUNNING:
        if ending.output:  # First, for whatever follows from the end.
            admissions.put_output(draft.db, key, ending.output)
        elif result and ending.kind == "completed":
            result.record(draft.db, draft.now)
        draft.apply(it, event)


class TaskLauncher:
    def __init__(
        self,
        nursery: trio.Nursery,
        book: AdmissionStore,
        catalog: Catalog,
        launcher: Launcher,
        files: TaskFiles,
    ) -> None:
        self._nursery = nursery
        self._book = book
        self._catalog = catalog
        self._launcher = launcher
        self._files = files
        # Every task that this process claimed is in one of the two until its end is on disk.
        self._running: dict[Key, trio.Event] = {}
        self._ended: dict[Key, str] = {}
        self._scopes: dict[Key, trio.CancelScope] = {}
        self._one_recorded = trio.Event()
        # Those whose work outlives the daemon, and whether a stop need no longer wait for them.
        self._outside: dict[Key, bool] = {}
        self.health = Health(nursery, launcher)

    def launch(self, admission: Admission, *, confirm: bool = False) -> None:
        self._running[admission.key] = cancel = trio.Event()
        self._scopes[admission.key] = trio.CancelScope()
        if admission.external_run is not None:
            self._outside[admission.key] = False
        self._nursery.start_soon(self._run, admission, cancel, confirm)

    def adopt(self, admission: Admission) -> None:
        """Re-attach after a restart, or launch a claim whose commit reported failure."""
        if admission.key not in self._running and admission.key not in self._ended:
            self.launch(
                admission, confirm=not (admission.external_run and admission.external_run.resumed)
            )

    def cancel(self, key: Key) -> bool:
        if (cancel := self._running.get(key)) is not None:
            cancel.set()
        return cancel is not None

    async def store_cancel(self, key: Key) -> None:
        """Work that outlives the daemon needs a cancel that does too."""
        if key in self._outside:
            await self._book.change(partial(note_cancel, key))

    def is_active(self, key: Key) -> bool:
        return key in self._scopes

    @property
    def active(self) -> int:
        """How many tasks run, or have ended and are not yet recorded."""
        return len(self._scopes)

    async def wait_idle(self) -> None:
        while not all(map(self._outside.get, self._scopes)):
            await self._one_recorded.wait()

    def interrupt_all(self) -> None:
        """End every task's processes. Nobody knows how far they got, and that is what is stored."""
        for scope in self._scopes.values():
            scope.cancel()

    def unrecorded(self, db: Db, service: str) -> int:
        """How many slots the journal counts as taken by tasks that have ended."""
        ended = (key for key, name in self._ended.items() if name == service)
        return sum(admissions.is_running(db, key) for key in ended)

    async def _run(self, admission: Admission, cancel: trio.Event, confirm: bool) -> None:
        key, brief = admission.key, admission.brief
        if brief is None:
            raise LookupError(f"task {admission.task_id!r} was claimed without a brief")
        if confirm:
            await self._book.commit_with_retry(
                lambda draft: draft.apply(draft.require(key), on.Reclaim())
            )
        recipe = self._catalog.current(admission).executor_spec
        job = _job(admission, brief, recipe, self._catalog.program(recipe))
        ending, result = _STOPPED, None
        with self._scopes[key] as scope:
            launch = self._launch_for(admission, recipe)
            ending, result = await self._files.run(admission, job, cancel, launch)
        # Work that outlives the daemon stays running at a stop, for the next start to re-attach.
        if not (scope.cancelled_caught and key in self._outside):
            self._outside.pop(key, None)
            del self._running[key]
            self._ended[key] = admission.service
            ending = _as_told(key, ending, cancel)
            event = results.event_for(ending, brief, recipe, result.digest if result else None)
            await self._book.commit_with_retry(partial(_record, key, ending, result, event))
            del self._ended[key]
        del self._scopes[key]
        self._wake()

    def _launch_for(self, admission: Admission, recipe: ExecutorSpec) -> Launch:
        outside = admission.external_run or outside_of(recipe, admission.updated_at)
        if outside is None:
            return self._launcher.run
        parts = self._book, self._catalog, self._launcher, admission, outside
        return Tracker(*parts, partial(self._may_leave, admission.key)).follow

    def _may_leave(self, key: Key) -> None:
        self._outside[key] = True
        self._wake()

    def _wake(self) -> None:
        self._one_recorded.set()
        self._one_recorded = trio.Event()
