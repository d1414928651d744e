"""One attempt to collect a real payment: verify it, journal the intent to settle, and settle it.

Both public functions return the transaction, or raise Declined or Undecided. They may be called
again after being interrupted at any point. Once the facilitator may have been asked to settle
(`Payment.sent`), nothing that the facilitator says can decline the payment, because the money may
have moved whatever the facilitator reports. From then on the payment is not verified again either:
repeating the same `/settle` is how a hosted facilitator is asked for the outcome.
"""

from contextlib import suppress
from functools import partial

from tallynode.journal import payouts
from tallynode.journal.admissions import Payment
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import Expired, Pending, Used
from tallynode.node.settlement.settler import (
    Confirming,
    Declined,
    PaymentProgress,
    Stuck,
    Undecided,
)
from tallynode.node.settlement.x402.authorization import NOT_ON_CHAIN, AuthorizationOnChain
from tallynode.node.settlement.x402.facilitator import (
    Facilitator,
    SettlementFailed,
    SettlementPending,
    require_facilitator,
)
from tallynode.node.settlement.x402.tracker import Tracker
from tallynode.wire.payments import evm, exact
from tallynode.wire.payments.evm import Authorization

# How long a payload is tried if this node cannot read its expiry.
OPAQUE_PAYLOAD_SECS = 3600


def tracker_of(progress: PaymentProgress) -> Tracker:
    """Return the tracker of a payment that is being collected or refunded."""
    payment = progress.payment
    tracker = Tracker(payment.tracking, lambda note, new: progress.save(note, tracking=new))
    if payment.state == "settling" and payment.transaction and not tracker.reported:
        tracker.reported = (payment.transaction,)
    return tracker


async def checking_chain(
    progress: PaymentProgress,
    facilitator: Facilitator | None,
    on_chain: AuthorizationOnChain,
    now: int,
) -> str:
    """Collect an EIP-3009 payment, and let the chain decide whether the money arrived."""
    authorization, payment = on_chain.authorization, progress.payment
    request = payment.payload, payment.requirements
    # If the nonce does not tie the transfer to this quote, only the facilitator's reply does.
    needs_reply = not is_bound_to_quote(payment, authorization)
    if isinstance(status := await on_chain.status(), Pending):
        if now // SECOND >= authorization.valid_before:
            raise Confirming("the chain has not yet passed the authorization's expiry")
        facilitator = require_facilitator(facilitator)
        if not payment.sent and (objection := await facilitator.objection(*request)):
            # The objection may be only that somebody has settled the payment in the meantime.
            if isinstance(status := await on_chain.status(), Pending):
                raise _rejected(objection)
        else:
            await _record_intent(progress, on_chain.tracker)
            # If our first request is refused, any transfer on the chain may be another seller's.
            # The refusal of a repeat means nothing, because our own first request may be its cause.
            distrust = partial(progress.save, "the facilitator refuses", trusts_chain=False)
            on_refusal = distrust if payment.trusts_chain and not payment.sent else None
            status = await on_chain.settle(
                facilitator, *request, needs_reply=needs_reply, on_refusal=on_refusal
            )
    elif (
        isinstance(status, Used)
        and (needs_reply and payment.sent and facilitator)
        and not on_chain.tracker.was_reported(status.transfer.transaction)
    ):
        with suppress(Undecided):  # The reply was lost, but the facilitator may have recorded it.
            await on_chain.settle(facilitator, *request, needs_reply=True)
    match status:
        case Expired(why):
            raise Declined(why)
        case Used():
            return _checked_transaction(progress.payment, on_chain, status)
    raise Undecided(NOT_ON_CHAIN)


def is_bound_to_quote(payment: Payment, authorization: Authorization) -> bool:
    """Whether the nonce is derived from the quote, as Net and tallynode derive it.

    If so, a transfer with that nonce paid this quote, whoever submitted the transfer and whenever.
    """
    return authorization.nonce == evm.payment_nonce(payment.quote_id, authorization.payer)


def _checked_transaction(payment: Payment, on_chain: AuthorizationOnChain, used: Used) -> str:
    """Return the transaction that used the nonce, provided that it paid for this quote."""
    moved, is_bound = used.transfer, is_bound_to_quote(payment, on_chain.authorization)
    if not is_bound and not payment.sent:  # Anyone can copy a used authorization from the chain.
        raise Declined("the authorization was used before it was offered")
    on_chain.require_confirmations(used)
    if not evm.same(moved.payee, on_chain.authorization.payee) or moved.amount == 0:
        raise Declined("the payer spent the authorization's nonce on something else")
    if not on_chain.matches(used):
        amount = on_chain.asset.show(moved.amount)
        raise Stuck(
            f"{moved.transaction} paid {amount} with the authorization's nonce, "
            "which is not the price"
        )
    if not (is_bound or payment.trusts_chain or on_chain.tracker.was_reported(moved.transaction)):
        raise Stuck(
            f"{moved.transaction} used the authorization, but the nonce is not derived from this "
            "quote, so another seller with the same payee may have collected the payment"
        )
    return moved.transaction


async def trusting_facilitator(
    progress: PaymentProgress, facilitator: Facilitator | None, now: int
) -> str:
    """Collect a payment with no chain to ask. A report of success is believed; a failure is not."""
    payment = progress.payment
    if payment.transaction is not None:
        return payment.transaction
    if (authorization := exact.authorization_in(payment.payload)) is not None:
        expiry = authorization.valid_before
    else:
        expiry = payment.paid_at // SECOND + OPAQUE_PAYLOAD_SECS
    request, price = (payment.payload, payment.requirements), payment.price
    if not payment.sent:
        if now // SECOND >= expiry:
            raise Declined(exact.EXPIRED)
        if objection := await require_facilitator(facilitator).objection(*request):
            raise _rejected(objection)
    facilitator, tracker = require_facilitator(facilitator), tracker_of(progress)
    await _record_intent(progress, tracker)
    try:
        transaction = await facilitator.settle(*request, price.network, price.units)
    except SettlementPending as pending:
        await tracker.report(pending.transaction)
        raise
    except SettlementFailed as failure:
        raise Stuck(
            f"the payment was sent to the facilitator, which now says {failure.reason}; that does "
            "not prove that no money moved, so check the chain"
        ) from None
    # EIP-3009 payments are deduplicated by nonce, and may share a transaction. Other payloads have
    # no nonce that this node can read, so they are deduplicated by transaction hash.
    if authorization is None and not await progress.save(
        "the facilitator reports it settled",
        only_if=lambda db: payouts.credit(db, payment.price.network, transaction),
        transaction=transaction,
    ):
        raise Declined("the transaction has already paid for another quote")
    return transaction


def _rejected(objection: str) -> Declined:
    return Declined(f"facilitator verify rejected: {objection}")


async def _record_intent(progress: PaymentProgress, tracker: Tracker) -> None:
    if not progress.payment.sent:
        await progress.save("verified; settling", sent=True, doubt=None, tracking=tracker.tracking)
