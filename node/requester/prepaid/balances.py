"""This node's prepaid balances at providers, and which purchases they pay for.

A purchase asks `voucher_for` for a voucher. If the balance is too low, the purchase waits for a
top-up. If the balance cannot be used at all, the purchase is paid for by itself, as it would be
without `prepay`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from tallynode.config.model import Config
from tallynode.journal import prepaid as accounts
from tallynode.journal.orders import Approval, Key, Order, OrderPhase, Quoted, account_of
from tallynode.journal.prepaid import AccountKey
from tallynode.node.requester import spend_policy
from tallynode.node.requester.prepaid.keeper import AccountKeeper
from tallynode.node.requester.prepaid.steps import AccountSteps
from tallynode.node.requester.provider_client import Proposal, ProviderClients
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.errors import Refused

WITHDRAWAL_WAIT_SECS = 45.0


class Balances:
    """Gives each account that is in use a keeper, and passes purchases and changes to it."""

    def __init__(
        self,
        nursery: trio.Nursery,
        config: Callable[[], Config],
        orders: OrderStore,
        providers: ProviderClients,
        steps: AccountSteps,
    ) -> None:
        self._nursery = nursery
        self._config = config
        self._orders = orders
        self._providers = providers
        self._steps = steps
        self._keepers: dict[AccountKey, AccountKeeper] = {}
        self._promises: dict[Key, tuple[AccountKeeper, int]] = {}
        self._unsent: set[Key] = set()  # The orders whose stored vouchers have never been sent.
        self._withdrawal_changed = trio.Event()

    def resume(self) -> None:
        """Look at every account that may hold money. Raises JournalUnavailable."""
        for account in self._orders.read(accounts.of_requester):
            if not account.is_empty or account.details.terms is None:
                self._keeper(account.key).compare_soon()

    async def voucher_for(
        self, provider: int, proposal: Proposal, approval: Approval | None
    ) -> Quoted | None:
        """Return a voucher for the proposal, or None if its task is to be paid for by itself.

        Call this inside `releasing`. Raises StepError.
        """
        config, price = self._config(), proposal.option.price
        key = AccountKey("requester", provider, price.network, price.asset)
        limit = spend_policy.prepay_limit(config, key)
        if limit is None or price.units > limit.prepay:
            return None
        if not self._providers.get(provider).keeps_balances:
            return None
        self._release(order_key := (provider, proposal.brief.task_id))
        # An order that needs an approval causes no top-up, because the operator may deny the order.
        amount = 0 if spend_policy.check_approval(config, price, approval) else price.units
        keeper = self._keeper(key)
        account = await keeper.promise(amount, proposal.option.requirements.pay_to.lower())
        if account is None:
            return None
        self._promises[order_key] = keeper, amount
        return self._steps.voucher(account, proposal.brief, proposal.offer, price)

    @contextmanager
    def releasing(self, key: Key) -> Iterator[None]:
        """Hold back the amount of an order's voucher until the order is stored or the body ends."""
        try:
            yield
        finally:
            self._release(key)

    def _release(self, key: Key) -> None:
        if (promise := self._promises.pop(key, None)) is not None:
            keeper, amount = promise
            keeper.release(amount)

    def take_unsent(self, key: Key) -> bool:
        """Say whether an order's voucher is about to be sent for the first time."""
        is_unsent = key in self._unsent
        self._unsent.discard(key)
        return is_unsent

    def order_changed(self, old: Order | None, new: Order) -> None:
        """Call this with each change of an order, once the change is on disk."""
        if (key := account_of(new)) is None:
            return
        if new.phase is not OrderPhase.PAYING:
            self._unsent.discard(new.key)
        elif new.is_prepaid and (old is None or old.phase is not OrderPhase.PAYING):
            self._unsent.add(new.key)
        self._release(new.key)
        self._keeper(key).order_changed(old, new)
        if new.is_withdrawal:
            self._withdrawal_changed.set()
            self._withdrawal_changed = trio.Event()

    async def withdraw(self, provider: int) -> list[Order]:
        """Take back every balance at a provider, and wait a while for the money. Raises Refused."""
        keys = [account.key for account in self._orders.read(accounts.of_requester)]
        # A restore may have made this node forget an account, which a comparison brings to light.
        limits = [limit for limit in self._config().spend if limit.prepay]
        if limits and await self._providers.get(provider).links_for_balances():
            keys += [AccountKey("requester", provider, each.network, each.asset) for each in limits]
        withdrawals: list[Key] = []
        with trio.move_on_after(WITHDRAWAL_WAIT_SECS) as waiting:
            for key in dict.fromkeys(keys):
                if key.peer == provider and (order_key := await self._keeper(key).withdraw_all()):
                    withdrawals.append(order_key)
            while any(_is_under_way(self._orders.require(key)) for key in withdrawals):
                await self._withdrawal_changed.wait()
        if waiting.cancelled_caught and not withdrawals:
            why = "a payment to this provider is undecided; see `order list` and `unresolved`"
            raise Refused("wrong_state", f"{why}, and then try again")
        return [self._orders.require(key) for key in withdrawals]

    def _keeper(self, key: AccountKey) -> AccountKeeper:
        if (keeper := self._keepers.get(key)) is None:
            keeper = AccountKeeper(key, self._config, self._steps, self._orders.now)
            self._keepers[key] = keeper
            self._nursery.start_soon(self._run, key, keeper)
        return keeper

    async def _run(self, key: AccountKey, keeper: AccountKeeper) -> None:
        await keeper.run()
        del self._keepers[key]


def _is_under_way(withdrawal: Order) -> bool:
    return withdrawal.unfinished and withdrawal.phase is not OrderPhase.AMBIGUOUS
