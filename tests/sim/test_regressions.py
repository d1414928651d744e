"""Single races, staged exactly, since the seeds that show them move whenever the code does."""

import pytest
import trio

from tallynode.journal.orders import OrderPhase
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.settlement.settler import Declined
from tallynode.wire import json_codec
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import unwrap, wrap
from tallynode.wire.a2a.documents import Brief, Record, State
from tallynode.wire.payments import pay
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response
from tests.support.memory import CollectingSettler, open_cluster, service


@pytest.fixture
async def cluster(tmp_path):
    """A test must name `autojump_clock` itself: pytest-trio does not look for it in fixtures."""
    async with open_cluster(tmp_path) as cluster:
        yield cluster


def handlers_of(host):
    return host.node.mesh._dispatcher.handlers


async def test_a_payment_repeated_in_one_batch_with_its_decline_ends(cluster, autojump_clock):
    class Declining(CollectingSettler):
        async def collect(self, progress):
            await trio.sleep(0.1)
            raise Declined("no funds")

    async def slow_sync(call):
        await trio.sleep(1)
        return call()

    seller = cluster.host("seller", [service("paid", 100)])
    seller.settler = Declining()
    buyer = cluster.host("buyer", dials=[await seller.start()])
    await buyer.start()
    order = await buyer.node.requester.steps.prepare(
        seller.node_id, Brief("t", "hi", service="paid")
    )
    body = json_codec.encode(pay.PayCall(order.quoted.quote, order.quoted.payload))
    call = handlers_of(seller)[pay.SERVICE], Request(buyer.node_id, None, body, ())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(*call)
        await trio.sleep(0.05)
        # Another sale keeps the writer busy while the decline, and then the repeat, queue up.
        seller.run_blocking = slow_sync
        other = Brief("other", "hi", service="paid")
        nursery.start_soon(buyer.node.requester.steps.prepare, seller.node_id, other)
        await trio.sleep(0.2)
        nursery.start_soon(*call)
    await trio.sleep(10)

    assert seller.node.journal.read(lambda db: db.execute("SELECT * FROM payment").fetchall()) == []


async def test_a_task_that_stays_requested_is_polled_with_pauses(cluster, autojump_clock):
    seller = await cluster.host("seller").start()
    buyer = await cluster.host("buyer", dials=[seller]).start()
    briefs, polls = [], []

    async def submit_without_an_answer(request):
        briefs.append(unwrap(request.body, Brief))
        await trio.sleep_forever()

    async def status(request):
        polls.append(trio.current_time())
        return Response(OK, wrap(Record(briefs[0], State("requested"), 0) if briefs else None))

    del handlers_of(seller)[documents.DESCRIBE]  # A plain provider, which is submitted to once.
    handlers_of(seller).update(
        {documents.SUBMIT: submit_without_an_answer, documents.STATUS: status}
    )
    with trio.move_on_after(0.5):
        await buyer.buy(seller, "any", "hi")
    await buyer.restart()
    await trio.sleep(5)

    assert buyer.node.requester.orders.require((seller.node_id, "t")).phase is OrderPhase.SUBMITTING
    assert 3 < len(polls) < 20


@pytest.mark.parametrize("answers_later", [True, False])
async def test_a_refund_that_overtakes_the_ending_leaves_no_task_accepted(
    cluster, autojump_clock, answers_later
):
    seller = await cluster.host("seller", [service("paid", 100, refund_on_failure=True)]).start()
    buyer = await cluster.host("buyer", dials=[seller]).start()
    real_status = handlers_of(seller)[documents.STATUS]
    asked_when_refunded = []

    async def status(request):
        if buyer.node.requester.orders.require((seller.node_id, "t")).phase is OrderPhase.REFUNDED:
            asked_when_refunded.append(request)
            if answers_later:
                return await real_status(request)
        return Response(BACKPRESSURE, b"not now")

    handlers_of(seller)[documents.STATUS] = status
    with trio.fail_after(30):
        order = await buyer.buy(seller, "paid", "fail")
    await trio.sleep(30)

    assert order.phase is OrderPhase.REFUNDED
    assert order.state == (State("failed", error="asked to") if answers_later else None)
    assert len(asked_when_refunded) == 1
    assert not order.unfinished


async def test_an_order_keeps_its_references_and_tags_on_a_new_revision(cluster, autojump_clock):
    seller = await cluster.host("seller", [service("paid", 100)]).start()
    buyer = await cluster.host("buyer", dials=[seller]).start()
    await buyer.node.requester.steps.prepare(
        seller.node_id, Brief("t", "hi", ("ref",), ("tag",), "paid")
    )
    seller.configure(services=(service("paid", 100, revision="r2"),))
    seller.clock_offset_ns = buyer.clock_offset_ns = 30 * 86_400 * 10**9
    await trio.sleep(1)

    await buyer.buy(seller, "paid", "hi")

    (job,) = seller.launcher.jobs
    assert (job.revision, job.context_refs, job.tags) == ("r2", ("ref",), ("tag",))
