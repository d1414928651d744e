"""The signed services, between nodes in memory."""

from contextlib import asynccontextmanager

import pytest
import trio
from attrs import evolve
from msgspec import structs

from tallynode.config.model import MarketSettings
from tallynode.node.market import operations as op
from tallynode.node.market.rpc import server, staging
from tallynode.node.market.rpc.client import OutcomeUnknown
from tallynode.node.mesh.rpc import dispatch
from tallynode.node.support.errors import Refused
from tallynode.wire import market as wire
from tallynode.wire.admin import market_requests as ask
from tallynode.wire.identity import Identity
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.rpc.frames import OK, Response
from tests.support.memory import open_cluster

SECOND = 10**9
ADD, POST = wire.service("add_profile"), wire.service("post")
STRANGER = Identity.from_seed(bytes(32))


@asynccontextmanager
async def linked(directory):
    async with open_cluster(directory) as cluster:
        market = await cluster.host("m", market=MarketSettings()).start()
        guest = await cluster.host("g", dials=[market]).start()
        await remotely(guest, market, op.ADD_PROFILE, ask.AddProfile(name="g"))
        yield market, guest


def remotely(guest, market, *request):
    return guest.node.remote_markets.perform(market.node_id, *request)


def signed(host, to, service, fields, key="k", life=60, signer=None):
    expiry = host.now_ns() + life * SECOND
    return wire.sign(signer or host.identity, to.node_id, service, dump(fields), key, expiry)


async def send(guest, market, service, part):
    response = await guest.node.mesh.call(market.node_id, service, wire.encode(part))
    return wire.read_answer(response.body)


async def listings(market):
    return (await market.node.market.perform(op.SEARCH, ask.Search(), None)).items


async def test_the_caller_is_the_signer_and_never_the_link(tmp_path, autojump_clock):
    async with linked(tmp_path) as (market, guest):
        (part,) = signed(guest, market, ADD, {"name": "s"}, signer=STRANGER)
        assert load((await send(guest, market, ADD, part)).reply, dict)["owner"] == str(
            STRANGER.node_id
        )
        fields = {"as": "g", "text": "t", "price": "1"}
        (part,) = signed(guest, market, POST, fields, signer=STRANGER)
        assert (await send(guest, market, POST, part)).code == "forbidden"


async def test_only_what_was_signed_is_done_and_only_once(tmp_path, autojump_clock):
    async with linked(tmp_path) as (market, guest):
        fields = {"as": "g", "text": "t", "price": "1"}
        (good,) = signed(guest, market, POST, fields)

        def with_header(**changes):
            return structs.replace(good, header=structs.replace(good.header, **changes))

        for part, code in (
            (*signed(guest, guest, POST, fields), "bad_signature"),
            (*signed(guest, market, ADD, fields), "bad_signature"),
            (with_header(key="other"), "bad_signature"),
            (with_header(expires_ns=good.header.expires_ns + 1), "bad_signature"),
            (with_header(entity=STRANGER.entity_id), "bad_signature"),
            (structs.replace(good, data=good.data[:-1] + b"2"), "bad_signature"),
            (*signed(guest, market, POST, fields, life=-1), "bad_expiry"),
            (*signed(guest, market, POST, fields, life=400), "bad_expiry"),
            (*signed(guest, market, POST, fields, key=None), "bad_request"),
            (*signed(guest, market, POST, [1]), "bad_request"),
        ):
            assert (await send(guest, market, POST, part)).code == code
        assert await listings(market) == []
        first = await send(guest, market, POST, good)
        await market.restart()
        await remotely(guest, market, op.INFO, ask.Request())
        assert await send(guest, market, POST, good) == first
        assert len(await listings(market)) == 1


async def test_a_late_copy_of_a_refused_write_does_not_act(tmp_path, autojump_clock):
    async with linked(tmp_path) as (market, guest):
        service = wire.service("withdraw")
        (part,) = signed(guest, market, service, {"as": "g", "amount": "5"})
        assert (await send(guest, market, service, part)).code == "insufficient_balance"
        await market.node.market.perform(op.DEPOSIT, ask.Deposit(name="g", amount="5"), None)
        assert (await send(guest, market, service, part)).code == "insufficient_balance"


async def test_large_writes_act_once_over_a_bad_network(tmp_path, autojump_clock):
    async with linked(tmp_path) as (market, guest):
        network = market.cluster.network
        network.loss, network.duplication, network.delay = 0.15, 0.15, (0.001, 0.05)
        texts = [str(number) * ask.MAX_TEXT_BYTES for number in range(8)]
        for text in texts:
            await remotely(guest, market, op.POST, ask.Post(actor="g", text=text, price="1"))
        assert sorted(listing.text for listing in await listings(market)) == texts


async def test_a_lost_answer_names_the_key_that_finds_it(tmp_path, autojump_clock):
    async with linked(tmp_path) as (market, guest):
        network, post = market.cluster.network, ask.Post(actor="g", text="t", price="1")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OutcomeUnknown) as unknown:
            patch.setattr(
                market.node.market.store,
                "note_change",
                lambda changed: network.partition(market.address, guest.address),
            )
            await remotely(guest, market, op.POST, post)
        with pytest.raises(Refused) as unsent:
            await remotely(guest, market, op.POST, post)
        assert unsent.value.code == "unreachable"
        network.heal()
        again = await remotely(guest, market, op.POST, post, unknown.value.key)
        assert [listing.id for listing in await listings(market)] == [again.id]


async def test_a_node_without_a_market_says_so(tmp_path, autojump_clock):
    async with linked(tmp_path) as (market, guest):
        with pytest.raises(Refused, match="hosts no market"):
            await remotely(market, guest, op.INFO, ask.Request())


async def test_a_market_is_found_after_its_node_restarts_with_one(tmp_path, autojump_clock):
    async with linked(tmp_path) as (caller, peer):
        with pytest.raises(Refused, match="hosts no market"):
            await remotely(caller, peer, op.INFO, ask.Request())
        await peer.crash()
        peer.config = evolve(peer.config, market=MarketSettings(review_secs=7))
        await peer.start()
        assert (await remotely(caller, peer, op.INFO, ask.Request())).review_secs == 7


@pytest.mark.parametrize(
    "body",
    [
        b"\xc1",
        wire.encode(wire.More()),
        wire.encode(wire.Done.of({"asset": 1})),
        wire.encode(wire.MarketRefusal("\x1b[0m", "no")),
    ],
)
async def test_a_reply_of_another_shape_is_refused(tmp_path, autojump_clock, body):
    async def odd(request: dispatch.Request):
        return Response(OK, body)

    async with open_cluster(tmp_path) as cluster:
        market = await cluster.host("m").start()
        market.node.mesh.serve(wire.service("info"), odd)
        guest = await cluster.host("g", dials=[market]).start()
        with pytest.raises(Refused) as refused:
            await remotely(guest, market, op.INFO, ask.Request())
        assert refused.value.code == "bad_reply"


async def test_writes_are_limited_and_reads_are_not(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(server, "WRITE_BURST", 3)
    monkeypatch.setattr(server, "WRITES_PER_SEC", 1)
    async with linked(tmp_path) as (market, guest):
        post = ask.Post(actor="g", text="t", price="1")
        await trio.sleep(5)
        for _ in range(3):
            await remotely(guest, market, op.POST, post)
        with pytest.raises(Refused) as refused:
            await remotely(guest, market, op.POST, post)
        assert refused.value.code == "rate_limited"
        assert len((await remotely(guest, market, op.SEARCH, ask.Search())).items) == 3
        await trio.sleep(1)
        await remotely(guest, market, op.POST, post)


def test_staging_is_bounded_for_each_peer_in_all_and_in_time(monkeypatch):
    monkeypatch.setattr(staging, "MAX_STAGED_BYTES_PER_PEER", 2 * wire.PART_BYTES)
    monkeypatch.setattr(staging, "MAX_STAGED_BYTES", 3 * wire.PART_BYTES)
    body, uploads = b"x" * (2 * wire.PART_BYTES + 1), staging.Staging()
    one, other = (wire.sign(STRANGER, 1, POST, body, key, 0) for key in "ab")
    assert [uploads.add(1, one[index], 0) for index in (1, 1, 2, 0)] == [None] * 4
    with pytest.raises(Refused):
        uploads.add(1, other[0], 0)
    uploads.add(2, other[0], 0)
    with pytest.raises(Refused):
        uploads.add(2, other[1], 0)
    assert uploads.add(1, one[2], 0) == body
    uploads.add(2, other[1], 0)
    assert uploads.add(2, other[2], staging.STAGING_SECS) is None
