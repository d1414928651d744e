"""A second node with the mesh key claims a tallynode's id, and replays its announcement."""

import random
from collections import Counter

import pytest
import trio
from attrs import evolve

from tallynode.config.model import MarketSettings, Peer
from tallynode.journal.values import SECOND
from tallynode.node.market import operations as op
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.wire import market as signed
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.admin import market_requests as ask
from tallynode.wire.identity import Identity
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import refund
from tallynode.wire.rpc.frames import OK, Response
from tests.support.memory import PSK
from tests.support.netlike import mesh_class
from tests.support.trading import RawRequester, brief, free, paid, trading, until

SECRET = "sleep:100000"
OWN = Identity.from_seed(bytes(32))


class Impostor:
    """It is on the victim's own IP address, and has all that the victim ever made public."""

    def __init__(self, victim, seller, announcement, *, seals, host=None):
        self.seller = seller
        self.mesh = mesh_class(seals)(
            identity=evolve(OWN, node_id=victim.node_id),
            psk=PSK,
            peers=[seller.as_peer()],
            transport=victim.cluster.network.endpoint((host or victim.address[0], 7451)),
            now_ns=victim.now_ns,
            random=random.Random(1).randbytes,
            counters=Counter(),
        )
        self.mesh._context.announcer._sign = lambda: announcement
        victim.cluster.nursery.start_soon(self.mesh.run)

    async def ask(self, service, body):
        """Return the body of the answer, or None if the call fails or is refused."""
        try:
            response = await self.mesh.call(self.seller.node_id, service, body, timeout=3)
        except CallFailed:
            return None
        return response.body if response.status == OK else None

    async def try_every_service(self, work, deal, copied):
        """Return the services that gave the impostor something."""
        own = signed.sign(
            OWN, self.seller.node_id, SHOW, _show(deal), None, copied.header.expires_ns
        )
        attempts = {
            "status": (documents.STATUS, wrap(work.task_id)),
            "prepare": (documents.PREPARE, wrap(work)),
            "submit": (documents.SUBMIT, wrap(work)),
            "cancel": (documents.CANCEL, wrap(work.task_id)),
            "market status": (documents.STATUS, wrap(deal)),
        }
        got = [name for name, call in attempts.items() if await self.ask(*call) not in NOTHING]
        for name, part in (("own key", own[0]), ("replay", copied)):
            answer = await self.ask(SHOW, signed.encode(part))
            if answer and isinstance(signed.read_answer(answer), signed.Done):
                got.append(name)
        return got


SHOW = signed.service("show")
NOTHING = (None, wrap(None))


def _show(deal):
    return dump({"as": "victim", "task": deal})


def announcement_of(mesh):
    return mesh._context.announcer.body(trio.current_time())


async def scene(nodes):
    """A tallynode with a running task, a profile and a market task at a seller."""
    seller = await nodes.seller(paid(timeout_secs=10**6), market=MarketSettings())
    victim = await nodes.buyer(seller)
    work = (await victim.buy(seller, "paid", SECRET, wait=False)).brief
    remote = victim.node.remote_markets
    await remote.perform(seller.node_id, op.ADD_PROFILE, ask.AddProfile(name="victim"))
    await seller.node.market.perform(op.ADD_PROFILE, ask.AddProfile(name="worker"), None)
    hire = ask.Hire(actor="victim", provider="worker", text=SECRET, price="0")
    return seller, victim, work, (await remote.perform(seller.node_id, op.HIRE, hire)).id


def signed_show(victim, seller, deal):
    expiry = victim.now_ns() + 250 * SECOND
    return signed.sign(victim.identity, seller.node_id, SHOW, _show(deal), None, expiry)[0]


@pytest.mark.parametrize("seals", [False, True], ids=["as Net", "as a tallynode"])
@pytest.mark.parametrize("when", ["beside it", "while it is away", "after restarts"])
@trading
async def test_it_gets_nothing_and_the_owner_loses_nothing(nodes, when, seals):
    seller, victim, work, deal = await scene(nodes)
    announcement = announcement_of(victim.node.mesh)
    if when != "beside it":
        await victim.crash()
        await trio.sleep(1000)  # Its link and its announcement have expired.
    if when == "after restarts":
        await seller.restart()
    before = seller.task(victim)

    impostor = Impostor(victim, seller, announcement, seals=seals)
    copied = signed_show(victim, seller, deal)
    assert await impostor.try_every_service(work, deal, copied) == []
    assert await impostor.ask(documents.PREPARE, wrap(brief(task_id="squatted"))) is None
    assert seller.tasks() == [before]

    if victim.node is None:
        await victim.start()
    assert (await victim.node.requester.providers.get(seller.node_id).status("t")).brief == work
    reply = await victim.node.mesh.call(seller.node_id, SHOW, signed.encode(copied))
    assert load(signed.read_answer(reply.body).reply, dict)["id"] == deal


@trading
async def test_without_the_pin_the_task_still_knows_how_it_was_made(nodes):
    seller, victim, work, deal = await scene(nodes)
    await victim.crash()
    seller.node.mesh.forget(victim.node_id)
    impostor = Impostor(victim, seller, b"", seals=False)
    assert await impostor.ask(documents.DESCRIBE, b"{}")  # It is on the mesh as the victim.
    # A sealed link hides signed requests from the impostor, so its copy is an old one.
    stale = signed_show(victim, seller, deal)
    await nodes.skip(300)
    assert await impostor.try_every_service(work, deal, stale) == []
    assert seller.task(victim).phase == "running"


@trading
async def test_a_member_under_its_own_id_cannot_replay_a_signed_request(nodes):
    seller, victim, _, deal = await scene(nodes)
    member = await nodes.client(seller)
    reply = await member.call(SHOW, signed.encode(signed_show(victim, seller, deal)))
    assert signed.read_answer(reply.body).code == "forbidden"


@trading
async def test_it_cannot_swallow_a_refund_note(nodes):
    seller, victim = await nodes.pair()
    await victim.pay_for(seller)
    announcement = announcement_of(victim.node.mesh)
    await victim.crash()
    await seller.restart()
    impostor, notes = Impostor(victim, seller, announcement, seals=False), []

    async def swallow(request):
        notes.append(request)
        return Response(OK, b"")

    impostor.mesh.serve(refund.SERVICE, swallow)
    await seller.node.provider.operator.refund(seller.key(victim))
    await trio.sleep(60)
    await victim.start()
    await until(lambda: victim.order(seller).phase == "refunded")
    assert notes == []


@trading
async def test_a_node_that_proves_nothing_is_robbed_only_from_its_own_address(nodes):
    """The stated limit of the default policy, and the proof that these attempts can succeed."""
    seller = await nodes.seller(free())
    victim = nodes.cluster.host("net", dials=[seller], kind=RawRequester)
    victim.mesh = Impostor(victim, seller, b"", seals=False).mesh
    await victim.run(brief("free", SECRET))
    seller.configure(peers=(Peer("net", victim.node_id),))
    elsewhere = Impostor(victim, seller, b"", seals=False, host="10.0.9.9")
    assert await elsewhere.ask(documents.DESCRIBE, b"{}")
    for service in (documents.STATUS, documents.CANCEL):
        assert await elsewhere.ask(service, wrap("t")) is None
    impostor = Impostor(victim, seller, b"", seals=False)
    assert await impostor.ask(documents.CANCEL, wrap("t")) == wrap(True)
