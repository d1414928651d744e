"""The simulation with a real token, where the chain and the facilitator are what fails."""

import base64
import json
from functools import lru_cache
from types import SimpleNamespace

import trio
from attrs import evolve

from tallynode.journal.values import SECOND
from tallynode.node.chain.reader import Block, TokenTransfer
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.payments import evm
from tests.sim import users
from tests.sim.simulation import Simulation
from tests.sim.work import prompt_for
from tests.support import settling
from tests.support.chain import ASSET, NETWORK, TOKEN, Wallet
from tests.support.memory_chain import BLOCK_SECS, MemoryChain, Reverted, opened
from tests.support.settling import MemoryFacilitator

_CHANCES = {
    "facilitator down": 0.15,
    "facilitator limits": 0.1,
    "facilitator hangs": 0.1,
    "facilitator lies": 0.25,
    "facilitator refuses": 0.2,
    "facilitator mines late": 0.3,
    "chain down": 0.1,
    "chain reorganizes": 0.1,
}
_PLENTY = 10**6
_FAULTY_SECS = 15


@lru_cache
def _in_token(price, wallet):
    fixed = settling.price(price.amount, wallet.address)
    return evolve(fixed, per_kib=price.per_kib, metered=price.metered)


def _authorization_in(pay_call):
    return opened(base64.b64decode(json.loads(pay_call)["payload_b64"]))[1]


class Chain(MemoryChain):
    """Its clock is the true one, from which a node's may stray."""

    def __init__(self, sim):
        super().__init__(TOKEN)
        self._sim, self._genesis = sim, sim.epoch_ns // SECOND
        self.down = lambda: sim.injects("chain down")

    @property
    def head(self):
        now = (self._sim.epoch_ns + round(trio.current_time() * SECOND)) // SECOND
        return self._numbered((now - self._genesis) // BLOCK_SECS)

    def _numbered(self, number):
        return Block(number, self._genesis + number * BLOCK_SECS)

    async def block(self, number=None):
        head = await super().block()
        return head if number is None else self._numbered(number)

    def execute(self, asset, authorization, signature):
        transaction = super().execute(asset, authorization, signature)
        self._sim.moved(authorization)
        return transaction


class Void:
    """The quotes whose authorizations can move no money. Adding one cancels it, as its payer."""

    def __init__(self, sim):
        self._sim, self._cancelled = sim, set()

    def add(self, quote_id):
        self._cancelled.add(quote_id)
        for wallet in self._sim.wallets.values() if quote_id else ():
            nonce = evm.payment_nonce(quote_id, wallet.address)
            self._sim.chain.cancel(ASSET, wallet.address, nonce)

    def __contains__(self, quote_id):
        sim = self._sim
        if quote_id in self._cancelled:
            return True
        ends = (
            authorization.valid_before
            for name, authorization in sim.authorizations()
            if name == quote_id
        )
        return quote_id not in sim.ledger.charged and max(ends) <= sim.chain.head.time


class Facilitator(MemoryFacilitator):
    def __init__(self, sim, host):
        super().__init__(sim.chain)
        self._sim, self._host = sim, host

    async def request(self, method, url, *, body=None, **more):
        await trio.lowlevel.checkpoint_if_cancelled()
        if body is not None:
            payload = json.dumps(json.loads(body)["paymentPayload"]).encode()
            self._sim.shown(self._host, url.rpartition("/")[2], opened(payload)[1])
            if url.endswith("/settle") and self._sim.injects("facilitator mines late"):
                self._sim.mempool.append(
                    (trio.current_time() + self._sim.rng.uniform(0, 70), payload)
                )
                body = body.replace(b'"signature":"0x', b'"signature":"0x00')  # So it fails now.
        return await super().request(method, url, body=body, **more)

    async def fault_at(self, step):
        sim = self._sim
        if step in ("settle", "settled"):
            self._host.may_crash(
                "before moving money" if step == "settle" else "after moving money"
            )
        await trio.sleep(sim.rng.uniform(0.5, 4) if sim.injects("settler slow") else 0.003)
        await trio.lowlevel.checkpoint_if_cancelled()
        if step == "supported" and sim.rng.random() < 0.8:  # Or few would get as far as paying.
            return None
        faults = {"down": 503, "limits": 429, "hangs": "hang"}
        if step == "verify":
            faults["refuses"] = {"isValid": False, "invalidReason": "invalid_payload"}
        elif step != "supported":
            faults |= {"lies": "lie", "refuses": {"success": False, "errorReason": "no_gas"}}
        return next(
            (fault for n, fault in faults.items() if sim.injects(f"facilitator {n}", step)), None
        )


class ChainSimulation(Simulation):
    def __init__(self, seed, trace):
        super().__init__(seed, trace)
        share = self.rng.choice((0.3, 0.5, 0.7))
        self._chances |= {
            name: chance for name, chance in _CHANCES.items() if self.rng.random() < share
        }
        self.chain, self.mempool, self.wallets, self.minted = Chain(self), [], {}, {}
        self.confirmations = self.rng.choice((1, 1, 2))
        self.ledger.void = Void(self)
        self.ledger.has_expired = self.ledger.void.__contains__

    def happens(self, fault):
        """These faults outlast the others, because a real payment takes longer than a mock one."""
        if fault in _CHANCES and trio.current_time() < _FAULTY_SECS:
            return self.rng.random() < self._chances.get(fault, 0)
        return super().happens(fault)

    async def _run_with_faults(self, nursery):
        for task_id in ("c0", "c1"):
            nursery.start_soon(self._run_at, self.rng.uniform(0, 3), self._buy_plainly, task_id)
        await super()._run_with_faults(nursery)

    async def _buy_plainly(self, task_id):
        seller, buyer = self.rng.sample(list(self.hosts.values()), 2)
        brief = Brief(task_id, prompt_for(buyer), service="paid")
        trade = self.checker.trade(seller.name, buyer.name, task_id)
        await buyer.do(
            f"buy: {trade}", lambda node: node.requester.buy(seller.node_id, brief, wait=True)
        )
        if self.checker.sale(trade) and self.rng.random() < 0.5:
            await users.act_on_sale(self, trade, "refund")

    def priced(self, config):
        name = config.listen.host
        if name not in self.wallets:
            self.wallets[name] = Wallet.named(name)
            self._mint(name, self.rng.choice((_PLENTY,) * 4 + (0, 1500)))
        wallet = self.wallets[name]
        return evolve(
            config,
            services=tuple(
                evolve(
                    service,
                    price=service.price and _in_token(service.price, wallet),
                )
                for service in config.services
            ),
            spend=tuple(evolve(limit, network=NETWORK, asset=ASSET) for limit in config.spend),
            **settling.settings(wallet, confirmations=self.confirmations),
        )

    def world_fields(self, host):
        return {"chain_at": self.chain.at, "web": Facilitator(self, host).request}

    def move_clocks(self, by_ns):
        super().move_clocks(abs(by_ns))  # A chain's time never goes back.

    async def run(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._mine)
            await super().run()
            nursery.cancel_scope.cancel()

    async def _settle(self):
        for name in self.hosts:  # A seller that has spent its takings could refund nothing.
            self._mint(name, _PLENTY)
        await super()._settle()
        for name, host in self.hosts.items():
            spent = sum(host.rows.spend.values()) - self.checker.prepaid.spent_in_error(name)
            booked = self.minted[name] + host.rows.net_earnings() - spent
            if booked != (held := self.chain.held(ASSET, self.wallets[name].address)):
                self.fail("Accounted", f"{name} has {booked} by its books, and {held} on the chain")

    def _mint(self, name, amount):
        self.minted[name] = self.minted.get(name, 0) + amount
        self.chain.mint(ASSET, self.wallets[name].address, amount)

    async def _mine(self):
        while True:
            await trio.sleep(0.5 if trio.current_time() < _FAULTY_SECS else 2)
            for entry in [pending for pending in self.mempool if pending[0] <= trio.current_time()]:
                self.mempool.remove(entry)
                try:
                    self.chain.settle(entry[1])
                except Reverted:
                    self.note(None, "ledger", "late transaction reverted")
            for (_, _, nonce), use in list(self.chain.uses.items()):
                is_shallow = self.chain.head.number - use.block + 1 < self.confirmations
                if (
                    isinstance(use, TokenTransfer)
                    and is_shallow
                    and self.injects("chain reorganizes")
                ):
                    self._take_back(nonce, use)

    def authorizations(self):
        for trade in self.checker.trades.values():
            for quote_id, call in trade.payments.items():
                yield quote_id, _authorization_in(call)

    def _purpose(self, nonce):
        """The quote that a nonce belongs to, and that quote's own authorization.

        A withdrawal has no authorization of its own, and must go to its buyer's wallet.
        """
        for debit, trade in self.checker.prepaid.withdrawals.items():
            if nonce == evm.refund_nonce(debit):
                return debit, SimpleNamespace(nonce=None, payer=self.wallets[trade.buyer].address)
        for quote_id, paid in self.authorizations():
            if nonce in (paid.nonce, evm.refund_nonce(quote_id)):
                return quote_id, paid
        self.fail("Accounted", f"the nonce {nonce} is for no payment or refund")
        return None, None

    def shown(self, host, route, authorization):
        """An authorization leaves a seller."""
        quote_id, paid = self._purpose(authorization.nonce)
        payment = SimpleNamespace(
            quote_id=quote_id, price=SimpleNamespace(units=authorization.value)
        )
        if paid is None:
            return
        stored = host.rows.payment(quote_id)
        if authorization.nonce != paid.nonce:
            self.checker.refunding(host, quote_id, authorization.value)
            self.checker.require(
                authorization.payee == paid.payer, "Accounted", quote_id, "not to its payer"
            )
            named = stored.get("refund_from") == authorization.payer
            self.checker.require(named, "Durable", quote_id, "its wallet is not on disk")
        elif route == "settle":
            self.checker.settling(host, payment)
            self.checker.require(stored.get("sent"), "Durable", quote_id, "no intent on disk")

    def moved(self, authorization):
        quote_id, paid = self._purpose(authorization.nonce)
        if paid and authorization.nonce == paid.nonce:
            self.ledger.charged[quote_id] = authorization.value
            self.checker.charged(None, quote_id)
        else:
            self.checker.returned(None, quote_id, authorization.value)

    def _take_back(self, nonce, use):
        quote_id, paid = self._purpose(nonce)
        if self.chain.held(ASSET, use.payee) < use.amount:
            return  # It has been passed on, and that transfer would have to go too.
        self.chain.reorg(use.transaction)
        if nonce != paid.nonce:
            self.ledger.refunded.discard(quote_id)
            self.ledger.remainders.pop(quote_id, None)
            return
        del self.ledger.charged[quote_id]
        for trade in self.checker.trades.values():
            if trade.charge == quote_id:
                trade.charge = None
