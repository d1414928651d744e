"""One attempt to send money from this node's wallet, for a refund or a payout.

Every attempt signs an authorization with the same nonce, and a token accepts a nonce only once
from each wallet. Any number of attempts therefore send the money once, whatever crashes or
restores come between them, as long as the wallet stays the same.
"""

from attrs import evolve, frozen

from tallynode.config.tokens import Asset
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import Pending, Used
from tallynode.node.chain.clients import ChainClients, token_of
from tallynode.node.chain.wallet import CannotSign
from tallynode.node.settlement.settler import Stuck, Undecided
from tallynode.node.settlement.x402.authorization import AuthorizationOnChain
from tallynode.node.settlement.x402.facilitator import Facilitator, require_facilitator
from tallynode.wire import json_codec
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Authorization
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


async def send(
    transfer: OutgoingTransfer, chains: ChainClients, facilitator: Facilitator | None, now: int
) -> str:
    """Return the transaction, or raise Undecided. A debt is never declined."""
    asset, seconds = transfer.asset, now // SECOND
    authorization = Authorization(
        payer=transfer.wallet,
        payee=transfer.to,
        value=transfer.amount,
        valid_after=seconds - CLOCK_SKEW_SECS,
        valid_before=seconds + VALIDITY_SECS,
        nonce=transfer.nonce,
    )
    on_chain = None
    if (chain := chains.chain(asset)) is not None:
        # Any earlier attempt may be the one that was mined, so the search covers all of them.
        start = transfer.since // SECOND - CLOCK_SKEW_SECS
        on_chain = AuthorizationOnChain(
            chain, asset, evolve(authorization, valid_after=start), start
        )
        if isinstance(status := await on_chain.status(), Used):
            return _checked_transaction(on_chain, status)
        if not isinstance(status, Pending):
            raise Stuck(f"the chain will not accept the transfer: {status.why}")
    facilitator = require_facilitator(facilitator)
    payload, requirements = await _sign(authorization, asset, chains)
    if objection := await facilitator.objection(payload, requirements):
        if on_chain and isinstance(status := await on_chain.status(), Used):
            return _checked_transaction(on_chain, status)
        other_cause = "" if on_chain else ", or the money was sent already"
        raise Stuck(
            f"the facilitator says {objection}; {transfer.wallet} may lack the funds{other_cause}"
        )
    if on_chain is None:
        return await facilitator.settle(payload, requirements, asset.network, transfer.amount)
    used = await on_chain.settle(facilitator, payload, requirements)
    return _checked_transaction(on_chain, used)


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
