"""The RPC service `tally.refund.note`, by which a provider says that it returned a payment."""

import logging
from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order, RefundClaim
from tallynode.journal.values import AT_ONCE, SECOND
from tallynode.node.chain.authorization import confirmation_timeout_secs
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.node.requester import checks, events, lifecycle
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import mock
from tallynode.wire.payments.refund import read_delivery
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


def _with_note(order: Order | None, note: str, config: Config, now: int) -> Order:
    stated = (
        checks.refund_of(note, order.quoted, config.identity) if order and order.quoted else None
    )
    if not (order and order.quoted and stated):
        raise Refused("no_such_payment", "the note matches no payment")
    price = order.quoted.price
    # Mock money has no chain, so the signed note is the only proof of a refund. A note whose
    # remainder is 0 says that nothing was sent back, so there is no transfer to look for.
    if price.network == mock.NETWORK or stated.remainder == "0":
        return lifecycle.step(order, events.Refunded(note, stated.remainder), now)
    asset = config.assets.find(price.network, price.asset)
    decided_by = AT_ONCE
    if asset and asset.rpc_url:
        decided_by = now + confirmation_timeout_secs(asset) * SECOND
    transaction = stated.transaction[:_MAX_TRANSACTION_LENGTH]
    claim = RefundClaim(note, transaction, decided_by, stated.remainder)
    return lifecycle.step(order, events.RefundClaimed(claim), now)
