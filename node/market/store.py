"""Runs each market request as one read or one transaction, whichever interface it came by."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

import msgspec
import trio
from attrs import evolve
from blake3 import blake3

from tallynode.config.model import MarketSettings
from tallynode.journal import admissions, meta
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market import ledger, replies, tasks
from tallynode.journal.market.tasks import MarketTask
from tallynode.journal.values import LOCAL, Owner, day_of
from tallynode.journal.writer import Journal
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.market import actions, files, runs
from tallynode.node.market.context import Caller, MarketContext
from tallynode.node.market.operations import DO, Operation, P, R
from tallynode.node.market.rules import Action
from tallynode.node.market.tasks import mark_read
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import MAX_KEY_LENGTH, NEWER_FIELDS, Fetch, Request, Show
from tallynode.wire.admin.market_views import Artifact, Thread
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import funding

T = TypeVar("T")

DEADLINE_POLL_SECS = 0.5
_DEADLINE_BATCH = 50

# The market shares the journal's disk with the node's sales, so its users may store only this much
# in one day. The quota is for all users together, because anybody can make a new key.
MAX_BYTES_PER_DAY = 1 << 30
ROW_BYTES = 1024  # Roughly what a write stores in addition to its own text.


class MarketStore:
    """Reads and changes the market's records.

    `on_change` is called once a write is on disk, with the tasks that the write changed.
    """

    def __init__(
        self,
        journal: Journal,
        settings: Callable[[], MarketSettings],
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
        wallet: Callable[[], str | None] = lambda: None,
        artifact_store: ArtifactStore | None = None,
        on_change: Callable[[list[MarketTask]], None] = lambda changed: None,
    ) -> None:
        self.next_change = trio.Event()  # The next write sets this event, and then replaces it.
        self._on_change = on_change
        self._journal = journal
        self._settings = settings
        self._now = now_ns
        self._random = random
        self._wallet = wallet
        self._files = artifact_store

    async def perform(
        self,
        operation: Operation[P, R],
        params: P,
        caller: Caller,
        key: str | None = None,
        uploader: Owner = LOCAL,
    ) -> R:
        """Perform an operation for `caller`, or raise Refused.

        `key` is an idempotency key. A write that repeats one of the caller's keys has no effect,
        and gets the first reply again. `uploader` owns the files that the request names.
        """
        if not operation.writes:
            return await self._perform_read(operation, params, caller)
        request = _encoded(operation.name, params)

        def run(context: MarketContext) -> R:
            if caller is not None:
                _charge_quota(context, len(request), on_a_task=operation is DO)
            return operation.run(evolve(context, uploader=uploader), params)

        if key is None:
            return await self.change(run, caller)
        if not 0 < len(key) <= MAX_KEY_LENGTH:
            raise Refused("bad_request", f"an idempotency key has 1 to {MAX_KEY_LENGTH} characters")
        key_owner = "operator" if caller is None else f"{caller.kind}:{caller.id.hex()}"
        key_owner += f"/{(getattr(params, 'actor', None) or '').lower()}"
        fingerprint = blake3(request).digest()

        def run_once(context: MarketContext) -> R:
            if (earlier := replies.get(context.db, key_owner, key)) is None:
                reply = run(context)
                replies.put(context.db, key_owner, key, fingerprint, dump(reply))
                return reply
            if earlier[0] != fingerprint:
                raise Refused("key_reused", f"the key {key!r} was used for another request")
            return load(earlier[1], operation.reply)

        return await self.change(run_once, caller)

    async def _perform_read(self, operation: Operation[P, R], params: P, caller: Caller) -> R:
        """Run a query, and then do what the query itself cannot: read a file, or mark as read."""
        await trio.lowlevel.checkpoint()
        reply = self.read(lambda context: operation.run(context, params), caller)
        if isinstance(params, Fetch) and isinstance(reply, Artifact) and reply.ref:
            _, stored = self.read(lambda context: files.locate(context, params), caller)
            if stored and self._files:
                reply.data = await self._files.content(stored).read(*files.wanted_range(params))
        elif isinstance(params, Show) and isinstance(reply, Thread) and not params.peek:
            last_seen = reply.thread[-1].number if reply.thread else 0
            if last_seen > reply.version - reply.unread:
                # A task can still be read while the journal takes no writes.
                with suppress(JournalUnavailable):
                    await self.change(lambda context: mark_read(context, params, last_seen), caller)
        return reply

    def record_unit(self, db: Db) -> bool:
        """Store the configured unit. Return False if the ledger already has entries in another.

        Changing the unit would turn credits into money, or money into credits.
        """
        settings = self._settings()
        unit = f"{settings.network} {settings.asset}".encode() if settings.asset else b"credits"
        if meta.get(db, meta.MARKET_UNIT) != unit:
            if ledger.has_entries(db) or admissions.any_of(db, funding.SERVICE_ID):
                return False
            meta.put(db, meta.MARKET_UNIT, unit)
        return True

    def context(self, db: Db, caller: Caller = None) -> MarketContext:
        return MarketContext(
            db, self._now(), caller, self._settings(), self._random, self._wallet, self._files
        )

    def read(self, query: Callable[[MarketContext], T], caller: Caller = None) -> T:
        return self._journal.read(lambda db: query(self.context(db, caller)))

    async def change(self, decide: Callable[[MarketContext], T], caller: Caller = None) -> T:
        changed: list[MarketTask] = []

        def transaction(db: Db) -> T:
            context = self.context(db, caller)
            result = decide(context)
            for task in {task.id: task for task in context.changed}.values():
                runs.task_changed(context, task)
            changed.extend(context.changed)
            return result

        return await self._journal.write(transaction, lambda: self.note_change(changed))

    def note_change(self, changed: list[MarketTask]) -> None:
        """Call this after each write to the market's records is on disk."""
        self.next_change.set()
        self.next_change = trio.Event()
        self._on_change(changed)

    async def enforce_deadlines(self) -> NoReturn:
        """Mark work that is overdue, and accept work that its client has not reviewed in time."""
        while True:
            with suppress(JournalUnavailable, Refused):
                while self.read(_has_passed_deadline):
                    await self.change(apply_deadlines)
            await trio.sleep(DEADLINE_POLL_SECS)


def _encoded(name: str, params: Request) -> bytes:
    """Leave out unused newer fields, so that a key that 0.1.0 stored still matches its request."""
    fields = msgspec.to_builtins(params, builtin_types=(bytes,))
    unused = [field for field in NEWER_FIELDS.get(name, ()) if fields[field] is None]
    return dump([name, {field: value for field, value in fields.items() if field not in unused}])


def _charge_quota(context: MarketContext, size: int, *, on_a_task: bool) -> None:
    """Count a write against the day's quota, or raise Refused.

    Short actions on tasks are taken even past the quota, so that open work can still end.
    """
    stored = meta.get(context.db, meta.MARKET_QUOTA)
    day, used = load(stored, tuple[int, int]) if isinstance(stored, bytes) else (0, 0)
    today = day_of(context.now)
    used = (used if day == today else 0) + ROW_BYTES + size
    if used > MAX_BYTES_PER_DAY and not (on_a_task and size <= ROW_BYTES):
        raise Refused("quota", "the market has stored all that it takes in one day (UTC)")
    meta.put(context.db, meta.MARKET_QUOTA, dump((today, used)))


def _has_passed_deadline(context: MarketContext) -> bool:
    db, now = context.db, context.now
    return bool(tasks.past_review_deadline(db, now, 1) or tasks.past_work_deadline(db, now, 1))


def apply_deadlines(context: MarketContext) -> None:
    for task in tasks.past_review_deadline(context.db, context.now, _DEADLINE_BATCH):
        accept, reason = Action("accept"), "The review deadline passed."
        actions.perform(context, task, "client", accept, reason, by_market=True, is_news=True)
    for task in tasks.past_work_deadline(context.db, context.now, _DEADLINE_BATCH):
        actions.mark_overdue(context, task)
