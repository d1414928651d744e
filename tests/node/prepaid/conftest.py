"""A buyer that prepays and its seller, as whole nodes on the mock clock."""

import pytest
import trio
from attrs import evolve

from tallynode.config.model import SpendLimit
from tallynode.journal import earnings, orders, prepaid
from tallynode.journal.values import NEVER
from tallynode.node.recovery.balances import balance_entries
from tests.support.trading import paid

LIMIT = SpendLimit("mock:net", "musd", max_per_task=50, max_per_day=10**6, prepay=200)


class Prepaying:
    """Each task costs 25, and the buyer keeps up to 200 on account."""

    async def open(self, nodes, *services, **limit):
        self.nodes = nodes
        self.seller = await nodes.seller(*services or [paid()])
        self.buyer = await nodes.buyer(self.seller, spend=(evolve(LIMIT, **limit),))
        return self.seller, self.buyer

    async def buy(self, task_id="t", prompt="hi", wait=True):
        return await self.buyer.buy(self.seller, "paid", prompt, task_id, wait)

    async def withdraw(self):
        return await self.buyer.node.requester.balances.withdraw(self.seller.node_id)

    def account(self, host):
        found = host.node.journal.read(lambda db: list(prepaid.everything(db)))
        return found[0] if found else None

    def balances(self):
        """The balance in the buyer's books, and in the seller's."""
        accounts = map(self.account, (self.buyer, self.seller))
        return tuple(account.balance if account else 0 for account in accounts)

    def entries(self, host):
        now = host.now_ns()
        return host.node.journal.read(lambda db: balance_entries(db, now, host.config.assets))

    def reasons(self):
        return [
            [entry.reason for entry in self.entries(host)] for host in (self.buyer, self.seller)
        ]

    def transfers(self):
        """What has moved to the seller, and what has moved back, in the order of the transfers."""
        settler = self.seller.settler
        return [[amount for _, amount in moved] for moved in (settler.charges, settler.refunds)]

    def earned(self):
        days = self.seller.node.journal.read(lambda db: earnings.between(db, 0, NEVER))
        return sum(day.paid - day.refunded for day in days)

    def orders(self):
        return self.buyer.node.journal.read(lambda db: list(orders.everything(db)))

    async def resolve(self, host, balance):
        def record(db):
            (account,) = prepaid.everything(db)
            prepaid.save(db, account.resolved(balance, host.now_ns()))

        await host.node.journal.write(record)
        host.node.requester.balances.resume()
        await trio.sleep(1)


@pytest.fixture
def pair():
    return Prepaying()
