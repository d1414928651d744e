"""One attempt to send money from the wallet, for a refund or a payout.

The nonce is fixed, and a token takes a nonce once from each wallet. So any number of attempts,
with any crash or restore between them, send the money once, as long as the wallet stays the same.
"""

from attrs import frozen

from tallynode.config.tokens import Asset
from tallynode.journal.values import SECOND
from tallynode.node.chain.authorization import Pending, Used
from tallynode.node.chain.clients import ChainClients, token_of
from tallynode.node.chain.wallet import CannotSign
from tallynode.node.settlement.settler import Stuck, Undecided
from tallynode.node.settlement.x402.authorization import Watch, reported
from tallynode.node.settlement.x402.facilitator import Facilitator
from tallynode.wire import json_codec
from tallynode.wire.payments import evm
from tallynode.wire.payments.evm import Authorization
from tallynode.wire.payments.x402 import Requirements

LIFE_SECS = 120
SKEW_SECS = 600  # How far a chain's clock may be behind ours.


@frozen(kw_only=True)
class Sending:
    asset: Asset
    wallet: str  # On record before the first attempt.
    to: str
    amount: int
    nonce: str
    since: int  # When the debt arose, or earlier.


async def send(it: Sending, purse: ChainClients, facilitator: Facilitator | None, now: int) -> str:
    """Returns the transaction. Raises Undecided: a debt is never declined."""
    asset, seconds = it.asset, now // SECOND
    window = seconds - SKEW_SECS, seconds + LIFE_SECS
    authorization = Authorization(it.wallet, it.to, it.amount, *window, it.nonce)
    watch = None
    if (chain := purse.chain(asset)) is not None:
        # Any earlier attempt may be the one that was mined.
        start = it.since // SECOND - SKEW_SECS
        attempts = Authorization(it.wallet, it.to, it.amount, start, window[1], it.nonce)
        watch = Watch(chain, asset, attempts, start)
        if isinstance(fate := await watch.fate(), Used):
            return _judge(watch, fate)
        if not isinstance(fate, Pending):
            raise Stuck(f"the chain will not take it: {fate.why}")
    if facilitator is None:
        raise Stuck("the config has no facilitator_url")
    payload, terms = await _sign(authorization, asset, purse)
    if objection := await facilitator.objection(payload, terms):
        if watch and isinstance(fate := await watch.fate(), Used):
            return _judge(watch, fate)
        guess = "" if watch else ", or it was sent already"
        raise Stuck(f"the facilitator says {objection}; {it.wallet} may lack the funds{guess}")
    if watch is None:
        return reported(await facilitator.settle(payload, terms), asset.network, it.amount)
    return _judge(watch, await watch.settle(facilitator, payload, terms))


async def _sign(it: Authorization, asset: Asset, purse: ChainClients) -> tuple[bytes, bytes]:
    signer = purse.signer()
    if signer is None or not evm.same(signer.address, it.payer):
        raise Stuck(f"it was begun from the wallet {it.payer}, and no other may send it")
    try:
        signature = await signer.sign(token_of(asset), it)
    except CannotSign as error:
        raise Undecided(str(error)) from None
    price = asset.network, str(it.value), asset.asset
    terms = Requirements(evm.SCHEME, *price, it.payee, LIFE_SECS, dict(asset.extra))
    return evm.write_payload(terms, it, signature), json_codec.encode(terms)


def _judge(watch: Watch, used: Used) -> str:
    watch.require_deep(used)
    if not watch.is_whole(used):
        raise Stuck(f"{used.transfer.transaction} spent its nonce on another transfer")
    return used.transfer.transaction
