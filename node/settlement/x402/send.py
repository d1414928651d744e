"""One attempt to send money from this node's wallet, for a refund or a payout.

Every attempt signs an authorization with the same nonce, and a token accepts a nonce only once
from each wallet. Any number of attempts therefore send the money once, whatever crashes or
restores come between them, as long as the wallet stays the same.
"""

from attrs import frozen

from tallynode.config.tokens import Asset
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import Expired, Used
from tallynode.node.chain.clients import ChainClients, token_of
from tallynode.node.chain.wallet import CannotSign
from tallynode.node.settlement.settler import Confirming, Declined, Stuck, Undecided, Unsendable
from tallynode.node.settlement.x402.authorization import AuthorizationOnChain
from tallynode.node.settlement.x402.facilitator import (
    Facilitator,
    SettlementFailed,
    SettlementPending,
    require_facilitator,
)
from tallynode.node.settlement.x402.tracker import Tracker
from tallynode.wire import json_codec
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Authorization
from tallynode.wire.payments.facilitator import FINAL_REASONS
from tallynode.wire.payments.x402 import Requirements

VALIDITY_SECS = 120  # How long each signed authorization can be used.
CLOCK_SKEW_SECS = 600  # How far a chain's clock may be behind this node's.


@frozen(kw_only=True)
class OutgoingTransfer:
    """Money that this node owes, and the wallet and nonce with which the money must be sent."""

    asset: Asset
    wallet: str  # The caller journals the wallet before the first attempt.
    to: str
    amount: int
    nonce: str
    since: int  # When the debt arose, or any earlier time.
    tracker: Tracker


async def send(
    transfer: OutgoingTransfer, chains: ChainClients, facilitator: Facilitator | None, now: int
) -> str:
    """Return the transaction, or raise Undecided. A debt is never declined."""
    asset, tracker, seconds = transfer.asset, transfer.tracker, now // SECOND
    # An authorization that the facilitator may still be settling is sent again unchanged. With no
    # chain to ask, that goes on after its expiry, because nothing else can tell the outcome.
    valid_before = tracker.valid_before or 0
    is_repeat = valid_before > (seconds if asset.rpc_url else 0)
    if not is_repeat:
        valid_before = seconds + VALIDITY_SECS
    if on_chain := _on_chain(transfer, chains, valid_before):
        if isinstance(status := await on_chain.status(), Used):
            return _checked_transaction(on_chain, status)
        if isinstance(status, Expired):
            raise Stuck(f"the chain will not accept the transfer: {status.why}")
    facilitator = require_facilitator(facilitator)
    valid_after = valid_before - VALIDITY_SECS - CLOCK_SKEW_SECS
    request = await _sign(_authorization(transfer, valid_after, valid_before), asset, chains)
    if not is_repeat:
        if objection := await facilitator.objection(*request):
            if on_chain and isinstance(status := await on_chain.status(), Used):
                return _checked_transaction(on_chain, status)
            if objection.endswith(FINAL_REASONS):
                raise Unsendable(objection)
            other_cause = "" if on_chain else ", or the money was sent already"
            raise Stuck(
                f"the facilitator says {objection}; "
                f"{transfer.wallet} may lack the funds{other_cause}"
            )
        tracker.valid_before = valid_before
        await tracker.save("verified; sending")
    try:
        if on_chain is None:
            return await facilitator.settle(*request, asset.network, transfer.amount)
        return _checked_transaction(on_chain, await on_chain.settle(facilitator, *request))
    except SettlementPending as pending:
        await tracker.report(pending.transaction)
        raise
    except SettlementFailed as failure:
        tracker.valid_before = None  # The next attempt signs a new authorization.
        await tracker.save(str(failure))
        if failure.reason.endswith(FINAL_REASONS):
            raise Unsendable(failure.reason) from None
        raise


async def abandon(transfer: OutgoingTransfer, chains: ChainClients, stopped_at: int) -> str:
    """Find out whether a transfer for which nothing was signed after `stopped_at` has been made.

    Return the transaction if the money was sent after all. Raise Declined once the chain shows that
    the money can never be sent, and Undecided until then.
    """
    expiry = max(stopped_at // SECOND + VALIDITY_SECS, transfer.tracker.valid_before or 0)
    if (on_chain := _on_chain(transfer, chains, expiry)) is None:
        raise Stuck("the asset has no rpc_url, so nothing can show that the money was not sent")
    match await on_chain.status():
        case Used() as used:
            return _checked_transaction(on_chain, used)
        case Expired(why):
            raise Declined(why)
    raise Confirming("the last authorization that was signed has not yet expired")


def _authorization(
    transfer: OutgoingTransfer, valid_after: int, valid_before: int
) -> Authorization:
    return Authorization(
        transfer.wallet, transfer.to, transfer.amount, valid_after, valid_before, transfer.nonce
    )


def _on_chain(
    transfer: OutgoingTransfer, chains: ChainClients, valid_before: int
) -> AuthorizationOnChain | None:
    if (chain := chains.chain(transfer.asset)) is None:
        return None
    # Any earlier attempt may be the one that was mined, so this authorization spans all of them.
    start = transfer.since // SECOND - CLOCK_SKEW_SECS
    spanning = _authorization(transfer, start, valid_before)
    return AuthorizationOnChain(chain, transfer.asset, spanning, start, transfer.tracker)


async def _sign(
    authorization: Authorization, asset: Asset, chains: ChainClients
) -> tuple[bytes, bytes]:
    """Return the signed payload and its requirements, as a facilitator takes them."""
    signer = chains.signer()
    if signer is None or not evm.same(signer.address, authorization.payer):
        raise Stuck(
            f"the transfer was begun from the wallet {authorization.payer}, "
            "and no other wallet may send it"
        )
    try:
        signature = await signer.sign(token_of(asset), authorization)
    except CannotSign as error:
        raise Undecided(str(error)) from None
    requirements = Requirements(
        scheme=evm.SCHEME,
        network=asset.network,
        amount=str(authorization.value),
        asset=asset.asset,
        pay_to=authorization.payee,
        max_timeout_seconds=VALIDITY_SECS,
        extra=dict(asset.extra),
    )
    payload = evm.write_payload(requirements, authorization, signature)
    return payload, json_codec.encode(requirements)


def _checked_transaction(on_chain: AuthorizationOnChain, used: Used) -> str:
    on_chain.require_confirmations(used)
    if not on_chain.matches(used):
        raise Stuck(f"{used.transfer.transaction} spent this transfer's nonce on another transfer")
    return used.transfer.transaction
