"""The market's part in selling: crediting funding tasks and following the runs of its agents."""

from collections.abc import Callable

import trio

from tallynode.config.model import MarketSettings
from tallynode.journal import meta
from tallynode.journal.admissions import Admission, Terms
from tallynode.journal.market import ledger, tasks
from tallynode.journal.market.tasks import MarketPhase
from tallynode.journal.values import SECOND, Owner
from tallynode.journal.writer import Journal
from tallynode.node.market import runs
from tallynode.node.market.context import MarketContext
from tallynode.node.market.funding import Funding, funding_transfer
from tallynode.node.market.store import MarketStore
from tallynode.node.provider.store import Transaction
from tallynode.wire.a2a.documents import Brief, Record, State


class MarketSelling:
    """The provider's `MarketExtension`, on a node that hosts a market or has hosted one.

    `funding` is None once `[market]` has been taken out of the config. Funding that was already
    paid for is then still credited, and the outcome of an agent's run is still recorded.
    """

    def __init__(self, store: MarketStore, funding: Funding | None) -> None:
        self._store = store
        self._funding = funding
        self._agents_woken = trio.Event()

    def funding_terms(self, brief: Brief) -> Terms | str | None:
        return self._funding.resolve(brief) if self._funding else None

    def task_record(self, owner: Owner, task_id: str) -> Record | None:
        """Reveal only the task's state, because a `net.a2a.status` call is not signed."""

        def query(context: MarketContext) -> Record | None:
            task = tasks.get(context.db, task_id)
            if task is None or context.profile(task.client).owner != owner:
                return None
            state = _net_state(task.phase, task_id)
            return Record(Brief(task_id, ""), state, task.updated_at // SECOND)

        return self._store.read(query) if self._funding else None

    def admission_changed(self, transaction: Transaction, old: Admission, new: Admission) -> None:
        if runs.is_run(new):
            runs.run_changed(self.context(transaction), old, new)
        elif new.is_credited_to_market and not old.is_credited_to_market:
            # The claim of a funding task and its credit are one write, so neither happens alone.
            ledger.record(transaction.db, funding_transfer(new), new.updated_at)
            transaction.call_after_commit(lambda: self._store.note_change([]))
        elif new.holds_until is None:  # A slot may have become free for an agent.
            transaction.call_after_commit(self.wake_agents)

    def context(self, transaction: Transaction) -> MarketContext:
        """Return access to the market inside one of the provider's transactions."""
        context = self._store.context(transaction.db)
        transaction.call_after_commit(lambda: self._store.note_change(context.changed))
        return context

    def wake_agents(self) -> None:
        self._agents_woken.set()

    def next_wakeup(self) -> trio.Event:
        """Return an event that the next call of `wake_agents` sets."""
        self._agents_woken = trio.Event()
        return self._agents_woken


def former_market(
    journal: Journal, now_ns: Callable[[], int], random: Callable[[int], bytes]
) -> MarketSelling | None:
    """For a node with no `[market]`, return the extension if the node has ever hosted a market."""
    if journal.read(lambda db: meta.get(db, meta.MARKET_UNIT)) is None:
        return None
    return MarketSelling(MarketStore(journal, MarketSettings, now_ns, random), None)


def _net_state(phase: MarketPhase, task_id: str) -> State:
    match phase:
        case MarketPhase.SUBMITTED:
            return State("requested")
        case (
            MarketPhase.WORKING | MarketPhase.PAUSED | MarketPhase.DELIVERED | MarketPhase.DISPUTED
        ):
            return State("running")
        case MarketPhase.COMPLETED:
            return State("completed", result_ref=task_id)
        case MarketPhase.REJECTED:
            return State("failed", error="rejected")
        case MarketPhase.CANCELLED:
            return State("cancelled")
