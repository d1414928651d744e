"""Learns the price, limits and schema of each service that a batch buys, asking only once."""

import time

from msgspec import Struct

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Exit, Failure
from tallynode.node.cli.commands.buy.batch_input import MAX_NAMES_SHOWN, some_of
from tallynode.node.cli.support.terminal import ProgressLine
from tallynode.wire.admin.offers import (
    DESCRIBE,
    FIND,
    DescribeRequest,
    FindRequest,
    OfferView,
    ProviderView,
    RateView,
)
from tallynode.wire.admin.orders import ANY_PEER
from tallynode.wire.admin.status import PeerStatus

LOADING_TIMEOUT_SECS = 600  # A typed service has no schema until its function has loaded.
_LOADING_POLL_SECS = 0.25


class Terms(Struct, frozen=True):
    """What is known about one service of one peer, or of the best provider for `any`.

    `obstacle` says why the peer cannot be reached at present, and `fault` says why the service can
    never be bought. Neither matters for a task that an earlier run has bought.
    """

    offer: OfferView | None = None
    rate: RateView | None = None
    obstacle: Failure | None = None
    fault: str | None = None


class Offers:
    """Resolves the names of peers, and looks up their services."""

    def __init__(
        self, daemon: AdminClient, peers: list[PeerStatus], progress: ProgressLine
    ) -> None:
        self._daemon = daemon
        self._progress = progress
        self._node_ids = {peer.name: peer.node_id for peer in peers if peer.name}
        self._catalogs: dict[str, dict[str, OfferView] | Failure] = {}
        self._terms: dict[tuple[str, str], Terms] = {}

    def node_id(self, peer: str) -> str:
        """Return a peer's node id, or `any`. Raises ValueError."""
        if peer == ANY_PEER:
            return ANY_PEER
        if peer in self._node_ids:
            return self._node_ids[peer]
        if peer.isascii() and peer.isdigit() and len(peer) <= 20 and int(peer) < 2**64:
            return str(int(peer))
        names = ", ".join(list(self._node_ids)[:MAX_NAMES_SHOWN]) or "none"
        raise ValueError(f"{peer!r} is neither a node id nor a peer's name (peers: {names})")

    def terms(self, peer: str, service: str) -> Terms:
        key = self.node_id(peer), service
        if key not in self._terms:
            is_any = peer == ANY_PEER
            self._terms[key] = self._of_best(service) if is_any else self._of_peer(peer, service)
        return self._terms[key]

    def _providers(self, service: str) -> list[ProviderView]:
        self._progress.show("Searching the mesh")
        found = self._daemon.call(FIND, FindRequest(service)).items
        return [each for each in found if each.dialable]

    def _of_best(self, service: str) -> Terms:
        usable = [each for each in self._providers(service) if not each.record.denied]
        if not usable:
            return Terms(fault=f"no node that can be dialled offers {service!r}")
        for provider in usable:
            if (terms := self._of_peer(provider.node_id, service)).offer:
                return terms
        return Terms(rate=usable[0])

    def _of_peer(self, peer: str, service: str) -> Terms:
        node_id, deadline = self.node_id(peer), time.monotonic() + LOADING_TIMEOUT_SECS
        while True:
            if isinstance(catalog := self._catalog(peer, node_id), Failure):
                if catalog.code == "unknown_peer":
                    return Terms(fault=catalog.detail)
                return Terms(obstacle=None if catalog.code == "no_catalog" else catalog)
            if (offer := catalog.get(service)) is None:
                sold = some_of(catalog) if catalog else "nothing"
                return Terms(fault=f"{peer} does not sell {service!r}; it sells {sold}")
            if offer.input_schema is not None or not offer.typed:
                return Terms(offer, self._rate(node_id, offer))
            if time.monotonic() >= deadline:
                return Terms(fault=f"{service!r} has not loaded at {peer}, so its input is unknown")
            time.sleep(_LOADING_POLL_SECS)
            del self._catalogs[node_id]

    def _rate(self, node_id: str, offer: OfferView) -> RateView:
        """Return the one of an offer's prices that this node prefers to pay."""
        listed = self._providers(offer.service_id) if offer.other_prices else []
        return next((each for each in listed if each.node_id == node_id and each.prices), offer)

    def _catalog(self, peer: str, node_id: str) -> dict[str, OfferView] | Failure:
        if node_id not in self._catalogs:
            self._progress.show(f"Asking {peer} what it sells")
            try:
                offers = self._daemon.call(DESCRIBE, DescribeRequest(node_id)).items
                self._catalogs[node_id] = {offer.service_id: offer for offer in offers}
            except Failure as failure:
                if failure.exit_status is Exit.NO_DAEMON:
                    raise
                self._catalogs[node_id] = failure
        return self._catalogs[node_id]
