"""The routes that ask one peer for its services, and search the mesh for a service."""

from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.config.tokens import Assets
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.params import peer_id
from tallynode.node.admin.views import peer_name
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.recovery.unresolved import stake
from tallynode.node.requester import checks
from tallynode.node.requester.requester import Requester
from tallynode.node.requester.selection import record
from tallynode.node.requester.selection.finder import ProviderListing
from tallynode.wire.a2a.details import OfferDetails
from tallynode.wire.a2a.documents import Offer
from tallynode.wire.admin import offers as api
from tallynode.wire.admin.common import PriceView


def _offer_view(offer: Offer, details: OfferDetails | None, assets: Assets) -> api.OfferView:
    first_price, prices = stake(None, assets), []
    if offer.pricing_terms is not None:
        options = checks.price_options(offer.pricing_terms)
        prices = [stake(option.price, assets) for option in options]
        # A service whose prices cannot be read must not be shown as free.
        first_price = prices[0] if prices else dict.fromkeys(first_price, "unreadable")
    return api.OfferView(
        service_id=offer.service_id,
        revision=offer.revision,
        description=offer.description,
        max_prompt_bytes=offer.bounds.max_prompt_bytes,
        max_in_flight=offer.bounds.max_in_flight,
        other_prices=[PriceView(**price) for price in prices[1:]],
        refund_on_failure=details.refund_on_failure if details else None,
        refund_unresolved_after_secs=details.refund_unresolved_after_secs if details else None,
        **first_price,
    )


def _record_view(
    config: Config, requester: Requester, node_id: int, service: str
) -> api.RecordView:
    found = requester.record_with(node_id, service)
    return api.RecordView(
        tasks=found.tasks,
        failures=found.failures,
        refunds=found.refunds,
        mean_secs=record.mean_secs(found),
        passed_over=record.is_passed_over(found, requester.orders.now()),
        denied=node_id in config.denied_providers,
    )


def _provider_view(
    config: Config, mesh: Mesh, requester: Requester, service: str, listing: ProviderListing
) -> api.ProviderView:
    prices = [PriceView(**stake(price, config.assets)) for price in listing.prices]
    return api.ProviderView(
        node_id=str(listing.node_id),
        name=mesh.announced_name(listing.node_id),
        peer_name=peer_name(config, listing.node_id),
        service_id=service,
        revision=listing.revision,
        prices=None if listing.revision is None else prices,
        dialable=listing.dialable,
        record=_record_view(config, requester, listing.node_id, service),
        **stake(listing.prices[0] if listing.prices else None, config.assets),
    )


def routes(config: Callable[[], Config], mesh: Mesh, requester: Requester) -> Routes:
    async def describe(request: api.DescribeRequest) -> api.OfferList:
        peer, assets = peer_id(config(), request.peer), config().assets
        offers = await requester.describe(peer)
        details = await requester.details(peer, offers)
        return api.OfferList(
            [_offer_view(offer, details.get(offer.service_id), assets) for offer in offers]
        )

    async def find(request: api.FindRequest) -> api.ProviderList:
        listings = await requester.find(request.service)
        return api.ProviderList(
            [
                _provider_view(config(), mesh, requester, request.service, listing)
                for listing in listings
            ]
        )

    return [Route(api.DESCRIBE, describe), Route(api.FIND, find)]
