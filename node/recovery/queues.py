"""Watches the unresolved queues, and tells the operator about each new entry.

An admission or an order is unresolved from the time in its `queue_from` field. Some records thus
enter a queue without any change, merely because that time has come, and so the watcher polls. It
polls only the records that it has not reported yet. An entry that was reported stays in the journal
alone, and costs no memory and no time while it waits.
"""

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Generic, NoReturn

import trio
from attrs import frozen

from tallynode.config.model import Config
from tallynode.journal.admissions import Admission
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order
from tallynode.journal.queues import ORDERS, TASKS, QueueTable, RecordT
from tallynode.journal.values import NEVER, SECOND
from tallynode.journal.writer import Journal
from tallynode.node.executors.launcher import Launcher, NoAnswer, Program
from tallynode.node.recovery import unresolved
from tallynode.node.recovery.balances import balance_entries
from tallynode.node.support.logs import fields
from tallynode.wire.admin.unresolved import BalanceEntry, PayoutEntry, UnresolvedQueues
from tallynode.wire.json_codec import encode

log = logging.getLogger(__name__)

POLL_INTERVAL_SECS = 1.0
RETRY_SECS = 30.0  # How long to wait before an `on_unresolved` command that failed is run again.
MAX_LOGGED = 100  # Of the entries that a start finds in one queue, this many are logged one by one.
PAGE = 500  # The most entries of one queue that are read at once, or given to one alert.
MAX_UNALERTED = 2000  # Beyond this, the keys are dropped and the whole queue is alerted again.
OLDEST_AMONG = 32  # The oldest entry is looked for among the records that were created first.


@frozen
class Size:
    """The number of entries in an unresolved queue, and the age of the oldest entry."""

    count: int
    oldest_secs: int | None


class Queue(Generic[RecordT]):
    """One unresolved queue: its size, and the entries that the operator has not been told of."""

    def __init__(self, journal: Journal, table: QueueTable[RecordT]) -> None:
        self._journal = journal
        self._table: QueueTable[RecordT] = table
        self._unreported: dict[Hashable, RecordT] = {}
        self._found_last_time: set[Hashable] = set()
        self._last_change_at = 0
        # After a failed commit: records that changed after this time may not have been announced.
        self._missed_after: int | None = None
        self._unalerted: dict[Hashable, None] = {}  # This is a set that keeps its order.
        self._alert_after: int | None = 0  # Every entry after this position needs an alert too.
        self._last_size = Size(0, None)

    def start(self, now: int) -> None:
        """Raises JournalUnavailable."""
        upcoming = self._journal.read(lambda db: self._table.upcoming(db, now))
        self._unreported = {record.key: record for record in upcoming}
        self._last_change_at = now

    def commit_failed(self) -> None:
        if self._missed_after is None:
            self._missed_after = self._last_change_at

    def update(self, old: RecordT | None, new: RecordT) -> None:
        """Call this with every change of a record, after that change is on disk."""
        self._last_change_at = max(self._last_change_at, new.updated_at)
        if new.queue_from is None:
            self._unreported.pop(new.key, None)
            return
        was_reported = old and old.queue_from is not None and new.key not in self._unreported
        if not was_reported or new.queue_from > new.updated_at:
            self._unreported[new.key] = new

    def size(self, now: int) -> Size:
        """While the journal cannot be read, return the best that is known without it."""
        try:
            count, first = self.first(now, OLDEST_AMONG)
        except JournalUnavailable:
            due = self._due(now)
            return max(self._last_size, _size(len(due), due, now), key=lambda size: size.count)
        self._last_size = _size(count, first, now)
        return self._last_size

    def first(self, now: int, limit: int) -> tuple[int, list[RecordT]]:
        """Return the number of entries, and the first of them. Raises JournalUnavailable."""
        count = self._journal.read(lambda db: self._table.count(db, now))
        return count, [record for _, record in self._page(now, 0, limit)]

    def reported(self, records: list[RecordT]) -> list[RecordT]:
        """Leave out the records that `take_new` has yet to return."""
        return [record for record in records if record.key not in self._unreported]

    async def take_new(self, now: int) -> list[RecordT]:
        """Return the unreported entries that both this poll and the previous one have found."""
        if self._missed_after is not None and self._journal.failure is None:
            with suppress(JournalUnavailable):
                await self._find_missed(self._missed_after)
                self._missed_after = None
        due = self._due(now)
        new = [record for record in due if record.key in self._found_last_time]
        self._found_last_time = {record.key for record in due}
        for record in new:
            del self._unreported[record.key]
            self._found_last_time.remove(record.key)
            self._unalerted[record.key] = None
        if len(self._unalerted) > MAX_UNALERTED:
            self._unalerted, self._alert_after = {}, 0
        return new

    def next_alert(self, now: int) -> tuple[list[RecordT], Callable[[], None]]:
        """Return entries that need an alert, and a function to call once the alert has succeeded.

        Raises JournalUnavailable.
        """
        after = self._alert_after
        keys: list[Hashable] = list(self._unalerted)[:PAGE]
        rows = [] if after is None else self._page(now, after, PAGE)
        records = [record for _, record in rows]
        records += filter(None, (self._get(key) for key in keys))
        entries: dict[Hashable, RecordT] = {
            record.key: record
            for record in records
            if _is_due(record, now) and record.key not in self._unreported
        }

        def confirm() -> None:
            for key in (*keys, *entries):
                self._unalerted.pop(key, None)
            if self._alert_after == after:
                self._alert_after = rows[-1][0] if len(rows) == PAGE else None

        return list(entries.values()), confirm

    def _due(self, now: int) -> list[RecordT]:
        return [record for record in self._unreported.values() if _is_due(record, now)]

    def _get(self, key: Hashable) -> RecordT | None:
        return self._journal.read(lambda db: self._table.get(db, key))

    def _page(self, now: int, after: int, limit: int) -> list[tuple[int, RecordT]]:
        return self._journal.read(lambda db: self._table.page(db, now, after, limit))

    async def _find_missed(self, changed_after: int) -> None:
        """Catch up with a commit that reported a failure, and reached the disk nevertheless."""
        for key in list(self._unreported):
            if (record := self._get(key)) is None or record.queue_from is None:
                del self._unreported[key]
        position = 0
        while rows := self._page(NEVER, position, PAGE):
            position = rows[-1][0]
            for _, record in rows:
                if record.updated_at > changed_after:
                    self._unreported[record.key] = record
            await trio.lowlevel.checkpoint()


def _is_due(record: Admission | Order, now: int) -> bool:
    return record.queue_from is not None and record.queue_from <= now


def _size(count: int, records: Iterable[Admission | Order], now: int) -> Size:
    ages = [max(0, now - record.updated_at) // SECOND for record in records]
    return Size(count, max(ages, default=None))


class QueueWatcher:
    """Logs each new unresolved entry, and passes it to the operator's `on_unresolved` command.

    An entry is reported only when two polls in a row have found it, so that a refund which is
    confirmed at once does not alert anybody. After a restart, every entry is reported again.
    """

    def __init__(
        self,
        journal: Journal,
        launcher: Launcher,
        now_ns: Callable[[], int],
        config: Callable[[], Config],
    ) -> None:
        self.tasks = Queue(journal, TASKS)
        self.orders = Queue(journal, ORDERS)
        self._journal = journal
        self._launcher = launcher
        self._now = now_ns
        self._config = config
        self._has_started = False
        self._others_last_time: set[str] = set()  # These two hold payouts and balances.
        self._others_alerted: set[str] = set()

    def reload(self) -> None:
        """Call this at the start, and after a failed commit, which may have reached the disk."""
        if self._has_started:
            self.tasks.commit_failed()
            self.orders.commit_failed()
            return
        with suppress(JournalUnavailable):
            self.tasks.start(self._now())
            self.orders.start(self._now())
            self._has_started = True

    async def run(self) -> NoReturn:
        await trio.sleep(2 * POLL_INTERVAL_SECS)  # As long as two polls give a prompt refund.
        with suppress(JournalUnavailable):
            self._log_backlog(self._now())
        # The command runs in a child task, so that a slow command does not delay the log.
        async with trio.open_nursery() as alerts:
            while True:
                now = self._now()
                _log_entries(await self.tasks.take_new(now), await self.orders.take_new(now), now)
                if (command := self._config().on_unresolved) and not alerts.child_tasks:
                    alerts.start_soon(self._alert, command)
                await trio.sleep(POLL_INTERVAL_SECS)

    def _log_backlog(self, now: int) -> None:
        task_count, tasks = self.tasks.first(now, MAX_LOGGED)
        order_count, orders = self.orders.first(now, MAX_LOGGED)
        _log_entries(self.tasks.reported(tasks), self.orders.reported(orders), now)
        if more := task_count - len(tasks) + order_count - len(orders):
            log.warning("%d more tasks and orders are unresolved; see `unresolved`", more)

    def _new_payouts_and_balances(self, now: int) -> tuple[list[PayoutEntry], list[BalanceEntry]]:
        """Such entries are logged where they arise, so they are read here only for an alert."""
        assets = self._config().assets
        payouts = self._journal.read(lambda db: unresolved.payout_entries(db, now, assets))
        balances = self._journal.read(lambda db: balance_entries(db, now, assets))
        found = {*map(_name, payouts), *map(_name, balances)}
        found_twice, self._others_last_time = found & self._others_last_time, found
        self._others_alerted &= found
        new = found_twice - self._others_alerted
        return (
            [payout for payout in payouts if _name(payout) in new],
            [balance for balance in balances if _name(balance) in new],
        )

    async def _alert(self, command: tuple[str, ...]) -> None:
        """Give the command the entries that it has not had yet, if there are any."""
        now, assets = self._now(), self._config().assets
        try:
            tasks, confirm_tasks = self.tasks.next_alert(now)
            orders, confirm_orders = self.orders.next_alert(now)
            payouts, balances = self._new_payouts_and_balances(now)
        except JournalUnavailable:
            return
        if tasks or orders or payouts or balances:
            document = UnresolvedQueues(
                [unresolved.task_entry(admission, now, assets) for admission in tasks],
                [unresolved.order_entry(order, now, assets) for order in orders],
                tuple(payouts),
                tuple(balances),
            )
            if not await self._run_command(command, encode(document)):
                await trio.sleep(RETRY_SECS)  # No other alert starts until this task has ended.
                return
        confirm_tasks()
        confirm_orders()
        self._others_alerted |= {*map(_name, payouts), *map(_name, balances)}

    async def _run_command(self, command: tuple[str, ...], document: bytes) -> bool:
        # The program is the operator's own, and may use the admin socket, so it has no sandbox.
        program = Program(kind="command", argv=command, directory=str(self._config().directory))
        try:
            answer = await self._launcher.ask(program, document)
        except NoAnswer as error:
            log.error("on_unresolved gave no answer, and will be run again: %s", error)
            return False
        if not answer.ok:
            log.error("on_unresolved failed, and will be run again: %r", answer.text)
        return answer.ok


def _name(entry: PayoutEntry | BalanceEntry) -> str:
    if isinstance(entry, PayoutEntry):
        return entry.id
    return f"{entry.side} {entry.peer} {entry.network} {entry.asset} {entry.reason}"


def _log_entries(tasks: list[Admission], orders: list[Order], now: int) -> None:
    for admission in tasks:
        reason = unresolved.task_entry(admission, now).reason
        log.warning("a task is unresolved", extra=task_log_fields(admission, reason=reason))
    for order in orders:
        reason = unresolved.order_entry(order, now).reason
        log.warning("an order is unresolved", extra=order_log_fields(order, reason=reason))


def task_log_fields(admission: Admission, **more: object) -> dict[str, object]:
    """Return the `extra` of a log record about a sold task."""
    return fields(
        task_id=admission.task_id,
        owner=admission.owner,
        service=admission.service,
        price=admission.payment and admission.payment.price,
        **more,
    )


def order_log_fields(order: Order, **more: object) -> dict[str, object]:
    """Return the `extra` of a log record about a bought task."""
    return fields(
        task_id=order.brief.task_id,
        peer=order.provider,
        service=order.brief.service,
        price=order.quoted and order.quoted.price,
        **more,
    )
