"""Races and retries of prepaid balances, each staged exactly."""

import trio

from tallynode.journal.orders import OrderPhase
from tallynode.node.provider.prepaid.withdrawals import ABANDONED_AFTER_NS
from tallynode.wire.a2a.documents import State
from tallynode.wire.msgpack_codec import dump
from tallynode.wire.payments import prepaid, refund
from tallynode.wire.rpc.frames import BACKPRESSURE, Response
from tests.support.trading import PRICE, paid, trading, until


def answer_with(host, service, response):
    """Give every call to an RPC service this response. Return the calls, and an undo function."""
    handlers, calls = host.node.mesh._dispatcher.handlers, []
    real = handlers[service]

    async def answer(request):
        calls.append(request)
        return response

    handlers[service] = answer
    return calls, lambda: handlers.update({service: real})


@trading
async def test_a_voucher_that_is_always_refused_is_signed_again_with_growing_pauses(nodes, pair):
    seller, _ = await pair.open(nodes)
    await pair.buy("first")
    refusal = dump(prepaid.VoucherRefusal("changed", "try again"))
    calls, _ = answer_with(
        seller, prepaid.SERVICE, Response(prepaid.STATUS_VOUCHER_REFUSED, refusal)
    )
    with trio.move_on_after(1):
        await pair.buy()
    assert 2 < len(calls) < 15


@trading
async def test_a_returned_balance_is_booked_while_a_voucher_for_all_of_it_is_out(nodes, pair):
    seller, buyer = await pair.open(nodes, prepay=2 * PRICE, max_per_day=2 * PRICE)
    await pair.buy("first")
    _, undo = answer_with(seller, prepaid.SERVICE, Response(BACKPRESSURE, b"not now"))
    with trio.move_on_after(1):
        await pair.buy()
    assert pair.balances() == (0, PRICE)
    await nodes.skip(ABANDONED_AFTER_NS // 10**9)
    await until(lambda: pair.transfers()[1] == [PRICE])
    await trio.sleep(5)
    undo()
    await until(lambda: buyer.order(seller).is_completed)
    assert len(set(pair.balances())) == 1 and pair.reasons() == [[], []]


@trading
async def test_a_returned_balance_does_not_overtake_a_refund_that_is_part_of_it(nodes, pair):
    seller, buyer = await pair.open(nodes, prepay=PRICE, max_per_day=PRICE)
    await pair.buy()
    notes, undo = answer_with(buyer, refund.SERVICE, Response(BACKPRESSURE, b"not now"))
    await seller.node.provider.operator.refund(seller.key(buyer))
    await trio.sleep(5)
    await nodes.skip(ABANDONED_AFTER_NS // 10**9)
    await until(lambda: pair.transfers()[1] == [PRICE])
    await trio.sleep(5)
    assert {refund.read_delivery(note.body).task_id for note in notes} == {"t"}
    undo()
    await trio.sleep(5)
    assert pair.account(buyer).is_empty and pair.account(seller).is_empty


@trading
async def test_a_paid_top_up_that_is_resolved_as_failed_is_refunded(nodes):
    seller, client = await nodes.raw_pair(paid())
    await client.purchase(prepaid.top_up_brief("t", "mock:net", "musd", 200))
    await seller.node.provider.operator.resolve(seller.key(client), State("failed", error="no"))
    await until(lambda: [amount for _, amount in seller.settler.refunds] == [200], 5)


@trading
async def test_the_return_of_a_top_up_that_the_operator_has_closed_is_booked(nodes, pair):
    seller, buyer = await pair.open(nodes)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pair.buy)
        with trio.fail_after(10):
            while pair.balances() != (0, 200):  # noqa: ASYNC110 - on the mock clock.
                await trio.sleep(0.0001)
        nursery.cancel_scope.cancel()
    (top_up,) = pair.orders()
    await buyer.crash()
    await seller.crash()
    buyer.configure(spend=())
    await buyer.start()
    await buyer.node.requester.resolve(top_up.key, "closed")
    await nodes.skip(ABANDONED_AFTER_NS // 10**9)
    await seller.start()
    await until(lambda: pair.reasons()[0] == ["disagreement"])
    returned = [order for order in pair.orders() if order.is_withdrawal]
    assert [order.phase for order in returned] == [OrderPhase.REFUNDED]
    assert (pair.transfers()[1], pair.balances()) == ([200], (-200, 0))
    await pair.resolve(buyer, 0)
    await until(lambda: pair.reasons() == [[], []])
