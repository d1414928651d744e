"""Every service that touches a task, called as each kind of session."""

from collections import Counter
from ipaddress import ip_network

import pytest
import trio
from attrs import evolve

from tallynode.config.model import ANYWHERE, Audience, HostPort, Peer
from tallynode.journal.values import Owner
from tallynode.node.access import rules
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.a2a.documents import Ack, Rejected, Reservation, State
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import encode
from tallynode.wire.payments import pay, quote
from tallynode.wire.payments.proof import Proof
from tallynode.wire.rpc.frames import UNAUTHORIZED
from tallynode.wire.transport import announcement
from tallynode.wire.trust import Trust
from tests.support.trading import (
    ACCEPTED,
    DEADLINE,
    KEPT,
    TTL,
    RawRequester,
    brief,
    free,
    paid,
    trading,
)

CLAIMED, ANNOUNCED, PROVED, SEALED = Trust
HOME, AWAY = "10.1.0.1", "10.1.0.2"
CAROL = Identity.from_seed(bytes(32))


class Session(RawRequester):
    """Hands requests to the seller's handlers, as the mesh would for such a session."""

    def __init__(self, seller, trust, host=HOME, identity=CAROL, session=(1, False)):
        self.seller, self.trust, self.host, self.identity = seller, trust, host, identity
        self.cluster, self.clock_offset_ns = seller.cluster, seller.clock_offset_ns
        self.node_id, self.session = identity.node_id, session
        self.entity = identity.entity_id if trust else None

    async def call(self, name, body, headers=()):
        request = Request(
            self.node_id, self.entity, body, headers, self.trust, self.host, *self.session
        )
        return await self.seller.node.mesh._dispatcher.handlers[name](request)

    async def denials(self, work):
        """What each of the four services says, if it turns this session away."""
        calls = {
            documents.STATUS: work.task_id,
            documents.PREPARE: work,
            documents.SUBMIT: work,
            documents.CANCEL: work.task_id,
        }
        replies = [await self.call(name, wrap(value)) for name, value in calls.items()]
        return Counter(reply.body.decode() for reply in replies if reply.status == UNAUTHORIZED)


@pytest.mark.parametrize(
    ("made", "later", "host", "listed", "policy", "refusal"),
    [
        (SEALED, SEALED, AWAY, False, "refuse", None),
        (SEALED, PROVED, HOME, True, "address_or_peer", rules.WEAKER),
        (SEALED, ANNOUNCED, HOME, True, "address_or_peer", rules.WEAKER),
        (PROVED, ANNOUNCED, HOME, True, "address_or_peer", rules.WEAKER),
        (PROVED, PROVED, AWAY, False, "address", None),
        (ANNOUNCED, CLAIMED, HOME, False, "address", None),
        (ANNOUNCED, ANNOUNCED, f"::ffff:{HOME}", False, "address", None),
        (ANNOUNCED, ANNOUNCED, AWAY, False, "address_or_peer", rules.ELSEWHERE),
        (ANNOUNCED, ANNOUNCED, None, False, "address_or_peer", rules.ELSEWHERE),
        (ANNOUNCED, ANNOUNCED, AWAY, True, "address_or_peer", None),
        (ANNOUNCED, ANNOUNCED, AWAY, True, "address", rules.ELSEWHERE),
        (ANNOUNCED, ANNOUNCED, HOME, True, "refuse", rules.STRICT),
        (CLAIMED, PROVED, AWAY, False, "refuse", None),
    ],
)
@trading
async def test_who_inherits_a_task(nodes, made, later, host, listed, policy, refusal):
    seller, work = await nodes.seller(), brief("free", "sleep:100")
    await Session(seller, made).run(work)
    seller.configure(unproved=policy, peers=(Peer("carol", CAROL.node_id),) * listed)

    assert await Session(seller, later, host).denials(work) == ({refusal: 4} if refusal else {})
    await trio.sleep(1)
    assert (seller.task(CAROL).phase == "running") is bool(refusal)
    await seller.restart()
    assert await Session(seller, later, host).denials(work) == ({refusal: 4} if refusal else {})
    stored = [(admission.entity, admission.origin.trust) for admission in seller.tasks()]
    assert stored == [(CAROL.entity_id if made else None, made)]


@trading
async def test_a_node_that_has_once_proved_itself_must_do_so_for_old_and_new_tasks(nodes):
    seller = await nodes.seller()
    await Session(seller, ANNOUNCED).run(old := brief("free"))
    seller.node.mesh.peer_store.pin(CAROL.node_id, PROVED, configured=False)
    await trio.sleep(1)
    await seller.restart()
    for work in (old, brief("free", task_id="new")):
        assert await Session(seller, ANNOUNCED).denials(work) == {rules.WEAKER: 4}
        assert await Session(seller, PROVED).denials(work) == {}


@trading
async def test_another_key_with_the_same_node_id_owns_nothing(nodes):
    seller = await nodes.seller()
    await Session(seller, SEALED).run(work := brief("free"))
    twin = Session(seller, SEALED)
    twin.entity = bytes(32)
    assert await twin.denials(work) == {rules.NOT_OWNER: 4}


def entry(address=None, calls_from=()):
    return Peer("carol", CAROL.node_id, address and HostPort(address, 9), calls_from=calls_from)


@pytest.mark.parametrize("made", [HOME, None, "imported"], ids=["direct", "relayed", "imported"])
@trading
async def test_by_default_an_unproved_session_must_come_from_a_known_address(nodes, made):
    seller, work = await nodes.seller(), brief("free")
    if made == "imported":
        owner, proof = Owner.peer(CAROL.node_id), Proof(None, None)
        await seller.node.provider.admission.submit(owner, None, work, proof)
    else:
        await Session(seller, CLAIMED, made).run(work)
        assert await Session(seller, CLAIMED, made).denials(work) == {}
    refused = {rules.UNVOUCHED if made == "imported" else rules.ELSEWHERE: 4}
    network = (ip_network("10.1.0.2/31"),)
    for peer, host, dialed, is_allowed in (
        (entry(), AWAY, False, False),
        (entry(), None, False, False),  # Another session through a relay.
        (entry(), None, True, True),
        (entry("10.9.9.9"), AWAY, False, False),
        (entry(AWAY), f"::ffff:{AWAY}", False, True),
        (entry(AWAY), None, False, False),
        (entry(calls_from=network), "10.1.0.3", False, True),
        (entry(calls_from=network), "10.1.0.4", False, False),
        (entry(calls_from=network), None, False, False),
        (entry(calls_from=ANYWHERE), None, False, True),
    ):
        seller.configure(peers=(peer,))
        denials = await Session(seller, CLAIMED, host, session=(2, dialed)).denials(work)
        assert denials == ({} if is_allowed else refused), (peer, host)


@trading
async def test_the_host_name_in_an_entry_is_followed_to_its_new_address(nodes, monkeypatch):
    seller, work = await nodes.seller(), brief("free")
    seller.configure(peers=(entry("carol.example"),))
    await Session(seller, CLAIMED).run(work)
    transport, records = seller.node.world.transport, {"carol.example": HOME}
    resolve = transport.resolve
    monkeypatch.setattr(transport, "resolve", lambda host, port: resolve(records[host], port))
    assert await Session(seller, CLAIMED, AWAY).denials(work) == {rules.ELSEWHERE: 4}
    records["carol.example"] = AWAY
    await trio.sleep(10)
    assert await Session(seller, CLAIMED, AWAY).denials(work) == {}


@trading
async def test_a_list_that_takes_claims_still_checks_the_listed_address(nodes):
    listed = Audience(frozenset({CAROL.node_id}), CLAIMED)
    seller = await nodes.seller(free(audience=listed))
    seller.configure(peers=(entry(HOME),))
    refusal = await Session(seller, CLAIMED, AWAY).submit(brief("free"))
    assert refusal == Ack.refused(rules.NOT_AT_ENTRY)
    await Session(seller, CLAIMED, HOME).run(brief("free"))


@trading
async def test_a_weaker_session_neither_quotes_nor_pays(nodes):
    seller = await nodes.seller()
    owner, weaker = Session(seller, SEALED), Session(seller, PROVED)
    reservation = await owner.prepare(brief())
    refusal = await weaker.call(quote.SERVICE, weaker.quote_call(reservation))
    assert refusal.body.decode() == rules.WEAKER

    signed = await owner.quote(reservation)
    payment = encode(pay.PayCall(signed, owner.payload(signed)))
    assert (await weaker.call(pay.SERVICE, payment)).status == UNAUTHORIZED
    assert seller.settler.charges == []
    assert isinstance(await owner.pay(signed), pay.Served)
    assert (await weaker.call(pay.SERVICE, payment)).status == UNAUTHORIZED  # Nor sees the receipt.


@trading
async def test_a_task_made_during_the_preflight_is_not_handed_to_a_weaker_session(nodes):
    seller = await nodes.seller(free(preflight=("ask",)))
    replies = []

    async def slowly(name):
        replies.append(await Session(seller, ANNOUNCED).call(name, wrap(brief("free"))))

    seller.launcher.delay = 5
    async with trio.open_nursery() as nursery:
        nursery.start_soon(slowly, documents.PREPARE)
        nursery.start_soon(slowly, documents.SUBMIT)
        await trio.sleep(1)
        seller.launcher.delay = 0
        await Session(seller, SEALED).prepare(brief("free"))
    assert [reply.status for reply in replies] == [UNAUTHORIZED] * 2 and not seller.runs()


@pytest.mark.parametrize(
    ("audience", "trust", "refusal"),
    [
        (Audience(frozenset({CAROL.node_id}), PROVED), PROVED, None),
        (Audience(frozenset({CAROL.node_id}), PROVED), ANNOUNCED, "have proved their identity"),
        (Audience(frozenset({CAROL.node_id}), CLAIMED), CLAIMED, None),
        (Audience(frozenset({1}), PROVED), SEALED, "not open to this caller"),
        (Audience(None, SEALED), PROVED, "on a sealed link"),
    ],
)
@trading
async def test_an_audience_is_held_before_anything_is_reserved(nodes, audience, trust, refusal):
    keys = {"audience": audience, "preflight": ("ask",)}
    seller = await nodes.seller(paid(**keys), free(default=True, **keys))
    caller = Session(seller, trust)
    prepared = await caller.prepare(brief(task_id="p"))
    submitted = await caller.submit(brief("free"))
    unnamed = await caller.submit(documents.Brief("u", "hi"))
    if refusal is None:
        assert isinstance(prepared, Reservation) and submitted.accepted and unnamed.accepted
    else:
        assert all(refusal in reply.reason for reply in (prepared, submitted, unnamed))
        assert (seller.tasks(), seller.launcher.asked) == ([], [])


@trading
async def test_an_old_revision_or_another_door_is_no_way_round_a_list(nodes):
    seller = await nodes.seller(paid(), paid(revision="r2", audience=Audience(frozenset({1}))))
    assert await Session(seller, SEALED).prepare(brief()) == Rejected(rules.NOT_LISTED)
    local = await seller.node.provider.admission.prepare(
        Owner("local", b""), None, brief(revision="r2")
    )
    assert local == Rejected(rules.NOT_LISTED)


@trading
async def test_a_reload_stops_new_work_and_honours_what_was_paid(nodes):
    seller = await nodes.seller()
    carol = Session(seller, SEALED)
    proof = await carol.purchase(brief())
    await carol.prepare(reserved := brief("free", task_id="f"))
    await carol.prepare(unpaid := brief(task_id="u"))
    nobody = Audience(frozenset())
    seller.sell(*(evolve(service, audience=nobody) for service in seller.config.services))

    assert await carol.submit(reserved) == Ack.refused(rules.NOT_LISTED)
    assert await carol.submit(brief(), proof) == ACCEPTED
    assert (await carol.state()).state == "completed"
    assert isinstance(await carol.prepare(unpaid), Reservation)
    await nodes.skip(TTL)
    assert await carol.prepare(unpaid) == Rejected(rules.NOT_LISTED)
    assert seller.runs() == {"t": 1}


@trading
async def test_a_relayed_buyer_reaches_its_task_from_the_address_that_it_announces(nodes):
    seller, work = await nodes.seller(), brief()
    await Session(seller, ANNOUNCED, None).run(work)
    body = announcement.encode(CAROL, 1, seller.now_ns(), [], reflex_addr=f"{HOME}:9")
    now, directory = trio.current_time(), seller.node.mesh._context.directory
    directory.add(announcement.read(body)[0], 1, now, now, live=False, local=False)
    for host in (AWAY, None):
        elsewhere = Session(seller, ANNOUNCED, host, session=(2, False))
        assert await elsewhere.denials(work) == {rules.ELSEWHERE: 4}
    punched = Session(seller, ANNOUNCED, f"::ffff:{HOME}", session=(3, False))
    assert (await punched.state()).result_ref == "hi"


@pytest.mark.parametrize("kept_secs", [KEPT, 3600])
@pytest.mark.parametrize("prompt", ["hi", "sleep:30"], ids=["finished", "running"])
@pytest.mark.parametrize("read", ["never", "before", "after"])
@trading
async def test_a_buyer_that_is_refused_gets_the_result_or_the_money(nodes, read, prompt, kept_secs):
    seller = await nodes.seller(paid(reservation_retention_secs=kept_secs))
    old, new = (Session(seller, ANNOUNCED, None, session=(number, False)) for number in (1, 2))
    await old.run(work := brief(prompt=prompt))
    await trio.sleep(1)
    if read == "before":
        await trio.sleep(40)
        assert (await old.state()).result_ref == prompt
    assert await new.denials(work) == {rules.ELSEWHERE: 4}
    await trio.sleep(100)
    await seller.restart()
    assert seller.queue() == ([] if read == "before" else ["result_undeliverable"])
    if read == "after":
        assert (await old.state()).result_ref == prompt
        assert await new.denials(work) == {rules.ELSEWHERE: 4}
    await nodes.skip(DEADLINE + 100)
    await trio.sleep(100)
    assert (len(seller.settler.refunds), seller.queue()) == (read == "never", [])
    if read == "never":
        assert await old.state() == State("failed", error="the provider has refunded this task")
