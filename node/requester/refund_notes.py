"""`tally.refund.note`: a provider tells us that it returned a payment."""

import logging
from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Order, RefundClaim
from tallynode.journal.values import AT_ONCE, SECOND
from tallynode.node.chain.authorization import confirmation_timeout_secs
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.node.requester import checks, lifecycle
from tallynode.node.requester import events as on
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import mock
from tallynode.wire.payments.refund import read_delivery, read_note
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response

log = logging.getLogger(__name__)

_MAX_TRANSACTION_LENGTH = 128


def note_receiver(identity: Identity, book: OrderStore, config: Callable[[], Config]) -> Handler:
    async def receive(request: Request) -> Response:
        try:
            delivery = read_delivery(request.body)
        except Malformed:
            return Response(STATUS_BAD_REQUEST, b"not a refund note")

        def settle(db: Db, it: Order | None, now: int) -> Order:
            if not (it and it.quoted and checks.refunds(delivery.note, it.quoted, identity)):
                raise Refused("no_such_payment", "the note matches no payment")
            price = it.quoted.price
            if price.network == mock.NETWORK:  # There the note is the only proof.
                return lifecycle.step(it, on.Refunded(delivery.note), now)
            asset = config().assets.find(price.network, price.asset)
            decided_by = (
                now + confirmation_timeout_secs(asset) * SECOND
                if asset and asset.rpc_url
                else AT_ONCE
            )
            transaction = read_note(delivery.note).transaction[:_MAX_TRANSACTION_LENGTH]
            claim = RefundClaim(delivery.note, transaction, decided_by)
            return lifecycle.step(it, on.RefundClaimed(claim), now)

        try:
            await book.change((request.peer, delivery.task_id), settle)
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")
        except Refused:  # Sending it again would not help, so it counts as delivered.
            task_id = delivery.task_id[:64]
            log.warning("a refund note from %d for %r matches no payment", request.peer, task_id)
        return Response(OK, b"")

    return receive
