"""The RPC service `tally.refund.note`, by which a provider says that it returned a payment."""

import logging
from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal import prepaid as accounts
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order, Quoted, RefundClaim, unconfirmed_top_up
from tallynode.journal.prepaid import Account, AccountKey
from tallynode.journal.values import AT_ONCE, SECOND, Money
from tallynode.node.chain.authorization import confirmation_timeout_secs
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.node.requester import checks, events, lifecycle
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import mock, prepaid
from tallynode.wire.payments.refund import NoteDelivery, read_delivery, read_note
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response

log = logging.getLogger(__name__)

_MAX_TRANSACTION_LENGTH = 128


def refund_note_handler(orders: OrderStore, config: Callable[[], Config]) -> Handler:
    """Return the handler, which answers only after the note is on disk."""

    async def handle(request: Request) -> Response:
        try:
            delivery = read_delivery(request.body)
        except Malformed:
            return Response(STATUS_BAD_REQUEST, b"not a refund note")

        def record(db: Db, order: Order | None, now: int) -> Order:
            order = order or _returned_balance(db, request.peer, delivery, now)
            return _with_note(order, delivery.note, config(), now)

        try:
            await orders.upsert((request.peer, delivery.task_id), record)
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")
        except Refused:  # Sending the note again would not help, so it counts as delivered.
            task_id = delivery.task_id[:64]
            log.warning("a refund note from %d for %r matches no payment", request.peer, task_id)
        return Response(OK, b"")

    return handle


def _returned_balance(db: Db, provider: int, delivery: NoteDelivery, now: int) -> Order | None:
    """Return a new order if the note is for a balance that the provider has sent back by itself."""
    try:
        note = read_note(delivery.note)
    except Malformed:
        return None
    if delivery.task_id != prepaid.return_task_id(note.quote_id):
        return None
    account = accounts.get(db, AccountKey("requester", provider, note.network, note.asset))
    if (payee := _payee_if_money_is_held(db, account)) is None:
        return None
    quoted = Quoted(
        quote_id=note.quote_id,
        quote=b"",
        payload=b"",
        payee=payee,
        price=Money(note.network, note.asset, note.amount),
        expires_at=now,
        reserved_until=now,
        prepaid=True,
    )
    brief = prepaid.withdrawal_brief(delivery.task_id)
    return lifecycle.begin_returned(provider, brief, quoted, now)


def _payee_if_money_is_held(db: Db, account: Account) -> bytes | None:
    """Return the provider's public key if the provider may hold money of this account."""
    entity = account.details.entity
    # The provider may hold money that this node has booked out for a voucher that is on its way.
    if entity and (account.balance > 0 or account.figures.undecided > 0):
        return entity
    # The provider may also have credited a top-up without this node's knowledge. The return of that
    # money takes the balance below zero, which a later comparison shows as a disagreement.
    top_up = unconfirmed_top_up(db, account.key) if account.balance == 0 else None
    return top_up.quoted.payee if top_up and top_up.quoted else None


def _with_note(order: Order | None, note: str, config: Config, now: int) -> Order:
    stated = (
        checks.refund_of(note, order.quoted, config.identity) if order and order.quoted else None
    )
    if not (order and order.quoted and stated):
        raise Refused("no_such_payment", "the note matches no payment")
    price = order.quoted.price
    # Mock money and a prepaid balance have no chain, so the signed note is the only proof of a
    # refund. A note whose remainder is 0 says that nothing was sent, so it has no transfer either.
    is_to_balance = order.is_prepaid and not order.is_withdrawal
    if price.network == mock.NETWORK or is_to_balance or stated.remainder == "0":
        return lifecycle.step(order, events.Refunded(note, stated.remainder), now)
    asset = config.assets.find(price.network, price.asset)
    decided_by = AT_ONCE
    if asset and asset.rpc_url:
        decided_by = now + confirmation_timeout_secs(asset) * SECOND
    transaction = stated.transaction[:_MAX_TRANSACTION_LENGTH]
    claim = RefundClaim(note, transaction, decided_by, stated.remainder)
    return lifecycle.step(order, events.RefundClaimed(claim), now)
