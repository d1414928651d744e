"""Watches the unresolved queues, and tells the operator about each new entry.

An admission or an order is unresolved from the time in its `queue_from` field. Some records thus
enter a queue without any change, merely because that time has come, and so the watcher polls. It
polls a copy of the queues in memory, which also lets `status` and the metrics report their sizes
without decoding a row, even while the journal cannot be read.
"""

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Generic, NoReturn, TypeVar

import trio
from attrs import frozen

from tallynode.config.model import Config
from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order
from tallynode.journal.values import SECOND
from tallynode.journal.writer import Journal
from tallynode.node.executors.launcher import Launcher, NoAnswer
from tallynode.node.recovery import unresolved
from tallynode.node.support.logs import fields
from tallynode.wire.admin.unresolved import PayoutEntry
from tallynode.wire.json_codec import encode

log = logging.getLogger(__name__)

RecordT = TypeVar("RecordT", Admission, Order)

POLL_INTERVAL_SECS = 1.0
RETRY_SECS = 30.0  # How long to wait before an `on_unresolved` command that failed is run again.


@frozen
class Size:
    """The number of entries in an unresolved queue, and the age of the oldest entry."""

    count: int
    oldest_secs: int | None


class Queue(Generic[RecordT]):
    """The admissions, or the orders, that are unresolved or will be once their time has come."""

    def __init__(self) -> None:
        self._records: dict[Hashable, RecordT] = {}

    def load(self, records: Iterable[RecordT]) -> None:
        self._records = {record.key: record for record in records if record.queue_from is not None}

    def update(self, record: RecordT) -> None:
        """Call this with every new version of a record, after that version is on disk."""
        if record.queue_from is None:
            self._records.pop(record.key, None)
        else:
            self._records[record.key] = record

    def entries(self, now: int) -> list[RecordT]:
        """Return the records that are unresolved at `now`, in the order of their `queue_from`."""
        due = [record for record in self._records.values() if (record.queue_from or 0) <= now]
        return sorted(due, key=lambda record: record.queue_from or 0)

    def size(self, now: int) -> Size:
        ages = [max(0, now - record.updated_at) // SECOND for record in self.entries(now)]
        return Size(len(ages), max(ages, default=None))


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
        self.tasks: Queue[Admission] = Queue()
        self.orders: Queue[Order] = Queue()
        self._journal = journal
        self._launcher = launcher
        self._now = now_ns
        self._config = config
        self._payouts: tuple[PayoutEntry, ...] = ()
        # These sets hold the keys of admissions and orders, and the ids of payouts.
        self._found_last_time: set[Hashable] = set()
        self._logged: set[Hashable] = set()
        self._alerted: set[Hashable] = set()

    def reload(self) -> None:
        """Call this at the start, and after a failed commit, which may have reached the disk."""
        with suppress(JournalUnavailable):
            self.tasks.load(self._journal.read(admissions.at_stake))
            self.orders.load(self._journal.read(orders.unfinished))

    async def run(self) -> NoReturn:
        # The command runs in a child task, so that a slow command does not delay the log.
        async with trio.open_nursery() as alerts:
            while True:
                await trio.sleep(POLL_INTERVAL_SECS)
                now = self._now()
                keys = self._poll(now)
                self._log(keys - self._logged, now)
                self._logged = keys
                self._alerted &= keys
                command = self._config().on_unresolved
                if command and (new := keys - self._alerted) and not alerts.child_tasks:
                    alerts.start_soon(self._alert, command, new, self._document(new, now))

    def _poll(self, now: int) -> set[Hashable]:
        """Return the keys of the entries that both this poll and the previous one have found."""
        config = self._config()
        if config.on_unresolved is not None:  # The sender of a payout logs its own failures.
            with suppress(JournalUnavailable):
                self._payouts = self._journal.read(
                    lambda db: unresolved.payout_entries(db, now, config.assets)
                )
        found: set[Hashable] = {
            *(admission.key for admission in self.tasks.entries(now)),
            *(order.key for order in self.orders.entries(now)),
            *(payout.id for payout in self._payouts),
        }
        found_twice, self._found_last_time = found & self._found_last_time, found
        return found_twice

    def _log(self, keys: set[Hashable], now: int) -> None:
        if not keys:
            return
        for admission in self.tasks.entries(now):
            if admission.key in keys:
                reason = unresolved.task_entry(admission, now).reason
                log.warning("a task is unresolved", extra=task_log_fields(admission, reason=reason))
        for order in self.orders.entries(now):
            if order.key in keys:
                reason = unresolved.order_entry(order, now).reason
                log.warning("an order is unresolved", extra=order_log_fields(order, reason=reason))

    def _document(self, keys: set[Hashable], now: int) -> bytes:
        """Return the JSON that `on_unresolved` reads from its standard input."""
        assets = self._config().assets
        document: dict[str, object] = {
            "tasks": [
                unresolved.task_entry(admission, now, assets)
                for admission in self.tasks.entries(now)
                if admission.key in keys
            ],
            "orders": [
                unresolved.order_entry(order, now, assets)
                for order in self.orders.entries(now)
                if order.key in keys
            ],
        }
        if payouts := [payout for payout in self._payouts if payout.id in keys]:
            document["payouts"] = payouts
        return encode(document)

    async def _alert(self, command: tuple[str, ...], keys: set[Hashable], document: bytes) -> None:
        try:
            answer = await self._launcher.ask(command, str(self._config().directory), document)
        except NoAnswer as error:
            log.error("on_unresolved gave no answer, and will be run again: %s", error)
        else:
            if answer.ok:
                self._alerted |= keys
                return
            log.error("on_unresolved failed, and will be run again: %r", answer.text)
        await trio.sleep(RETRY_SECS)  # No other alert starts until this task has ended.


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
