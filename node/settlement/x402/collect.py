"""One attempt to collect a real payment: verify it, journal the intent to settle, and settle it.

Both public functions return the transaction, or raise Declined or Undecided. They may be called
again after being interrupted at any point. Once the facilitator may have been asked to settle
(`Payment.sent`), nothing that the facilitator says can decline the payment, because the money may
have moved whatever the facilitator reports.
"""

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
from tallynode.node.settlement.x402.facilitator import Facilitator, require_facilitator
from tallynode.wire.payments import evm, exact
from tallynode.wire.payments.evm import Authorization

# How long a payload is tried if this node cannot read its expiry.
OPAQUE_PAYLOAD_SECS = 3600

_REPORTED = "the facilitator reports it settled"


async def checking_chain(
    progress: PaymentProgress,
    facilitator: Facilitator | None,
    on_chain: AuthorizationOnChain,
    now: int,
) -> str:
    """Collect an EIP-3009 payment, and let the chain decide whether the money arrived."""
    authorization, payment = on_chain.authorization, progress.payment
    if isinstance(status := await on_chain.status(payment.transaction), Pending):
        if now // SECOND >= authorization.valid_before:
            raise Confirming("the chain has not yet passed the authorization's expiry")
        facilitator = require_facilitator(facilitator)
        if objection := await facilitator.objection(payment.payload, payment.requirements):
            # The objection may be only that somebody has settled the payment in the meantime.
            if isinstance(status := await on_chain.status(), Pending):
                raise _error_for(payment, objection)
        elif is_bound_to_quote(payment, authorization):
            await _record_intent(progress)
            status = await on_chain.settle(facilitator, payment.payload, payment.requirements)
        else:
            # Only the facilitator's reply ties this transfer to this quote, so it is journaled.
            await _record_intent(progress)
            transaction = await _settle(payment, facilitator)
            await progress.save(_REPORTED, transaction=transaction)
            status = await on_chain.status(transaction)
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
    if not is_bound and not evm.same(payment.transaction or "", moved.transaction):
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
    if now // SECOND >= expiry:
        if not payment.sent:
            raise Declined(exact.EXPIRED)
        raise Stuck(
            "the payment was sent to the facilitator and its outcome is unknown; "
            "check the chain, or set rpc_url"
        )
    facilitator = require_facilitator(facilitator)
    if objection := await facilitator.objection(payment.payload, payment.requirements):
        raise _error_for(payment, objection, once_sent=Stuck)
    await _record_intent(progress)
    transaction = await _settle(payment, facilitator)
    # EIP-3009 payments are deduplicated by nonce, and may share a transaction. Other payloads have
    # no nonce that this node can read, so they are deduplicated by transaction hash.
    if authorization is None and not await progress.save(
        _REPORTED,
        only_if=lambda db: payouts.credit(db, payment.price.network, transaction),
        transaction=transaction,
    ):
        raise Declined("the transaction has already paid for another quote")
    return transaction


def _error_for(
    payment: Payment, objection: str, once_sent: type[Undecided] = Undecided
) -> Exception:
    if payment.sent:
        return once_sent(f"the payment was sent to the facilitator, which now says {objection}")
    return Declined(f"facilitator verify rejected: {objection}")


async def _record_intent(progress: PaymentProgress) -> None:
    if not progress.payment.sent:
        await progress.save("verified; settling", sent=True, doubt=None)


async def _settle(payment: Payment, facilitator: Facilitator) -> str:
    price = payment.price
    return await facilitator.settle(
        payment.payload, payment.requirements, price.network, price.units
    )
