"""What a seller does with vouchers that are repeated, late, altered or somebody else's."""

from functools import partial

import pytest
import trio
from msgspec.structs import replace

from tallynode.journal.orders import OrderPhase
from tallynode.wire.a2a import hashes
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import prepaid
from tallynode.wire.payments.prepaid import VoucherCall, VoucherRefusal
from tallynode.wire.rpc.frames import OK, UNAUTHORIZED
from tests.support.trading import PRICE, after, brief, paid, together, trading, until


def signed(pair, work, signer=None, **changes):
    """Return a voucher for the work, as the buyer would sign it."""
    seller, signer = pair.seller, (signer or pair.buyer).identity
    offers = {"paid": seller.node.provider.catalog.offers[0]}
    voucher = prepaid.Voucher(
        object="tally.prepaid.voucher@1",
        payer=signer.entity_id.hex(),
        provider=seller.identity.entity_id.hex(),
        commitment=hashes.commitment(offers.get(work.service, prepaid.WITHDRAWAL_OFFER), work),
        network="mock:net",
        asset="musd",
        amount=str(PRICE),
        epoch=0,
        nonce="1",
    )
    return prepaid.write_voucher(replace(voucher, **changes), signer)


async def send(pair, work, voucher, sender=None, revoke=False):
    """Return "taken", the reason of a refusal, or the status of another reply."""
    mesh, body = (sender or pair.buyer).node.mesh, dump(VoucherCall(work, voucher, revoke))
    reply = await mesh.call(pair.seller.node_id, prepaid.SERVICE, body)
    if reply.status == prepaid.STATUS_VOUCHER_REFUSED:
        return load(reply.body, VoucherRefusal).reason
    return "taken" if reply.status == OK else reply.status


@trading
async def test_a_voucher_is_debited_once_and_pays_for_nothing_else(nodes, pair):
    seller, buyer = await pair.open(nodes, paid(retention_secs=1, reservation_retention_secs=1))
    await pair.buy("first")
    voucher = signed(pair, work := brief())
    assert await together(*[partial(send, pair, work, voucher)] * 3) == ["taken"] * 3
    await nodes.skip(10)
    await seller.restart()
    await trio.sleep(20)
    assert seller.task(buyer).phase == "retired" and await send(pair, work, voucher) == "taken"
    assert await send(pair, work, signed(pair, work, nonce="2")) == "changed"
    for other in (brief(task_id="u"), prepaid.withdrawal_brief("w")):
        assert await send(pair, other, voucher) == "changed"
    assert pair.balances()[1] == 150 and seller.runs() == {"first": 1, "t": 1}


@trading
async def test_a_voucher_must_be_the_callers_and_fit_the_price_and_the_balance(nodes, pair):
    seller, buyer = await pair.open(nodes)
    stranger, work = await nodes.buyer(seller), brief()
    await pair.buy("first")
    voucher, withdrawal = signed(pair, work), prepaid.withdrawal_brief("w")
    top_up = prepaid.top_up_brief("more", "mock:net", "musd", PRICE)
    top_up_offer = seller.node.provider.catalog.top_up_terms(top_up).offer
    for expected, asked, sent, sender in (
        (UNAUTHORIZED, work, voucher, stranger),
        ("balance", work, signed(pair, work, stranger), stranger),
        (STATUS_BAD_REQUEST, work, voucher.replace(b'"25"', b'"24"'), buyer),
        (STATUS_BAD_REQUEST, work, signed(pair, work, provider="ab" * 32), buyer),
        (STATUS_BAD_REQUEST, withdrawal, signed(pair, withdrawal, amount="0"), buyer),
        ("balance", work, signed(pair, work, amount="1"), buyer),
        ("balance", work, signed(pair, work, asset="other"), buyer),
        ("balance", withdrawal, signed(pair, withdrawal, amount="176"), buyer),
        (
            "balance",
            top_up,
            signed(pair, top_up, commitment=hashes.commitment(top_up_offer, top_up)),
            buyer,
        ),
        ("changed", brief(prompt="other"), voucher, buyer),
        ("restored", work, signed(pair, work, epoch=1), buyer),
    ):
        assert await send(pair, asked, sent, sender) == expected, (asked, sent)
    assert pair.balances()[1] == 175 and seller.runs() == {"first": 1}


@trading
async def test_an_earlier_copy_cannot_take_a_voucher_that_was_refused(nodes, pair):
    seller, _ = await pair.open(nodes, paid(preflight=("check",)))
    await pair.buy("first")
    seller.launcher.delay, voucher = 3, signed(pair, work := brief())
    slow = partial(send, pair, work, voucher)
    revoke = partial(after, 1, partial(send, pair, work, voucher, revoke=True))
    assert await together(slow, revoke) == ["changed", "changed"]
    assert pair.balances()[1] == 175 and "t" not in seller.runs()


@pytest.mark.parametrize("disk", ["full", "lying"])
@trading
async def test_a_failed_commit_leaves_the_voucher_in_doubt_until_it_is_sent_again(
    nodes, pair, disk
):
    seller, _ = await pair.open(nodes)
    await pair.buy("first")
    seller.disk = disk

    async def repair():
        seller.disk = "sound"

    nodes.cluster.nursery.start_soon(after, 3, repair)
    assert (await pair.buy()).is_completed
    assert pair.balances() == (150, 150) and seller.runs() == {"first": 1, "t": 1}


@trading
async def test_a_cancel_revokes_a_voucher_whose_fate_is_unknown(nodes, pair):
    seller, buyer = await pair.open(nodes, paid(preflight=("check",)))
    await pair.buy("first")
    seller.disk = "full"
    nodes.cluster.nursery.start_soon(pair.buy)
    await until(lambda: (order := buyer.order(seller)) and order.refusal)
    await trio.sleep(30)
    assert buyer.queue() == ["payment_unknown"]
    seller.disk = "sound"
    order, stopped = await buyer.step("cancel", seller)
    await trio.sleep(100)
    assert stopped and (order.phase, order.state.state) == (OrderPhase.FINISHED, "cancelled")
    assert pair.balances() == (175, 175) and "t" not in seller.runs()
