"""One attempt to collect a real payment: verify, journal the intent, settle.

Each function returns the transaction, or raises Declined or Undecided, and may be called again at
any point. Once settle may have been called, nothing that a facilitator says declines a payment.
"""

from tallynode.journal import payouts
from tallynode.journal.admissions import Payment
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import Expired, Pending, Used
from tallynode.node.settlement.settler import Confirming, Declined, Stuck, Undecided
from tallynode.node.settlement.x402.authorization import Watch, reported
from tallynode.node.settlement.x402.facilitator import Facilitator
from tallynode.node.settlement.x402.progress import Case
from tallynode.wire.payments import evm, exact
from tallynode.wire.payments.evm import Authorization

UNSENT_SECS = 3600  # How long a payload whose end we cannot read is offered for verifying.


async def by_chain(case: Case, facilitator: Facilitator | None, watch: Watch, now: int) -> str:
    it, payment = watch.it, case.payment
    if isinstance(fate := await watch.fate(payment.transaction), Pending):
        if now // SECOND >= it.valid_before:
            raise Confirming("the chain has yet to pass the authorization's end")
        facilitator = _require(facilitator)
        if objection := await facilitator.objection(payment.payload, payment.requirements):
            if isinstance(fate := await watch.fate(), Pending):
                raise _refused(case, objection)
        elif is_bound(payment, it):
            await _intend(case)
            fate = await watch.settle(facilitator, payment.payload, payment.requirements)
        else:
            await _intend(case)
            transaction = await _settle(case, facilitator)
            await case.keep("the facilitator reports it settled", transaction=transaction)
            fate = await watch.fate(transaction)
    match fate:
        case Expired(why):
            raise Declined(why)
        case Used():
            return _judge(case, watch, fate)
    raise Undecided("the chain does not show what the facilitator reported")


def is_bound(payment: Payment, it: Authorization) -> bool:
    """Net's nonce follows from the quote, so whoever used it, and whenever, paid this quote."""
    return it.nonce == evm.payment_nonce(payment.quote_id, it.payer)


def _judge(case: Case, watch: Watch, used: Used) -> str:
    moved, bound = used.transfer, is_bound(case.payment, watch.it)
    if not bound and not case.payment.sent:  # Anyone can copy an old one from the chain.
        raise Declined("the authorization was used before it was offered")
    watch.require_deep(used)
    if not evm.same(moved.payee, watch.it.payee) or moved.amount == 0:
        raise Declined("the payer spent the authorization's nonce on something else")
    if not watch.is_whole(used):
        shown = watch.asset.show(moved.amount)
        raise Stuck(f"{moved.transaction} paid {shown} under its nonce, which is not the price")
    if not bound and not evm.same(case.payment.transaction or "", moved.transaction):
        raise Stuck(
            f"{moved.transaction} paid it, but its nonce does not name this quote, so another "
            "seller with the same payee may have taken it"
        )
    return moved.transaction


async def by_word(case: Case, facilitator: Facilitator | None, now: int) -> str:
    """With no chain to ask, a facilitator's success is believed, and its failure is not."""
    payment = case.payment
    if payment.transaction is not None:
        return payment.transaction
    it = exact.authorization_in(payment.payload)
    end = it.valid_before if it else payment.paid_at // SECOND + UNSENT_SECS
    if now // SECOND >= end:
        if not payment.sent:
            raise Declined(exact.EXPIRED)
        raise Stuck("it was sent for settling, and only the chain can tell what came of that")
    facilitator = _require(facilitator)
    if objection := await facilitator.objection(payment.payload, payment.requirements):
        raise _refused(case, objection, Stuck)
    await _intend(case)
    transaction = await _settle(case, facilitator)
    # One transaction may carry many authorizations. Other payloads are one, in many spellings.
    if it is None and not await case.keep(
        "the facilitator reports it settled",
        lambda draft: payouts.credit(draft.db, payment.price.network, transaction),
        transaction=transaction,
    ):
        raise Declined("its transaction has already paid for another quote")
    return transaction


def _require(facilitator: Facilitator | None) -> Facilitator:
    if facilitator is None:
        raise Stuck("the config has no facilitator_url")
    return facilitator


def _refused(case: Case, objection: str, otherwise: type[Undecided] = Undecided) -> Exception:
    if case.payment.sent:
        return otherwise(f"it was sent for settling, and the facilitator now says {objection}")
    return Declined(f"facilitator verify rejected: {objection}")


async def _intend(case: Case) -> None:
    if not case.payment.sent:
        await case.keep("verified; settling", sent=True, doubt=None)


async def _settle(case: Case, facilitator: Facilitator) -> str:
    payment = case.payment
    reply = await facilitator.settle(payment.payload, payment.requirements)
    return reported(reply, payment.price.network, payment.price.units)
