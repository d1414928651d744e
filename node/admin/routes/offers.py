"""The routes that ask one peer for its services, and search the mesh for a service."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import asdict

from tallynode.config.model import Config
from tallynode.config.tokens import Assets
from tallynode.journal.values import Money
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.params import peer_id
from tallynode.node.admin.views import peer_name
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.recovery.unresolved import stake
from tallynode.node.requester import checks
from tallynode.node.requester.requester import Requester
from tallynode.node.requester.selection import record
from tallynode.node.requester.selection.browse import ServiceListing
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.details import OfferDetails
from tallynode.wire.a2a.documents import Offer
from tallynode.wire.admin import offers as api
from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.orders import ANY_PEER
from tallynode.wire.errors import Malformed
from tallynode.wire.json_codec import decode
from tallynode.wire.payments.rates import Rate

MAX_PROVIDERS_ASKED = 3


def _rate_view(price: Money | None, rate: Rate | None, assets: Assets) -> api.RateView:
    if price is None or rate is None:
        return api.RateView(**stake(price, assets), per_kib=None, metered=False)
    show = partial(assets.show, price.network, price.asset)
    shown = f"{'up to ' * rate.metered}{show(int(rate.amount))}"
    if per_kib := int(rate.per_kib):
        shown += f" + {show(per_kib)} per KiB"
    return api.RateView(
        amount=rate.amount,
        asset=price.asset,
        network=price.network,
        price=shown,
        per_kib=rate.per_kib if per_kib else None,
        metered=rate.metered,
    )


def _detail_fields(details: OfferDetails | None) -> dict[str, Any]:
    if details is None:
        return {}
    fields = asdict(details) | {"input_schema": None}
    del fields["revision"]
    with suppress(Malformed):
        if details.input_schema is not None:
            fields["input_schema"] = decode(details.input_schema.encode(), dict[str, Any])
    return fields


def _offer_view(offer: Offer, details: OfferDetails | None, assets: Assets) -> api.OfferView:
    first_price, prices = asdict(_rate_view(None, None, assets)), []
    if offer.pricing_terms is not None:
        options = checks.price_options(offer.pricing_terms)
        prices = [_rate_view(option.price, option.rate, assets) for option in options]
        # A service whose prices cannot be read must not be shown as free.
        unreadable = dict.fromkeys(PriceView.__struct_fields__, "unreadable")
        first_price = asdict(prices[0]) if prices else unreadable
    return api.OfferView(
        service_id=offer.service_id,
        revision=offer.revision,
        description=offer.description,
        max_prompt_bytes=offer.bounds.max_prompt_bytes,
        max_in_flight=offer.bounds.max_in_flight,
        retention_secs=offer.retention_secs,
        other_prices=prices[1:],
        **_detail_fields(details),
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
    config: Config, mesh: Mesh, requester: Requester, found: ServiceListing
) -> api.ProviderView:
    listing, service = found.provider, found.service
    prices = [_rate_view(each, listing.rates.get(each), config.assets) for each in listing.prices]
    return api.ProviderView(
        node_id=str(listing.node_id),
        name=mesh.announced_name(listing.node_id),
        peer_name=peer_name(config, listing.node_id),
        service_id=service,
        description=found.description,
        revision=listing.revision,
        prices=None if listing.revision is None else prices,
        dialable=listing.dialable,
        record=_record_view(config, requester, listing.node_id, service or ""),
        **asdict(prices[0] if prices else _rate_view(None, None, config.assets)),
    )


def routes(config: Callable[[], Config], mesh: Mesh, requester: Requester) -> Routes:
    async def offers_of(peer: int, service: str | None) -> api.OfferList:
        offers = [
            each for each in await requester.describe(peer) if service in (None, each.service_id)
        ]
        if service is not None and not offers:
            raise Refused("no_such_service", reasons.no_service(service))
        details, assets = await requester.details(peer, offers), config().assets
        return api.OfferList(
            [_offer_view(offer, details.get(offer.service_id), assets) for offer in offers]
        )

    async def describe(request: api.DescribeRequest) -> api.OfferList:
        if request.peer != ANY_PEER or request.service is None:
            return await offers_of(peer_id(config(), request.peer), request.service)
        for listing in (await requester.find(request.service))[:MAX_PROVIDERS_ASKED]:
            with suppress(Refused):
                return await offers_of(listing.node_id, request.service)
        raise Refused("no_provider", f"no node that answers offers {request.service!r}")

    async def find(request: api.FindRequest) -> api.ProviderList:
        if request.service is None:
            found = await requester.browser.search(request.words.strip(), config().spend)
        else:
            found = await requester.browser.providers_of(request.service, config().spend)
        return api.ProviderList([_provider_view(config(), mesh, requester, each) for each in found])

    return [Route(api.DESCRIBE, describe), Route(api.FIND, find)]
