"""The authority behind every door: each request is one read, or one transaction."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

import trio
from blake3 import blake3

from tallynode.config.model import MarketSettings
from tallynode.journal import admissions, meta
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market import deals, ledger, replies
from tallynode.journal.market.records import Deal
from tallynode.journal.writer import Journal
from tallynode.node.market import quota, runs, tasks
from tallynode.node.market.context import Caller, Visit
from tallynode.node.market.operations import DO, Operation, P, R
from tallynode.node.market.rules import Move
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import MAX_KEY_LENGTH
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import funding

T = TypeVar("T")

REVIEW_EVERY_SECS = 0.5
_REVIEW_BATCH = 50


class Market:
    def __init__(
        self,
        journal: Journal,
        settings: Callable[[], MarketSettings | None],
        now_ns: Callable[[], int],
        random: Callable[[int], bytes],
    ) -> None:
        # Called after each write is on disk, with the tasks that it changed, if any.
        self.listeners: list[Callable[[list[Deal]], None]] = []
        self._journal = journal
        self._settings = settings
        self._now = now_ns
        self._random = random

    async def perform(
        self, operation: Operation[P, R], params: P, caller: Caller, key: str | None = None
    ) -> R:
        """A write that repeats a caller's `key` acts once, and gets the first reply again."""
        if not operation.writes:
            await trio.lowlevel.checkpoint()
            return self.read(lambda visit: operation.run(visit, params), caller)
        request = dump([operation.name, params])

        def run(visit: Visit) -> R:
            if caller is not None:
                quota.charge(visit, len(request), on_a_task=operation is DO)
            return operation.run(visit, params)

        if key is None:
            return await self.change(run, caller)
        if not 0 < len(key) <= MAX_KEY_LENGTH:
            raise Refused("bad_request", f"an idempotency key has 1 to {MAX_KEY_LENGTH} characters")
        who = "operator" if caller is None else f"{caller.kind}:{caller.id.hex()}"
        who += f"/{(getattr(params, 'actor', None) or '').lower()}"
        fingerprint = blake3(request).digest()

        def once(visit: Visit) -> R:
            if (earlier := replies.get(visit.db, who, key)) is None:
                reply = run(visit)
                replies.put(visit.db, who, key, fingerprint, dump(reply))
                return reply
            if earlier[0] != fingerprint:
                raise Refused("key_reused", f"the key {key!r} was used for another request")
            return load(earlier[1], operation.reply)

        return await self.change(once, caller)

    def fix_unit(self, db: Db) -> bool:
        """False if the ledger is in another unit: credits must not turn into money, nor back."""
        settings = self.visit(db).settings
        unit = f"{settings.network} {settings.asset}".encode() if settings.asset else b"credits"
        if meta.get(db, meta.MARKET_UNIT) != unit:
            if ledger.has_bookings(db) or admissions.any_of(db, funding.SERVICE_ID):
                return False
            meta.put(db, meta.MARKET_UNIT, unit)
        return True

    def visit(self, db: Db, caller: Caller = None) -> Visit:
        if (settings := self._settings()) is None:
            raise Refused(
                "no_market", "this node hosts no market; it has no [market] in its config"
            )
        return Visit(db, self._now(), caller, settings, self._random)

    def own_visit(self, db: Db) -> Visit:
        """For the end of an agent's run, which is recorded even if [market] has been taken out."""
        return Visit(db, self._now(), None, self._settings() or MarketSettings(), self._random)

    def read(self, look: Callable[[Visit], T], caller: Caller = None) -> T:
        return self._journal.read(lambda db: look(self.visit(db, caller)))

    async def change(self, decide: Callable[[Visit], T], caller: Caller = None) -> T:
        changed: list[Deal] = []

        def transaction(db: Db) -> T:
            visit = self.visit(db, caller)
            result = decide(visit)
            for deal in {it.id: it for it in visit.changed}.values():
                runs.task_changed(visit, deal)
            changed.extend(visit.changed)
            return result

        return await self._journal.write(transaction, lambda: self.announce(changed))

    def announce(self, changed: list[Deal]) -> None:
        for listener in tuple(self.listeners):
            listener(changed)

    async def enforce_deadlines(self) -> NoReturn:
        """Accept delivered work that its client has ignored for `review_secs`."""
        while True:
            with suppress(JournalUnavailable, Refused):
                while self.read(lambda visit: deals.overdue(visit.db, visit.now, 1)):
                    await self.change(_accept_overdue)
            await trio.sleep(REVIEW_EVERY_SECS)


def _accept_overdue(visit: Visit) -> None:
    for deal in deals.overdue(visit.db, visit.now, _REVIEW_BATCH):
        reason = "The review deadline passed."
        tasks.perform(visit, deal, "client", Move("accept"), reason, by_market=True)
