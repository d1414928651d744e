"""Prepaid accounts after one of the two nodes has gone back to a backup."""

import shutil
from contextlib import closing

import pytest
import trio

from tallynode.journal import database, high_water, prepaid
from tallynode.journal.orders import OrderPhase
from tallynode.journal.writer import offline_transaction
from tallynode.node.recovery.audit import audit
from tallynode.node.recovery.offline import quarantine
from tallynode.node.support.errors import Refused
from tallynode.wire.msgpack_codec import dump
from tallynode.wire.payments.prepaid import SERVICE, Comparison, read_statement, write_statement
from tallynode.wire.rpc.frames import OK
from tests.support.trading import trading, until


async def back_up(host):
    await host.crash()
    shutil.copy(host.directory / "journal.db", host.directory / "backup")
    await host.start()
    await trio.sleep(20)


async def restore(host):
    await host.crash()
    shutil.copy(host.directory / "backup", journal := host.directory / "journal.db")
    high_water.mark_of(journal).unlink()
    with offline_transaction(journal) as db:
        quarantine(db, host.now_ns())
    await host.start()


def signed_figures(entry):
    statements = map(read_statement, (entry.our_statement, entry.their_statement))
    return [(statement.signer, int(statement.balance)) for statement in statements]


@pytest.mark.parametrize("is_older_than_account", [False, True])
@trading
async def test_a_restored_buyer_and_its_seller_both_hold_the_evidence(
    nodes, pair, is_older_than_account
):
    seller, buyer = await pair.open(nodes)
    if not is_older_than_account:
        await pair.buy("first")
    await back_up(buyer)
    await pair.buy("forgotten")
    await restore(buyer)
    order = await pair.buy("during")
    assert order.is_completed and not order.is_prepaid
    await until(lambda: pair.reasons() == [["disagreement"], ["disagreement"]])
    ours, theirs = pair.balances()
    assert (ours, theirs) == ((0, 175) if is_older_than_account else (175, 150))
    figures = [(buyer.identity.entity_id.hex(), ours), (seller.identity.entity_id.hex(), theirs)]
    assert signed_figures(*pair.entries(buyer)) == figures
    assert signed_figures(*pair.entries(seller)) == figures[::-1]

    await pair.resolve(buyer, theirs)
    assert pair.reasons() == [[], []] and (await pair.buy("after")).is_prepaid
    await pair.withdraw()
    assert pair.balances() == (0, 0)


@pytest.mark.parametrize("is_older_than_account", [False, True])
@trading
async def test_a_restored_seller_pays_nothing_out_until_its_operator_decides(
    nodes, pair, is_older_than_account
):
    seller, buyer = await pair.open(nodes)
    if not is_older_than_account:
        await pair.buy("first")
    await back_up(seller)
    await pair.buy("forgotten")
    await restore(seller)
    await trio.sleep(1.5)
    order = await pair.buy("during")
    assert order.is_completed and not order.is_prepaid and buyer.queue() == []
    reason = "disagreement" if is_older_than_account else "restored"
    await until(lambda: pair.reasons() == [["disagreement"], [reason]])
    right, stale = pair.balances()
    assert [figure for _, figure in signed_figures(*pair.entries(seller))] == [stale, right]
    assert pair.entries(buyer)[0].top_up_receipt
    with pytest.raises(Refused, match=r"restored|disagrees"):
        await pair.withdraw()

    await pair.resolve(seller, right)
    await until(lambda: pair.reasons() == [[], []])
    assert (await pair.buy("after")).is_prepaid
    await pair.withdraw()
    assert pair.balances() == (0, 0) and pair.transfers()[1] == [right - 25]


@trading
async def test_a_voucher_that_a_restored_seller_may_have_taken_never_runs_again(nodes, pair):
    seller, buyer = await pair.open(nodes)
    await pair.buy("first")
    await back_up(seller)
    buyer.node.nursery.start_soon(pair.buy, "t", "sleep:0.09")
    await until(lambda: "t" in seller.runs())
    await buyer.crash()
    await restore(seller)
    await pair.resolve(seller, 150)
    await buyer.start()
    await until(lambda: buyer.order(seller).phase is OrderPhase.AMBIGUOUS)
    assert seller.runs()["t"] == 1 and buyer.queue() == ["funds_ambiguous"]


@trading
async def test_a_difference_that_the_operator_accepts_leaves_the_queue(nodes, pair):
    seller, buyer = await pair.open(nodes)
    await pair.buy("first")
    await back_up(buyer)
    await pair.buy("forgotten")
    await restore(buyer)
    await until(lambda: all(pair.reasons()))
    await pair.resolve(seller, 150)
    await trio.sleep(100)
    assert pair.reasons() == [["disagreement"], []]
    (withdrawal,) = await pair.withdraw()
    assert withdrawal.quoted.price.units == 150 and pair.balances() == (25, 0)


@trading
async def test_a_stranger_cannot_put_a_dispute_in_the_sellers_queue(nodes, pair):
    seller, buyer = await pair.open(nodes)
    receipt = (await pair.buy()).billing_event
    stranger = await nodes.buyer(seller)
    claim = write_statement(
        stranger.identity,
        payer=stranger.identity.entity_id,
        provider=seller.identity.entity_id,
        network="mock:net",
        asset="musd",
        balance=1000,
        now_ns=stranger.now_ns(),
    )
    for proof in (None, receipt, pair.account(buyer).details.top_up.receipt):
        body = dump(Comparison(claim, "0", proof))
        assert (await stranger.node.mesh.call(seller.node_id, SERVICE, body)).status == OK
    assert pair.entries(seller) == ()


@pytest.mark.parametrize("side", ["buyer", "seller"])
@trading
async def test_verify_finds_an_account_that_is_not_the_sum_of_its_entries(nodes, pair, side):
    await pair.open(nodes)
    await pair.buy()
    host = getattr(pair, side)
    await host.crash()
    with closing(database.connect(host.directory / "journal.db")) as db:
        db.execute("UPDATE prepaid_account SET balance = '176'")
        assert next(prepaid.everything(db)).balance == 176
        (problem,) = audit(db).problems
    assert f"the {side}'s account" in problem
