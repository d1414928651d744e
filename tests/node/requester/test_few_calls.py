"""Between tallynodes a purchase takes two calls, and the provider announces a task's end."""

from collections import Counter

import pytest
import trio

from tallynode.journal.orders import OrderPhase
from tallynode.node.mesh.rpc.calls import CallFailed, NoSuchService
from tallynode.node.requester.provider_client import CALL_TIMEOUT_SECS
from tallynode.node.requester.refusals import StepError
from tallynode.node.settlement.mock import MockSettler
from tallynode.wire.a2a import documents, extensions, hashes
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.json_codec import encode
from tallynode.wire.payments import pay, quote
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import BAD_REQUEST, INTERNAL, NOT_FOUND, OK, Response
from tallynode.wire.rpc.series import SeriesCall
from tests.support.memory import CollectingSettler
from tests.support.trading import PRICE, brief, paid, trading, until


def count_calls(host, drop=()):
    calls, real = Counter(), host.node.mesh.call

    async def call(node_id, service, *arguments, **options):
        calls[service] += 1
        if service in drop:
            raise CallFailed("lost", sent=True)
        return await real(node_id, service, *arguments, **options)

    host.node.mesh.call = call
    return calls


@trading
async def test_a_second_purchase_is_two_calls_and_two_commits(nodes):
    seller, buyer = await nodes.pair()
    await buyer.buy(seller, "paid", "hi", "first")
    await trio.sleep(30)
    calls, told, commits = count_calls(buyer), count_calls(seller), buyer.node.journal.commits
    order = await buyer.buy(seller, "paid", "hi")
    assert (calls, told, buyer.node.journal.commits - commits) == ({series.SERVICE: 2}, {}, 2)
    assert order.billing_event == seller.task(buyer).payment.billing_event
    steps = [note.split()[0] for _, note in order.history]
    assert steps == ["quoted", "paying", "paid", "accepted", "completed"]


@pytest.mark.parametrize(
    ("settler", "keys", "commits"),
    [
        (MockSettler, {}, 3),
        (CollectingSettler, {}, 4),
        # The preflight is asked again at the submit, so the claim needs a commit of its own.
        (MockSettler, {"preflight": ("check",)}, 4),
    ],
)
@trading
async def test_the_commit_that_settles_a_payment_also_claims_its_task(
    nodes, settler, keys, commits
):
    seller, buyer = await nodes.pair(paid(**keys))
    seller.settler = settler()
    await seller.restart()
    await buyer.buy(seller, "paid", "hi", "first")
    await trio.sleep(100)
    before = seller.node.journal.commits
    assert (await buyer.buy(seller, "paid", "hi")).is_completed
    assert seller.node.journal.commits - before == commits
    steps = [note.split()[0] for _, note in seller.task(buyer).history]
    assert steps == ["reserved", "payment", "paid", "launched", "completed"]


@pytest.mark.parametrize("is_owner", [True, False])
@trading
async def test_only_the_owner_can_start_a_task_by_paying_for_it(nodes, is_owner):
    seller, owner = await nodes.raw_pair()
    payer = owner if is_owner else await nodes.client(seller)
    signed = await payer.quote(await owner.prepare(brief()))
    body = encode(pay.PayCall(signed, payer.payload(signed)))
    assert (await payer.call(pay.SERVICE, body, ((extensions.START_HEADER, b"1"),))).status == OK
    await trio.sleep(1)
    assert seller.task(owner).payment.state == "settled" and seller.runs()["t"] == is_owner


@pytest.mark.parametrize("dearer", [{}, {"revision": "r2"}])
@trading
async def test_an_offer_that_has_changed_is_read_again_before_anything_is_reserved(nodes, dearer):
    seller, buyer = await nodes.pair(paid())
    await buyer.buy(seller, "paid", "hi", "first")
    seller.sell(*([paid()] if dearer else []), paid(price=PRICE + 1, **dearer))
    order = await buyer.buy(seller, "paid", "hi")
    assert (order.state.result_ref, order.brief.revision) == ("hi", dearer.get("revision", "r1"))
    assert [amount for _, amount in seller.settler.charges] == [PRICE, PRICE + 1]


@trading
async def test_a_remembered_price_refuses_nothing(nodes):
    seller, buyer = await nodes.pair(paid(price=PRICE + 1))
    await buyer.buy(seller, "paid", "hi", "first")
    seller.sell(paid())
    wanted = brief(revision=None)
    order = await buyer.node.requester.buy(seller.node_id, wanted, wait=True, max_price=str(PRICE))
    assert order.state.result_ref == "hi"


@pytest.mark.parametrize(("lost", "late_secs"), [((), 0.05), ((extensions.ENDED,), 5.05)])
@trading
async def test_the_end_of_a_long_task_is_learned_from_a_notice_or_by_polling(
    nodes, lost, late_secs
):
    seller, buyer = await nodes.pair()
    calls, _, began = count_calls(buyer), count_calls(seller, lost), trio.current_time()
    assert (await buyer.buy(seller, "paid", "sleep:101.3")).state.state == "completed"
    assert 0 < trio.current_time() - began - 101.3 < late_secs + 0.1
    assert calls[documents.STATUS] < 30


@trading
async def test_a_buy_that_does_not_wait_returns_before_the_task_ends(nodes):
    seller, buyer = await nodes.pair()
    await buyer.buy(seller, "paid", "hi", "first")
    began = trio.current_time()
    assert (await buyer.buy(seller, "paid", "sleep:9", wait=False)).accepted
    assert trio.current_time() - began < 0.05


@trading
async def test_a_slow_preflight_does_not_keep_the_receipt_back(nodes):
    seller, buyer = await nodes.pair(paid(preflight=("ask",)))
    await buyer.prepare(seller)
    seller.launcher.delay = 9
    buyer.node.nursery.start_soon(buyer.buy, seller, "paid", "hi")
    await trio.sleep(3)
    assert (buyer.order(seller).phase, seller.runs()) == (OrderPhase.PAID, {})
    await until(lambda: buyer.order(seller).phase is OrderPhase.FINISHED)
    assert seller.runs() == {"t": 1}


@trading
async def test_a_status_that_overtakes_the_receipt_does_not_lose_it(nodes):
    seller, buyer = await nodes.pair()
    real = buyer.node.mesh.call

    async def lose_the_reply(node_id, service, *arguments, **options):
        response = await real(node_id, service, *arguments, **options)
        if service == series.SERVICE:
            buyer.node.mesh.call = real
            assert (await buyer.step("status", seller)).state.state == "completed"
            return Response(INTERNAL, b"lost")
        return response

    buyer.node.mesh.call = lose_the_reply
    order = await buyer.buy(seller, "paid", "hi")
    assert order.billing_event == seller.task(buyer).payment.billing_event


@trading
async def test_a_quote_by_task_id_is_only_for_that_owner_and_commitment(nodes):
    seller, client = await nodes.raw_pair()
    other = await nodes.client(seller)
    reservation = await client.prepare(brief())
    by_task = ((extensions.TASK_HEADER, b"t"),)

    async def ask(asker, input_hash):
        call = asker.quote_call(reservation, input_hash=input_hash)
        return await asker.call(quote.SERVICE, call, by_task)

    assert (await ask(other, reservation.commitment)).status != OK
    assert (await ask(client, hashes.purchase_hash("0", "0"))).status != OK
    assert (await ask(client, reservation.commitment)).status == OK


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", BAD_REQUEST),
        (series.write_request([]), BAD_REQUEST),
        (series.write_request([SeriesCall(documents.STATUS, wrap("t"))] * 5), BAD_REQUEST),
        (series.write_request([SeriesCall(series.SERVICE, b"")]), NOT_FOUND),
    ],
)
@trading
async def test_a_series_is_short_and_flat(nodes, body, status):
    seller, client = await nodes.raw_pair()
    call = series.SERVICE, body
    if status == NOT_FOUND:
        with pytest.raises(NoSuchService):
            await client.mesh.call(seller.node_id, *call)
    else:
        assert (await client.mesh.call(seller.node_id, *call)).status == status


@trading
async def test_a_series_stops_at_the_first_refusal(nodes):
    seller, client = await nodes.raw_pair()
    calls = [
        SeriesCall(documents.DESCRIBE, encode({})),
        SeriesCall(documents.DESCRIBE, b"not JSON"),
        SeriesCall(documents.SUBMIT, wrap(brief("free"))),
    ]
    reply = await client.call(series.SERVICE, series.write_request(calls))
    assert [response.status == OK for response in series.read_reply(reply.body)] == [True, False]
    assert seller.tasks() == []


@trading
async def test_purchases_that_overlap_share_one_reading_of_the_catalog(nodes):
    seller, buyer = await nodes.pair()
    calls = count_calls(buyer)
    async with trio.open_nursery() as nursery:
        for task_id in "abc":
            nursery.start_soon(buyer.buy, seller, "free", "hi", task_id)
    assert (calls[documents.DESCRIBE], seller.runs()) == (1, dict.fromkeys("abc", 1))
    await buyer.buy(seller, "free", "hi", "later")
    assert calls[documents.DESCRIBE] == 2


@trading
async def test_a_shared_reading_outlives_its_first_reader_and_fails_for_all(nodes):
    seller, buyer = await nodes.pair()
    steps, failures = buyer.node.requester.steps, []

    async def give_up():
        with trio.move_on_after(0.0001):
            await steps.describe(seller.node_id)

    async def fail():
        with pytest.raises(StepError) as raised:
            await steps.describe(seller.node_id)
        failures.append((raised.value.refusal.reason, round(trio.current_time() - began)))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(give_up)
        await trio.sleep(0.00005)
        assert await steps.describe(seller.node_id)
    await seller.crash()
    began = trio.current_time()
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(fail)
    assert failures == [("unreachable", CALL_TIMEOUT_SECS)] * 3
