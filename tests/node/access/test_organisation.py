"""Whole nodes in an organisation, on the mock clock."""

import trio
from attrs import evolve

from tallynode.config.model import Audience
from tallynode.node.access import rules
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.organisation import call_proof
from tallynode.wire.organisation.credentials import Revocations
from tallynode.wire.payments.pay import PaymentRejected
from tallynode.wire.rpc.frames import UNAUTHORIZED
from tallynode.wire.trust import Trust
from tests.support.netlike import NetLikeMesh
from tests.support.organisation import MemoryOrganisation
from tests.support.trading import PRICE, RawRequester, brief, paid, trading, until

OURS, THEIRS = MemoryOrganisation(), MemoryOrganisation(b"t")


def join(host, organisation=OURS, **changes):
    host.configure(organisation=organisation.settings(host.identity, **changes))
    return host


def floor(host):
    return Revocations({host.identity.entity_id: 1})


async def refusal_of(buyer, seller, task_id="t"):
    refusal = (await buyer.buy(seller, "paid", "hi", task_id)).refusal
    assert not refusal.retryable
    return refusal.message


async def net_member(nodes, seller, name="net", identity=None):
    """Start a requester that links as Net does, and so proves nothing except by signing calls."""
    client = nodes.cluster.host(name, dials=[seller], kind=RawRequester)
    client.identity = identity or client.identity
    client.node_id, context = client.identity.node_id, client.mesh._context
    client.mesh = NetLikeMesh(
        identity=client.identity,
        psk=context.psk,
        peers=[seller.as_peer()],
        transport=context.transport,
        now_ns=client.now_ns,
        random=context.random,
        counters=context.counters,
    )
    client.mesh.set_organisation(OURS.settings(client.identity))
    seller.configure(peers=(evolve(client.as_peer(), address=None),))
    return await client.start()


@trading
async def test_only_a_valid_member_finds_and_buys(nodes):
    seller = join(await nodes.seller(paid()))
    member, revoked, foreign, stranger = [await nodes.buyer(seller) for _ in range(4)]
    join(member), join(revoked), join(foreign, THEIRS)
    join(seller, revocations=floor(revoked))
    await trio.sleep(3)
    for host, is_found in ((member, True), (foreign, False), (stranger, False)):
        found = [node.node_id for node in host.node.mesh.providers(documents.DESCRIBE)]
        assert (seller.node_id in found) is is_found
    public = next(n for n in stranger.node.mesh.providers(None) if n.node_id == seller.node_id)
    assert public.metadata == {}

    for task_id in ("first", "repeat"):
        assert (await member.buy(seller, "paid", "hi", task_id)).phase == "finished"
    for host in (revoked, foreign, stranger):
        assert "admits only members" in await refusal_of(host, seller)
    join(seller, revocations=Revocations(grant_ids=frozenset([OURS.grant(member.identity).id])))
    assert "admits only members" in await refusal_of(member, seller)
    assert (len(seller.tasks()), len(seller.settler.charges)) == (2, 2)

    join(seller, sell_to="anyone")
    assert (await stranger.buy(seller, "paid", "hi", "open")).phase == "finished"


@trading
async def test_a_buyer_pays_neither_a_revoked_provider_nor_a_stranger_that_it_excludes(nodes):
    seller, buyer = await nodes.pair()
    join(buyer, buy_from="members")
    assert "has not shown that it is a member" in await refusal_of(buyer, seller)
    join(seller)
    await buyer.prepare(seller, task_id="prepared")
    join(buyer, revocations=floor(seller))
    order = await buyer.step("purchase", seller, task_id="prepared")
    assert order.refusal.reason == "provider_not_member"
    assert "has revoked this provider" in await refusal_of(buyer, seller, "new")
    assert (seller.settler.charges, buyer.spent()) == ([], 0)

    join(seller, membership=OURS.membership(seller.identity, generation=1))
    await trio.sleep(3)
    assert (await buyer.buy(seller, "paid", "hi", "again")).phase == "finished"


@trading
async def test_a_paid_order_outlasts_an_expired_grant(nodes):
    seller, buyer = await nodes.pair()
    join(seller), join(buyer, grant=OURS.grant(buyer.identity, secs=30))
    await buyer.buy(seller, "paid", "sleep:60", wait=False)
    await trio.sleep(120)
    assert "the dispatcher grant has expired" in buyer.order(seller).refusal.message
    join(buyer)
    await until(lambda: buyer.order(seller).phase == "finished")
    assert buyer.spent() == PRICE


@trading
async def test_a_proof_makes_a_net_node_proved_at_any_address(nodes):
    seller = await nodes.seller(paid(audience=Audience(None, Trust.PROVED)))
    join(seller, sell_to="anyone").configure(unproved="refuse")
    member = await net_member(nodes, seller)
    await trio.sleep(1)
    await member.run(brief())
    seller.configure(unproved="address")
    moved = await net_member(nodes, seller, "moved", member.identity)
    await trio.sleep(1)
    assert (await moved.state()).state == "completed"
    moved.mesh.set_organisation(None)
    unsigned = await moved.call(documents.STATUS, wrap("t"))
    assert (unsigned.status, unsigned.body.decode()) == (UNAUTHORIZED, rules.WEAKER)


@trading
async def test_a_call_is_admitted_once_and_paid_for_only_by_its_unrevoked_member(nodes):
    seller = join(await nodes.seller())
    member = await net_member(nodes, seller)
    reservation = await member.prepare(brief())
    other = await nodes.client(seller)
    assert await other.quote(reservation) == rules.NOT_PAYER

    member.mesh._client._random_id = lambda: 7
    assert await member.status("unknown") is None
    assert await member.call(documents.STATUS, wrap("unknown")) == call_proof.DENIED
    del member.mesh._client._random_id

    signed = await member.quote(reservation)
    join(seller, revocations=floor(member))
    assert await member.quote(reservation) == rules.REVOKED
    assert await member.pay(signed) == PaymentRejected(rules.REVOKED)
    assert seller.settler.charges == []
