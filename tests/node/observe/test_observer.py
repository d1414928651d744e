"""What a node shows as days pass and its journal fails, on the mock clock."""

import json
import sqlite3

import pytest
import trio
from msgspec.structs import replace

from tallynode.config.model import HostPort
from tallynode.journal import admissions, earnings
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import Refusal
from tallynode.journal.values import SECOND, Owner
from tallynode.node.admin import views
from tallynode.node.admin.http.access import AccessLevel
from tallynode.node.admin.http.routing import Router
from tallynode.node.admin.routes import events
from tallynode.node.observe import feed
from tallynode.node.process import admin_routes
from tallynode.node.requester.events import AttemptRefused, Resolve
from tallynode.wire.a2a.documents import Brief
from tests.support.memory import open_cluster, service

DAY = 86_400 * SECOND


@pytest.fixture
async def pair(tmp_path):
    async with open_cluster(tmp_path) as cluster:
        seller = await cluster.host("seller", [service("paid", 25), service("free")]).start()
        yield seller, await cluster.host("buyer", dials=[seller]).start()


def router(host):
    return Router(admin_routes(host.node, HostPort(*host.address), lambda: None))


async def get(host, target):
    response = await router(host).respond("GET", target.encode(), b"", AccessLevel.FULL)
    assert response.status == 200
    return json.loads(response.body) if target.startswith("/v1") else response.body.decode()


async def earned(host):
    [row] = (await get(host, "/v1/status"))["earnings"]
    return int(row["today"]), int(row["total"])


async def test_a_refund_counts_on_its_own_day_and_past_days_are_read_once(
    pair, autojump_clock, monkeypatch
):
    seller, buyer = pair
    for task_id in "ab":
        await buyer.buy(seller, "paid", "hi", task_id)
    assert await earned(seller) == (50, 50)
    seller.clock_offset_ns = DAY
    assert await earned(seller) == (0, 50)
    await seller.node.provider.operator.refund((Owner.peer(buyer.node_id), "a"))
    assert [row["net"] for row in (await get(seller, "/v1/earnings"))["items"]] == ["50", "-25"]

    rows, between = [], earnings.between
    monkeypatch.setattr(earnings, "between", lambda *a: rows.extend(between(*a)) or between(*a))
    assert await earned(seller) == (-25, 25)
    assert len(rows) == 1
    seller.clock_offset_ns = 0
    assert await earned(seller) == (50, 25)


async def test_a_payment_that_settles_after_midnight_reaches_the_total(pair, autojump_clock):
    seller, buyer = pair
    settle, seen = seller.settler.collect, []

    async def slowly(*arguments, **more):
        seller.clock_offset_ns = buyer.clock_offset_ns = DAY
        seen.append(await earned(seller))
        return await settle(*arguments, **more)

    seller.settler.settle_at_once = lambda payment: None  # Real money takes time to settle.
    seller.settler.collect = slowly
    await buyer.buy(seller, "paid", "hi")
    assert (seen, await earned(seller)) == ([(0, 0)], (0, 25))


async def test_the_queue_s_size_follows_time_restarts_and_the_operator(
    pair, autojump_clock, caplog
):
    seller, buyer = pair
    order = await buyer.node.requester.steps.prepare(
        seller.node_id, Brief("t", "hi", service="paid")
    )
    await buyer.node.requester.steps.purchase(order.key)
    empty = {"tasks": 0, "orders": 0, "oldest_secs": None}
    assert (await get(seller, "/v1/status"))["unresolved"] == empty
    await trio.sleep(700)
    assert caplog.messages.count("an order is unresolved") == 1
    await buyer.restart()
    for host, queue in ((seller, "tasks"), (buyer, "orders")):
        [entry] = (await get(host, "/v1/unresolved"))[queue]
        assert entry["age_secs"] >= 700
        expected = empty | {queue: 1, "oldest_secs": entry["age_secs"]}
        assert (await get(host, "/v1/status"))["unresolved"] == expected
    await seller.node.provider.operator.refund((Owner.peer(buyer.node_id), "t"))
    await trio.sleep(10)
    for host in pair:
        assert (await get(host, "/v1/status"))["unresolved"] == empty


async def test_status_and_metrics_answer_while_the_journal_cannot_be_read(pair, autojump_clock):
    seller, buyer = pair
    await buyer.buy(seller, "paid", "lost")
    seller.node.journal.close()
    status = await get(seller, "/v1/status")
    assert status["journal_error"] == "the journal is closed"
    assert (status["earnings"], status["spend"], status["unresolved"]["tasks"]) == ([], [], 1)
    assert [row["in_flight"] for row in status["services"]] == [None, None]
    assert "\ntallynode_journal_up 0\n" in await get(seller, "/metrics")


async def test_an_order_that_is_closed_before_its_task_ended_says_so(pair, autojump_clock):
    seller, buyer = pair
    order = await buyer.buy(seller, "paid", "sleep:100", wait=False)
    order = await buyer.node.requester.steps.resolve(order.key, Resolve("closed", ""))
    assert views.order_view(buyer.config, order, prefer_task_state=True).state == "closed"
    assert buyer.node.observer.totals.orders == {"closed": 1}


async def test_a_reader_gets_an_unresolved_order_without_the_provider_s_words(pair, autojump_clock):
    seller, buyer = pair
    order = await buyer.node.requester.steps.prepare(
        seller.node_id, Brief("t", "hi", service="paid")
    )
    await buyer.node.requester.steps.purchase(order.key)
    await buyer.node.requester.orders.apply(
        order.key, AttemptRefused(Refusal("no", "a quoted prompt", False))
    )
    for access, message in ((AccessLevel.FULL, "a quoted prompt"), (AccessLevel.READ, "")):
        response = await router(buyer).respond("GET", b"/v1/unresolved", b"", access)
        [entry] = json.loads(response.body)["orders"]
        assert (entry["refusal"]["reason"], entry["refusal"]["message"]) == ("no", message)


async def test_a_reader_gets_an_imported_task_without_its_log(pair, autojump_clock):
    seller, buyer = pair
    await buyer.buy(seller, "paid", "lost")
    old = seller.node.provider.store.get((Owner.peer(buyer.node_id), "t"))
    new = replace(old, imported="digest", log="a quoted prompt")
    await seller.node.journal.write(lambda db: admissions.save(db, old, new))
    for access in (AccessLevel.FULL, AccessLevel.READ):
        response = await router(seller).respond("GET", b"/v1/unresolved", b"", access)
        [entry] = json.loads(response.body)["tasks"]
        assert (new.log in entry["known"]) == (access is AccessLevel.FULL)


async def listen(routes, access=AccessLevel.FULL):
    chunks = (await routes.respond("GET", b"/v1/events", b"", access)).chunks
    assert await anext(chunks) == b'{"type":"hello"}\n'
    return chunks


async def test_a_change_that_was_not_synced_is_not_told(pair, autojump_clock):
    seller, buyer = pair
    await buyer.buy(seller, "paid", "hi")
    chunks, key = await listen(router(seller)), (Owner.peer(buyer.node_id), "t")

    async def fail(_):
        del seller.run_blocking
        raise sqlite3.OperationalError("disk I/O error")

    seller.run_blocking = fail
    with pytest.raises(JournalUnavailable):
        await seller.node.provider.operator.refund(key)
    await seller.node.provider.operator.forget(key)
    assert json.loads(await anext(chunks))["event"] == "operator: result forgotten"
    await chunks.aclose()


async def test_a_slow_reader_is_told_what_it_missed(pair, autojump_clock, monkeypatch):
    seller, buyer = pair
    monkeypatch.setattr(feed, "MAX_UNREAD", 2)
    chunks = await listen(router(seller))
    await buyer.buy(seller, "paid", "hi")
    history = [
        event
        for _, event in seller.node.provider.store.get((Owner.peer(buyer.node_id), "t")).history
    ]
    assert [json.loads(line)["event"] for line in (await anext(chunks)).splitlines()] == history[:2]
    assert json.loads(await anext(chunks)) == {"type": "lagged", "missed": len(history) - 2}
    await buyer.buy(seller, "free", "hi", "next")
    assert b'"task_id":"next"' in await anext(chunks)
    await chunks.aclose()
    assert not seller.node.observer.feed.listeners


async def test_readers_cannot_use_up_the_operator_s_streams(pair, autojump_clock, monkeypatch):
    monkeypatch.setattr(events, "MAX_LISTENERS", 1)
    routes = router(pair[0])
    reader = await listen(routes, AccessLevel.READ)
    assert (await routes.respond("GET", b"/v1/events", b"", AccessLevel.READ)).status == 503
    await (await listen(routes)).aclose()
    await reader.aclose()
    await (await listen(routes, AccessLevel.READ)).aclose()
