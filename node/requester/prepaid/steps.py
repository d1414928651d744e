"""The steps on one prepaid account: signing a voucher, comparing, topping up and withdrawing.

A top-up and a withdrawal are orders. These steps only store them, and the driver does the rest.
"""

import logging
from collections.abc import Callable
from functools import partial

from tallynode.config.model import Config
from tallynode.journal import prepaid as accounts
from tallynode.journal.database import Db
from tallynode.journal.orders import Key, Order, Quoted
from tallynode.journal.prepaid import Account, AccountKey
from tallynode.journal.values import SECOND, Money
from tallynode.journal.writer import Journal
from tallynode.node.requester import events, lifecycle, spend_policy
from tallynode.node.requester.prepaid import rules
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.refusals import NOT_NEEDED, permanent_error
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import hashes
from tallynode.wire.a2a.documents import Brief, Offer
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import node_id_of
from tallynode.wire.payments import mock, prepaid
from tallynode.wire.payments.prepaid import Comparison, Voucher

log = logging.getLogger(__name__)

# A voucher that has not been sent by then is signed anew, on the provider's terms of that time.
VOUCHER_LIFE_NS = 60 * SECOND


class AccountSteps:
    """Performs one step on an account, and commits what came of the step."""

    def __init__(
        self,
        config: Callable[[], Config],
        journal: Journal,
        orders: OrderStore,
        providers: ProviderClients,
        random: Callable[[int], bytes],
    ) -> None:
        self._config = config
        self._journal = journal
        self._orders = orders
        self._providers = providers
        self._random = random

    def read(self, key: AccountKey) -> Account:
        return self._journal.read(partial(accounts.get, key=key))

    def voucher(self, account: Account, brief: Brief, offer: Offer, price: Money) -> Quoted:
        """Sign a voucher on an account that has been compared. It takes the place of a quote."""
        config, details, now = self._config(), account.details, self._orders.now()
        payee = details.entity or b""
        voucher = Voucher(
            object="tally.prepaid.voucher@1",
            payer=config.identity.entity_id.hex(),
            provider=payee.hex(),
            commitment=hashes.commitment(offer, brief),
            network=price.network,
            asset=price.asset,
            amount=price.amount,
            epoch=details.terms.epoch if details.terms else 0,
            nonce=self._random(16).hex(),
        )
        signed = prepaid.write_voucher(voucher, config.identity)
        is_mock = price.network == mock.NETWORK
        return Quoted(
            quote_id=prepaid.voucher_id(signed),
            quote=b"",
            payload=signed,
            payee=payee,
            price=price,
            expires_at=now + VOUCHER_LIFE_NS,
            reserved_until=now + VOUCHER_LIFE_NS,
            shown=None if is_mock else config.assets.show(price.network, price.asset, price.units),
            prepaid=True,
        )

    async def compare(self, key: AccountKey) -> bool:
        """Exchange statements with the provider, and record whether the two figures agree.

        Return False if an entry was in flight, so that nothing follows. Raises StepError.
        """
        client, before = self._providers.get(key.peer), self.read(key)
        if before.figures.undecided:
            return False
        entity = before.details.entity or await client.entity()
        ours = prepaid.write_statement(
            self._config().identity,
            payer=self._config().identity.entity_id,
            provider=entity,
            network=key.network,
            asset=key.asset,
            balance=before.balance,
            now_ns=self._orders.now(),
        )
        reply = await client.compare(Comparison(ours))
        their_balance = self._balance_in(reply.statement, key, entity)

        def record(db: Db) -> Account | None:
            account = accounts.get(db, key)
            if account.version != before.version or not reply.is_complete:
                return None
            new = account.compared(ours, reply.statement, their_balance, self._orders.now())
            if (new := new.changed(entity=entity, terms=reply.terms)) != account:
                accounts.save(db, new)
            return new

        if (compared := await self._journal.write(record)) is None:
            return False
        if compared.is_disputed:
            if not before.is_disputed:
                log.warning("node %d disputes our prepaid balance; see `unresolved`", key.peer)
            top_up = compared.details.top_up
            receipt = top_up.receipt if top_up else None
            await client.compare(Comparison(ours, str(their_balance), receipt))
        return True

    def _balance_in(self, signed: str, key: AccountKey, provider: bytes) -> int:
        try:
            theirs = prepaid.read_statement(signed)
        except Malformed as error:
            raise permanent_error("bad_reply", f"the statement is not valid: {error}") from None
        parties = provider.hex(), provider.hex(), self._config().identity.entity_id.hex()
        about = AccountKey("requester", node_id_of(provider), theirs.network, theirs.asset)
        if (theirs.signer, theirs.provider, theirs.payer) != parties or about != key:
            raise permanent_error("bad_reply", "the statement is about another account")
        return int(theirs.balance)

    async def top_up(self, key: AccountKey, needed: int = 0) -> bool:
        """Store a top-up if one is due, and say whether it was. A waiting task lacks `needed`."""

        def amount_due(db: Db) -> int:
            if (limit := spend_policy.prepay_limit(self._config(), key)) is None:
                return 0
            room = spend_policy.room_today(db, limit, self._orders.now())
            return rules.top_up_amount(accounts.get(db, key), limit, room, needed)

        def begin(db: Db, stored: Order | None, now: int) -> Order:
            if not (amount := amount_due(db)):
                raise Refused(NOT_NEEDED, "no top-up is due")
            brief = prepaid.top_up_brief(task_id, key.network, key.asset, amount)
            return lifecycle.begin_top_up(key.peer, brief, now)

        if not self._journal.read(amount_due):
            return False
        task_id = prepaid.TOP_UP_PREFIX + self._random(8).hex()
        try:
            await self._orders.upsert((key.peer, task_id), begin)
        except Refused:
            return False
        return True

    async def withdraw(self, key: AccountKey, amount_of: Callable[[Account], int]) -> Key | None:
        """Store a withdrawal, and return its order's key. None means that the amount is zero."""
        brief = prepaid.withdrawal_brief(f"prepaid-withdrawal-{self._random(8).hex()}")

        def begin(db: Db, stored: Order | None, now: int) -> Order:
            account = accounts.get(db, key)
            if (amount := min(amount_of(account), rules.withdrawable(account))) <= 0:
                raise Refused(NOT_NEEDED, "there is nothing to withdraw")
            quoted = self.voucher(account, brief, prepaid.WITHDRAWAL_OFFER, key.money(amount))
            prepared = events.Prepared(brief, prepaid.WITHDRAWAL_OFFER, quoted)
            order = lifecycle.begin(key.peer, prepared, events.Drive(), now)
            return lifecycle.step(order, events.Paying(), now)

        try:
            return (await self._orders.upsert((key.peer, brief.task_id), begin)).key
        except Refused:
            return None

    async def note_unreturned(self, key: AccountKey, *, is_overdue: bool) -> None:
        """Put the account in the unresolved queue for an overdue return, or take it out again."""

        def record(db: Db) -> None:
            since = self._orders.now() if is_overdue else None
            accounts.save(db, accounts.get(db, key).changed(unreturned_since=since))

        if is_overdue != (self.read(key).details.unreturned_since is not None):
            await self._journal.write(record)
            if is_overdue:
                log.warning("node %d has not returned our prepaid balance", key.peer)
