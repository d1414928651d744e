"""`find` on the mock clock. The buyer knows one hub, and the sellers know only that hub too."""

import pytest
import trio

from tallynode.config.model import HostPort, MarketSettings
from tallynode.journal.values import Money
from tallynode.node.mesh.gossip import send as gossip
from tallynode.node.requester.selection.finder import ProviderListing
from tallynode.wire.a2a import advert
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.payments import prepaid
from tallynode.wire.transport import announcement
from tests.support.memory import service
from tests.support.trading import PlainProvider, ScriptedProvider, paid, trading


def musd(amount):
    return (Money("mock:net", "musd", str(amount)),)


async def around_a_hub(nodes, *catalogs):
    hub = await nodes.seller(service("hub"))
    sellers = [await nodes.buyer(hub, services=catalog) for catalog in catalogs]
    buyer = await nodes.buyer(hub)
    await trio.sleep(15)
    return buyer, *sellers


def linked(host):
    return {peer.node_id for peer in host.node.mesh.peers() if peer.connected}


@trading
async def test_announcements_alone_give_revision_and_price_and_follow_a_reload(nodes):
    buyer, ann, bob, _ = await around_a_hub(nodes, [paid(7)], [paid(None)], [service("other")])
    assert set(await buyer.node.requester.finder.find("paid")) == {
        ProviderListing(ann.node_id, True, "r1", musd(7)),
        ProviderListing(bob.node_id, True, "r1"),
    }
    assert len(linked(buyer)) == 1

    ann.sell(paid(7), paid(9, revision="r2"))
    bob.sell()
    await trio.sleep(15)
    assert await buyer.node.requester.finder.find("paid") == [
        ProviderListing(ann.node_id, True, "r2", musd(9))
    ]
    order = await buyer.node.requester.buy_any(Brief("t", "hi", service="paid"), wait=True)
    assert (order.state.result_ref, order.quoted.price.amount) == ("hi", "9")

    await ann.crash()
    await trio.sleep(400)
    assert await buyer.node.requester.finder.find("paid") == []


@trading
async def test_a_catalog_too_large_to_announce_is_asked_for(nodes):
    buyer, seller = await around_a_hub(nodes, [service(f"s{n:03}", n + 1) for n in range(120)])
    assert await buyer.node.requester.finder.find("s000") == [
        ProviderListing(seller.node_id, True, "r1", musd(1))
    ]
    assert seller.node_id not in linked(buyer)
    assert await buyer.node.requester.finder.find("s119") == [
        ProviderListing(seller.node_id, True, "r1", musd(120))
    ]
    assert await buyer.node.requester.finder.find("absent") == []

    await seller.crash()
    assert await buyer.node.requester.finder.find("s119") == [
        ProviderListing(seller.node_id, dialable=False)
    ]


@trading
async def test_a_full_catalog_fits_beside_every_rpc_service_and_a_long_name_and_address(nodes):
    services = [service(f"s{n:03}", n + 1) for n in range(120)]
    seller = await nodes.seller(*services, market=MarketSettings(network="mock:net", asset="musd"))
    announcer = seller.node.mesh._context.announcer
    announcer.set_name("\U0001f469" * 64)
    announcer.set_configured_address(HostPort("h" * 253, 65535))
    body = announcer.body(trio.current_time())
    assert prepaid.SERVICE.encode() in body and b"tally.market.hire" in body
    assert announcement.MAX_METADATA_BYTES < len(body) <= announcement.MAX_BYTES


@pytest.mark.parametrize("text", ["", "[]", '["r",[["n","a","-1"]]]', "[" * 2000], ids=len)
@trading
async def test_an_unreadable_entry_is_asked_about(nodes, text):
    provider, buyer = await nodes.scripted(ScriptedProvider)
    provider.mesh.set_metadata({advert.CATALOG_KEY: "1", "tally.offer.paid": text})
    await trio.sleep(15)
    assert await buyer.node.requester.finder.find("paid") == [
        ProviderListing(provider.node_id, True, "r1", musd(25))
    ]


@trading
async def test_a_provider_with_no_catalog_is_not_listed(nodes):
    _, buyer = await nodes.scripted(PlainProvider)
    assert await buyer.node.requester.finder.find("paid") == []


@trading
async def test_a_node_that_has_just_started_finds_beyond_its_peer(nodes):
    buyer, seller = await around_a_hub(nodes, [paid()])
    await buyer.restart()
    assert [listing.node_id for listing in await buyer.node.requester.finder.find("paid")] == [
        seller.node_id
    ]


@trading
async def test_a_node_that_has_just_started_waits_for_the_batches_of_its_peer(nodes, monkeypatch):
    buyer, *sellers = await around_a_hub(nodes, *[[paid()]] * 4)
    monkeypatch.setattr(gossip, "BATCH", 1)
    await buyer.restart()
    assert len(await buyer.node.requester.finder.find("paid")) == len(sellers)


@pytest.mark.parametrize("by_id", [False, True])
@trading
async def test_nodes_that_start_together_find_each_other(nodes, by_id):
    hub = await nodes.seller(service("hub"))
    await hub.crash()
    seller = await nodes.buyer(hub, services=[paid()])
    await hub.start()  # The seller's first dial is lost.
    finder = (await nodes.buyer(hub)).node.requester.finder
    assert await (finder.knows(seller.node_id) if by_id else finder.find("paid"))
    assert not await finder.knows(1)
    began = trio.current_time()
    assert (await finder.knows(1), await finder.find("absent")) == (False, [])
    assert trio.current_time() == began
