"""The market's side of funding: terms for any amount. The prepaid path does the rest.

The claim of such a task is its credit and its completion, in one write.
"""

import re
from collections.abc import Callable
from pathlib import Path

from tallynode.config.market import MAX_NAME_LENGTH
from tallynode.config.model import Price, Service
from tallynode.config.tokens import Assets
from tallynode.journal.admissions import Terms
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import Owner
from tallynode.node.chain.clients import ChainClients
from tallynode.node.market.context import Visit
from tallynode.node.market.market import Market
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider.catalog import terms_of
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments.funding import SERVICE_ID, FundingRequest
from tallynode.wire.payments.x402 import MAX_AMOUNT
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response

KEPT_SECS = 7 * 86_400  # A payment that its buyer has not claimed by then is refunded.
MAX_OPEN = 1024
MAX_OPEN_PER_PEER = 16


class Funding:
    def __init__(
        self, identity: Identity, market: Market, purse: ChainClients, assets: Callable[[], Assets]
    ) -> None:
        self._identity = identity
        self._market = market
        self._purse = purse
        self._assets = assets

    def resolve(self, brief: Brief) -> Terms | str:
        wanted = FundingRequest(brief.prompt, brief.revision or "")
        try:
            return self._market.read(lambda visit: self._terms(visit, wanted))
        except Refused as refusal:
            return str(refusal)

    async def offer(self, request: Request) -> Response:
        """Offers only the caller's own profiles, so that a slip of the pen funds no stranger."""
        try:
            wanted = load(request.body, FundingRequest)
            caller = Owner.peer(request.peer)
            terms = self._market.read(lambda visit: self._terms(visit, wanted), caller)
        except Malformed as error:
            return Response(STATUS_BAD_REQUEST, shorten(str(error)).encode())
        except Refused as refusal:
            return Response(STATUS_REFUSED, shorten(str(refusal)).encode())
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")
        return Response(OK, dump(terms.offer))

    def _price(self, network: str, asset: str, amount: int) -> Price:
        """Real money goes to the wallet that later pays it out."""
        wallet, known = self._purse.signer(), self._assets().find(network, asset)
        pay_to = wallet.address if wallet else None
        return Price(network, asset, amount, pay_to, known.extra if known else ())

    def _terms(self, visit: Visit, wanted: FundingRequest) -> Terms:
        network, asset = visit.settings.network, visit.settings.asset
        if network is None or asset is None:
            why = "this market is in credits, which its operator deposits; it takes no payment"
            raise Refused("no_asset", why)
        if not re.fullmatch("[1-9][0-9]{0,38}", wanted.amount) or int(wanted.amount) > MAX_AMOUNT:
            raise Refused("bad_request", "the amount must be from 1 to 2^128 - 1")
        if (name := visit.actor(wanted.profile).name) != wanted.profile:
            raise Refused("bad_request", f"write the profile's name as {name!r}")
        service = Service(
            id=SERVICE_ID,
            revision=wanted.amount,
            price=self._price(network, asset, int(wanted.amount)),
            executor="command",
            argv=(),  # Nothing runs.
            directory=Path(),
            reservation_retention_secs=KEPT_SECS,
            retention_secs=KEPT_SECS,
            max_in_flight=MAX_OPEN,
            max_reservations_per_peer=MAX_OPEN_PER_PEER,
            max_prompt_bytes=MAX_NAME_LENGTH,
            max_context_refs=0,
            max_tags=0,
        )
        return terms_of(self._identity, service)
