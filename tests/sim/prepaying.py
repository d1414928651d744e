"""The seeds in which buyers prepay: their config, their users, and the faults of vouchers."""

import random
from contextlib import suppress

import msgpack
import trio
from attrs import evolve

from tallynode.journal import prepaid as accounts
from tallynode.node.access.guard import Denied
from tallynode.wire.a2a.documents import Brief
from tests.sim import faults
from tests.sim.checker import DAY_NS
from tests.sim.prepaid_checks import voucher_call
from tests.sim.work import prompt_for

SHARE_OF_SEEDS = 0.4
# This is the chance that a seller meets one more copy of a voucher, in a seed that has the fault.
COPY_CHANCES = {"voucher replayed": 0.4, "voucher sent with another brief": 0.15}
_PREPAY = (1200, 2300, 2300, 3400, 3400, 6000)  # Most tasks cost a little over 1,000.
_IDLE_SECS = (1, 3, 3600, 3600, 3600)
# A wait is rare, because the simulated seconds in which nothing happens cost CPU time too.
_WAYS_TO_RETURN = (*["withdraw"] * 5, *["restart the buyer", "restart the seller"] * 2, "wait")


class Prepaying:
    """Decides who prepays. It has its own generator, and so leaves the other seeds as they are."""

    def __init__(self, sim, seed, names):
        self._sim, self._rng = sim, random.Random(f"prepaying {seed}")
        rng = self._rng
        self.buyers = rng.sample(names, rng.randint(1, 3)) if rng.random() < SHARE_OF_SEEDS else []
        self.chances = {
            fault: chance for fault, chance in COPY_CHANCES.items() if rng.random() < 0.7
        }
        self._way_to_return = rng.choice(_WAYS_TO_RETURN)
        self._returning_since = None

    def limit(self, name, limit):
        """Return a node's `[[spend]]` entry, with `prepay` if that node prepays."""
        if name not in self.buyers:
            return limit
        choose = self._rng.choice
        return evolve(limit, prepay=choose(_PREPAY), prepay_idle_secs=choose(_IDLE_SECS))

    # While faults last.

    def visits(self):
        """Return the functions and the arguments of what the users of one account do."""
        if not self.buyers:
            return []
        rng, hosts = self._rng, self._sim.hosts
        buyer = hosts[rng.choice(self.buyers)]
        seller = rng.choice([host for host in hosts.values() if host is not buyer])
        return [(self._use_balance, buyer, seller)]

    async def _use_balance(self, buyer, seller):
        """Buy several tasks, some at once, while the balance is withdrawn or its config changes."""
        rng, sim = self._rng, self._sim

        async def buy(task_id):
            ending = rng.choice(("completed",) * 4 + ("failed", "lost"))
            prompt = prompt_for(buyer, ending, rng.choice((0.001, 0.02, 0.3)), 0, rng.randrange(99))
            brief = Brief(task_id, prompt, service="paid")
            trade = sim.checker.trade(seller.name, buyer.name, task_id)
            order = await buyer.do(
                f"buy: {trade}", lambda node: node.requester.buy(seller.node_id, brief, wait=True)
            )
            if order:
                sim.checker.bought(buyer, trade, order)

        async def cancel(task_id):
            key = seller.node_id, task_id
            await buyer.do(f"cancel: {task_id}", lambda node: node.requester.steps.cancel(key))

        async def disturb(task_id):
            await trio.sleep(rng.choice((0, 0.005, 0.02, 0.1, 0.5)))
            act = rng.choice(("withdraw", "withdraw", "cancel", "reload", "reload", "fault"))
            if act == "withdraw":
                await _withdraw(buyer, seller)
            elif act == "cancel":
                await cancel(task_id)
            elif act == "reload":
                self._reload(buyer, seller)
            elif sim.faults_enabled:
                fault = rng.choice((faults.crash, faults.reload, _let_a_month_pass))
                await fault(sim, rng.choice((buyer, seller)))

        async with trio.open_nursery() as nursery:
            for number in range(rng.randint(2, 4)):
                if rng.random() < 0.4:
                    nursery.start_soon(disturb, f"p{number}")
                if rng.random() < 0.35:
                    nursery.start_soon(buy, f"p{number}")
                else:
                    await buy(f"p{number}")

    def _reload(self, buyer, seller):
        change = self._rng.choice(("prepay changed", "prepay removed", "accept_prepaid"))
        if change == "accept_prepaid":
            self._sim.note(seller, "reload", change)
            seller.configure(evolve(seller.config, accept_prepaid=not seller.config.accept_prepaid))
            return
        self._sim.note(buyer, "reload", change)
        limit = evolve(buyer.config.spend[0], prepay=0)
        limit = limit if change == "prepay removed" else self.limit(buyer.name, limit)
        buyer.configure(evolve(buyer.config, spend=(limit,)))

    async def copy_voucher(self, host, handler, request):
        """Give a seller more copies of a call that holds a voucher, before or after that call.

        Only the process that got the call gets a copy, as with a call that is held up on its way.
        """
        sim, rng = self._sim, self._rng
        if (call := voucher_call(request.body)) is None or host.node is None:
            return

        async def deliver(body, delay_secs):
            await trio.sleep(delay_secs)
            with suppress(Denied):
                await handler(evolve(request, body=body))

        if sim.injects("voucher replayed"):
            replay = msgpack.packb(call | {"revoke": False})
            host.node.nursery.start_soon(deliver, replay, rng.choice((0, 0.002, 0.05, 0.5, 3)))
        if sim.injects("voucher sent with another brief"):
            field = rng.choice(("task_id", "prompt"))
            brief = call["brief"] | {field: call["brief"][field] + "0"}
            host.node.nursery.start_soon(deliver, msgpack.packb(call | {"brief": brief}), 0)
            await trio.sleep(rng.choice((0, 0.01)))

    # In the end.

    async def return_balances(self, sim):
        """Bring every balance back, in the seed's one way. This is called until all are back."""
        hosts, now = sim.hosts, trio.current_time()
        open_accounts = [
            (host, hosts[peer], row)
            for host in hosts.values()
            for (role, peer), row in host.rows.accounts.items()
            if role == "requester" and not row.is_empty
        ]
        for buyer, seller, row in open_accounts:
            if row.is_disputed:
                await _correct(sim, buyer, seller)
        if self._returning_since is not None and now < self._returning_since + 70:
            return
        self._returning_since = now
        sim.note(None, "balances return", self._way_to_return)
        if self._way_to_return != "withdraw":
            sim.epoch_ns += 31 * DAY_NS
        for buyer, seller, _ in open_accounts:
            if self._way_to_return == "withdraw":
                await _withdraw(buyer, seller)
            elif self._way_to_return != "wait":  # A daemon looks at its accounts when it starts.
                host = buyer if self._way_to_return == "restart the buyer" else seller
                host.crash("at any moment")


async def _withdraw(buyer, seller):
    await buyer.do(
        f"withdraw: at {seller.name}", lambda node: node.requester.balances.withdraw(seller.node_id)
    )


async def _let_a_month_pass(sim, host):
    """A seller that starts a month later returns the balances that it holds, unasked."""
    sim.note(None, "fault", "a month passes")
    sim.move_clocks(31 * DAY_NS)
    host.crash("at any moment")


async def _correct(sim, buyer, seller):
    """Do what `prepaid resolve` does, with the balance that the buyer really has."""

    def record(db):
        for account in accounts.with_peer(db, seller.node_id):
            if account.key.role == "requester" and account.is_disputed:
                balance = account.balance - int(account.details.evidence.difference)
                accounts.save(db, account.resolved(balance, buyer.now_ns()))

    async def command(node):
        await node.journal.write(record)
        node.requester.balances.resume()

    await buyer.do(f"prepaid resolve: at {seller.name}", command)
