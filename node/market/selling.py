"""The market's part in selling: crediting funding tasks and following the runs of its agents."""

import trio

from tallynode.journal.admissions import Admission, Terms
from tallynode.journal.market import ledger
from tallynode.journal.values import Owner
from tallynode.node.market import runs
from tallynode.node.market.context import Visit
from tallynode.node.market.funding import Funding
from tallynode.node.market.market import Market
from tallynode.node.market.rpc.status import market_record
from tallynode.node.provider.store import Transaction
from tallynode.wire.a2a.documents import Brief, Record


class MarketSelling:
    """The provider's `MarketExtension`, on a node that hosts a market or has hosted one.

    `funding` is None once `[market]` has been taken out of the config. Funding that was already
    paid for is then still credited, and the outcome of an agent's run is still recorded.
    """

    def __init__(self, market: Market, funding: Funding | None) -> None:
        self._market = market
        self._funding = funding
        self._agents_woken = trio.Event()

    def funding_terms(self, brief: Brief) -> Terms | str | None:
        return self._funding.resolve(brief) if self._funding else None

    def task_record(self, owner: Owner, task_id: str) -> Record | None:
        return market_record(self._market, owner, task_id) if self._funding else None

    def admission_changed(self, transaction: Transaction, old: Admission, new: Admission) -> None:
        if runs.is_run(new):
            runs.run_changed(self.context(transaction), old, new)
        elif new.is_credited and not old.is_credited:
            # The claim of a funding task and its credit are one write, so neither happens alone.
            ledger.book(transaction.db, ledger.funding_of(new), new.updated_at)
            transaction.call_after_commit(lambda: self._market.announce([]))
        elif new.holds_until is None:  # A slot may have become free for an agent.
            transaction.call_after_commit(self.wake_agents)

    def context(self, transaction: Transaction) -> Visit:
        """Return access to the market inside one of the provider's transactions."""
        visit = self._market.own_visit(transaction.db)
        transaction.call_after_commit(lambda: self._market.announce(visit.changed))
        return visit

    def wake_agents(self) -> None:
        self._agents_woken.set()

    def next_wakeup(self) -> trio.Event:
        """Return an event that the next call of `wake_agents` sets."""
        self._agents_woken = trio.Event()
        return self._agents_woken
