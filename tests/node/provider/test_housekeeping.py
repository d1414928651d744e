"""What is left behind: lapsed reservations, late quotes, unseen jobs and damaged rows."""

import trio

from tallynode.journal.orders import OrderPhase
from tallynode.node.executors.outcomes import WITHDRAWN
from tallynode.node.provider.admission import MAX_LAPSED
from tests.support.trading import brief, paid, trading, until


@trading
async def test_one_peer_cannot_pile_up_lapsed_reservations(nodes):
    seller, client = await nodes.raw_pair(paid(reservation_ttl_secs=1))
    for number in range(MAX_LAPSED + 10):
        await client.prepare(brief(task_id=f"t{number}"))
        await trio.sleep(1.1)
    assert [admission.task_id for admission in seller.tasks()] == [
        f"t{n}" for n in range(9, MAX_LAPSED + 10)
    ]


@trading
async def test_renewing_does_not_keep_an_old_price_for_ever(nodes):
    times = {"reservation_ttl_secs": 2, "reservation_retention_secs": 10}
    seller, client = await nodes.raw_pair(paid(25, **times))
    await client.prepare(brief())
    seller.sell(paid(99, **times))
    prices = []
    for _ in range(4):
        await trio.sleep(3)
        await client.prepare(brief())
        prices.append(seller.task(client).price.amount)
    assert prices == ["25", "25", "25", "99"]


@trading
async def test_no_money_is_exposed_for_a_reservation_that_is_gone(nodes):
    seller, buyer = await nodes.pair(paid(reservation_retention_secs=3))
    assert (await buyer.prepare(seller)).phase is OrderPhase.PREPARED
    await trio.sleep(4)
    order = await buyer.step("purchase", seller)
    assert (order.phase, order.refusal.reason, buyer.spent()) == (
        OrderPhase.REFUSED,
        "quote_expired",
        0,
    )


@trading
async def test_a_task_cancelled_before_any_program_saw_it_is_refunded(nodes):
    seller, client = await nodes.raw_pair()

    async def never_start(job, cancel, report=None):
        await cancel.wait()
        return WITHDRAWN

    seller.launcher.run = never_start
    await client.submit(brief(), await client.purchase(brief()))
    assert await client.cancel()
    await until(lambda: seller.task(client).payment.state == "refunded")
    assert seller.task(client).outcome.state == "cancelled"


@trading
async def test_a_damaged_row_does_not_hold_up_the_refund_of_another(nodes):
    seller, client = await nodes.raw_pair(paid(reservation_retention_secs=5))
    await client.prepare(brief(task_id="damaged"))
    await client.purchase(brief())
    write, row = seller.node.journal.write, "task_id = 'damaged'"
    await write(lambda db: db.execute(f"UPDATE admission SET body = x'c1' WHERE {row}").close())
    await until(lambda: seller.task(client).payment.state == "refunded")
    await write(lambda db: db.execute(f"DELETE FROM admission WHERE {row}").close())
