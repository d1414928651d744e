"""What is offered, and how a change of it treats the reservations already made."""

from functools import partial

import pytest
import trio

from tallynode.config.errors import ConfigError
from tallynode.config.keys import write_key
from tallynode.node.recovery import offline
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.bodies import MAX_REPLY_BYTES
from tallynode.wire.a2a.documents import Ack, Bounds, Rejected, State
from tallynode.wire.json_codec import encode
from tallynode.wire.payments.pay import Served
from tests.support.memory import service
from tests.support.trading import ACCEPTED, TTL, after, brief, free, paid, together, trading

CONFIG = """
[node]
listen = "127.0.0.1:7450"
[payments]
settlement = "mock"
[[services]]
id = "work"
revision = "r1"
price = { network = "mock:net", asset = "musd", amount = "25" }
command = ["/bin/cat"]
reservation_retention_secs = 60
"""


@pytest.mark.behaviour(20, 22, 23)
@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ('[payments]\nsettlement = "mock"', "", "price"),
        ("price =", "# price =", "price"),
        ('"musd"', '"other"', "asset"),
        ("= 60", '= "soon"', "reservation_retention_secs"),
        ("= 60", "= 60\nmax_prompt_bytes = 1173", "max_prompt_bytes"),
        ("= 60", '= 60\ndescription = "' + "x" * 7084 + '"', "description"),
    ],
    ids=lambda value: value[:12],
)
def test_a_service_that_cannot_be_sold_stops_the_start(tmp_path, old, new, key):
    write_key(tmp_path / "identity.key", b"\1" * 32)
    write_key(tmp_path / "mesh.psk", b"\2" * 32)
    path = tmp_path / "node.toml"
    path.write_text(CONFIG)
    assert len(offline.check(path).services) == 1
    path.write_text(CONFIG.replace(old, new))
    with pytest.raises(ConfigError, match=rf"\.{key}\b"):
        offline.check(path)


@pytest.mark.behaviour(23)
@trading
async def test_a_catalog_that_cannot_be_described_is_not_applied(nodes):
    seller, client = await nodes.raw_pair()
    before = await client.describe()
    with pytest.raises(ConfigError, match="fits no reply"):
        seller.sell(paid(description="\1" * 2000))
    with pytest.raises(ConfigError, match="64 pages"):
        seller.sell(*(service(f"s{n}", description='"' * 2000) for n in range(65)))
    assert await client.describe() == before


@pytest.mark.behaviour(24, 25)
@trading
async def test_describe_gives_each_service_once_in_pages_of_one_packet(nodes):
    names = [f"s{n:02}" for n in range(30)] + ["é", "\uff5e", "😀"]
    services = [service(name, n % 2 or None, retention_secs=7) for n, name in enumerate(names)]
    _, client = await nodes.raw_pair(*reversed(services))
    pages = [await client.describe()]
    while pages[-1].next is not None:
        pages.append(await client.describe(pages[-1].next))

    offers = [offer for page in pages for offer in page.offers]
    assert len(pages) > 1
    assert all(len(encode(page)) <= MAX_REPLY_BYTES and page.services == 33 for page in pages)
    assert [offer.service_id for offer in offers] == sorted(names, key=str.encode)
    assert [bool(offer.pricing_terms) for offer in offers] == [
        bool(configured.price) for configured in services
    ]
    assert {(offer.bounds, offer.retention_secs) for offer in offers} == {
        (Bounds(1024, 8, 8, 64, 64), 7)
    }


@pytest.mark.behaviour(26)
@trading
async def test_only_pay_reaches_the_settler(nodes):
    seller, client = await nodes.raw_pair()
    await client.describe()
    await client.quote(await client.prepare(brief()))
    assert (await client.status(), await client.cancel()) == (None, True)
    assert seller.settler.charges == []


@trading
async def test_revisions_are_served_side_by_side_and_the_last_is_described(nodes):
    seller, client = await nodes.raw_pair(paid(10), paid(20, revision="r2", argv=("new",)))
    assert [offer.revision for offer in (await client.describe()).offers] == ["r2"]
    for revision in ("r1", "r2"):
        await client.run(brief(task_id=revision, revision=revision))
    assert await client.prepare(brief(revision="r0")) == Rejected(
        reasons.stale_revision("r0", "r2")
    )
    assert [amount for _, amount in seller.settler.charges] == [10, 20]
    assert [job.program.argv for job in seller.launcher.jobs] == [("work",), ("new",)]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("successor", "program"),
    [
        (paid(99, argv=("moved",), max_prompt_bytes=1), ("moved",)),
        (paid(99, argv=("new",), revision="r2"), ("work",)),
        (free(), ("work",)),
    ],
    ids=["repriced", "revised", "withdrawn"],
)
@trading
async def test_a_reservation_keeps_its_terms(nodes, successor, program, restart):
    seller, client = await nodes.raw_pair(paid(10))
    reservation = await client.prepare(brief())
    proof = await client.purchase(brief(task_id="bought"))
    seller.sell(successor)
    if restart:
        await seller.restart()
        await trio.sleep(2)

    assert await client.prepare(brief()) == reservation
    signed = await client.quote(reservation)
    assert isinstance(await client.pay(signed), Served)
    assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    assert (await client.submit(brief(task_id="bought"), proof)).accepted
    assert await client.state() == State("completed", result_ref="hi")
    assert [amount for _, amount in seller.settler.charges] == [10, 10]
    assert [job.program.argv for job in seller.launcher.jobs] == [program] * 2


@trading
async def test_a_removed_revision_drains(nodes):
    seller, client = await nodes.raw_pair(paid())
    await client.prepare(brief(task_id="unpaid"))
    proof = await client.purchase(brief())
    await client.run(brief(prompt="sleep:3", task_id="running"))
    seller.sell(paid(revision="r2"))
    await nodes.skip(TTL)

    stale = Rejected(reasons.stale_revision("r1", "r2"))
    assert await client.prepare(brief(task_id="new")) == stale
    assert await client.prepare(brief(task_id="unpaid")) == stale
    assert await client.submit(brief(), proof) == ACCEPTED
    await trio.sleep(3)
    assert (await client.state("running")).state == "completed"


async def submit_during_a_reload(nodes, successor):
    """Submit a task of a free service, and replace the service while its preflight runs."""
    seller, client = await nodes.raw_pair(service("work", preflight=("ask",)))
    seller.launcher.delay = 0.7

    async def reload():
        seller.sell(successor)

    reply, _ = await together(partial(client.submit, brief("work")), partial(after, 0.4, reload))
    return reply, seller.runs()


@trading
async def test_a_free_submit_does_not_run_unpaid_if_a_price_is_set_while_it_waits(nodes):
    reply, runs = await submit_during_a_reload(nodes, service("work", 10))
    assert (runs, reply.reason) == ({}, "no_reservation")


@trading
async def test_a_free_submit_does_not_run_on_a_revision_that_is_removed_while_it_waits(nodes):
    reply, runs = await submit_during_a_reload(nodes, service("work", revision="r2"))
    assert (runs, reply) == ({}, Ack.refused(reasons.stale_revision("r1", "r2")))


@trading
async def test_a_free_submit_runs_if_its_service_is_still_free_after_a_reload(nodes):
    reply, runs = await submit_during_a_reload(nodes, service("work"))
    assert (list(runs.values()), reply) == ([1], ACCEPTED)


@trading
async def test_the_preflight_is_asked_about_the_offer_that_was_reserved(nodes):
    seller, client = await nodes.raw_pair(paid(10, preflight=("ask",)))
    (offer,) = (await client.describe()).offers
    proof = await client.purchase(brief())
    seller.sell(paid(99, preflight=("ask again",)))
    await client.submit(brief(), proof)
    question = encode({"owner": str(client.node_id), "offer": offer, "brief": brief()})
    assert seller.launcher.asked == [(("ask",), question), (("ask again",), question)]
