"""Lets a peer pay into the balance of one of its profiles.

Funding is sold as an ordinary paid task, whose prompt is the profile's name and whose revision is
the amount. This module only makes the terms. The provider takes the payment, and the write that
claims the task also credits the profile and completes the task.
"""

from collections.abc import Callable

from tallynode.config.market import MAX_NAME_LENGTH
from tallynode.config.model import Price
from tallynode.config.tokens import Assets
from tallynode.journal.admissions import Admission, Terms
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.market.ledger import OUTSIDE, Account, Transfer
from tallynode.journal.values import Owner
from tallynode.node.chain.clients import ChainClients
from tallynode.node.market.context import MarketContext
from tallynode.node.market.store import MarketStore
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider.catalog import funding_terms
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments.funding import BAD_AMOUNT, SERVICE_ID, FundingRequest, amount_in
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response


def funding_transfer(admission: Admission) -> Transfer:
    """Return the credit that the payment of a funding task buys."""
    payment, brief = admission.payment, admission.brief
    if payment is None or brief is None:
        raise LookupError(f"task {admission.task_id!r} has no payment to credit")
    account = Account(brief.prompt, "available")
    return Transfer("funding", payment.quote_id, OUTSIDE, account, payment.price.units)


class Funding:
    """Makes the offer and the terms for a funding task of any amount."""

    def __init__(
        self,
        identity: Identity,
        store: MarketStore,
        chain: ChainClients,
        assets: Callable[[], Assets],
    ) -> None:
        self._identity = identity
        self._store = store
        self._chain = chain
        self._assets = assets

    def resolve(self, brief: Brief) -> Terms | str:
        """Return the terms of a funding task, or the reason for refusing the task."""
        wanted = FundingRequest(brief.prompt, brief.revision or "")
        try:
            return self._store.read(lambda context: self._terms(context, wanted))
        except Refused as refusal:
            return str(refusal)

    async def offer(self, request: Request) -> Response:
        """Answer only for the caller's own profiles, so that a typo cannot fund a stranger."""
        try:
            wanted = load(request.body, FundingRequest)
            caller = Owner.peer(request.peer)
            terms = self._store.read(lambda context: self._terms(context, wanted), caller)
        except Malformed as error:
            return Response(STATUS_BAD_REQUEST, shorten(str(error)).encode())
        except Refused as refusal:
            return Response(STATUS_REFUSED, shorten(str(refusal)).encode())
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")
        return Response(OK, dump(terms.offer))

    def _price(self, network: str, asset: str, amount: int) -> Price:
        """Name the wallet as the payee of real money, because withdrawals are paid from there."""
        wallet, known = self._chain.signer(), self._assets().find(network, asset)
        pay_to = wallet.address if wallet else None
        return Price(network, asset, amount, pay_to, known.extra if known else ())

    def _terms(self, context: MarketContext, wanted: FundingRequest) -> Terms:
        network, asset = context.settings.network, context.settings.asset
        if network is None or asset is None:
            why = "this market is in credits, which its operator deposits; it takes no payment"
            raise Refused("no_asset", why)
        if (amount := amount_in(wanted.amount)) is None:
            raise Refused("bad_request", BAD_AMOUNT)
        if (name := context.actor(wanted.profile).name) != wanted.profile:
            raise Refused("bad_request", f"write the profile's name as {name!r}")
        price = self._price(network, asset, amount)
        return funding_terms(self._identity, SERVICE_ID, price, MAX_NAME_LENGTH)
