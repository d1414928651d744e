"""Refunds and payouts in a real token, with a facilitator and a chain in memory that fail."""

import pytest
import trio
from msgspec.structs import replace

from tallynode.config.model import MarketSettings, WalletSettings
from tallynode.journal import payouts
from tallynode.node.market import operations as op
from tallynode.node.recovery.audit import audit
from tallynode.node.recovery.unresolved import payout_entries
from tallynode.node.support.errors import Refused
from tallynode.wire.payments.refund import read_note
from tests.support.chain import ASSET, NETWORK
from tests.support.trading import brief, trading, until

REFUNDING = {"refund_on_failure": True}


async def fail_a_task(stall, task_id="t", before=lambda: None):
    signed, payload = await stall.order(task_id, "fail")
    await stall.client.pay(signed, payload)
    before()
    await stall.client.submit(brief(prompt="fail", task_id=task_id), stall.client.proof(signed))
    await trio.sleep(0.5)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(
    ("step", "fault"),
    [("verify", 500), ("settle", "lie"), ("settle", "hang"), ("settled", "hang"), ("settled", 502)],
)
@trading
async def test_a_refund_is_sent_once_and_names_its_transfer(nodes, stall, step, fault, crash):
    seller, _ = await stall.open(nodes, keys=REFUNDING)
    stall.chain.mint(ASSET, stall.payee.address, 1000)  # Enough to send it twice.
    await fail_a_task(stall, before=lambda: stall.facilitator.faults[step].append(fault))
    if crash:
        await seller.restart()
    await until(lambda: stall.state() == "refunded" or seller.queue())
    _, back = stall.chain.uses.values()
    assert read_note(stall.payment().refund_note).transaction == back.transaction
    await trio.sleep(200)
    assert stall.held() == [100, 1000]


@trading
async def test_another_payees_refunds_stay_within_the_budget_unless_asked(nodes, stall):
    seller, client = await stall.open(
        nodes, wallet=stall.float, keys=REFUNDING, max_refunds_per_day=49
    )
    stall.chain.mint(ASSET, stall.float.address, 1000)
    await fail_a_task(stall, "first")
    await seller.restart()
    await fail_a_task(stall, "asked")
    await fail_a_task(stall, "tomorrow")
    assert (stall.state("first"), seller.queue()) == ("refunded", ["refund_owed"] * 2)
    assert f"tallynode task refund {client.node_id} asked" in seller.entries()[0].commands
    await seller.node.provider.operator.refund(seller.key(client, "asked"))
    assert (stall.state("asked"), stall.state("tomorrow")) == ("refunded", "refund_owed")
    seller.clock_offset_ns += 86_400 * 10**9
    await until(lambda: stall.payment("tomorrow").refund_from)
    seller.clock_offset_ns -= 86_400 * 10**9  # The chain's clock has stayed behind.
    await until(lambda: stall.state("tomorrow") == "refunded")
    assert stall.held(stall.payer, stall.payee, stall.float) == [100, 75, 925]


@trading
async def test_with_no_budget_nothing_leaves_a_wallet_that_was_not_paid(nodes, stall):
    seller, _ = await stall.open(nodes, wallet=stall.float, keys=REFUNDING)
    stall.chain.mint(ASSET, stall.float.address, 1000)
    await fail_a_task(stall)
    await trio.sleep(200)
    assert (stall.held(stall.float), seller.queue()) == ([1000], ["refund_owed"])


@trading
async def test_a_refund_that_one_wallet_began_is_not_sent_by_the_next(nodes, stall):
    seller, _ = await stall.open(nodes, keys=REFUNDING, max_refunds_per_day=1000)
    stall.chain.mint(ASSET, stall.float.address, 1000)
    await fail_a_task(stall, before=lambda: stall.facilitator.lasting.update(settle=500))
    stall.facilitator.lasting.clear()
    old = seller.config.wallet
    seller.configure(wallet=WalletSettings(key=stall.float.key))
    await trio.sleep(100)
    assert "no other wallet may send it" in seller.entries()[0].known
    seller.configure(wallet=old)
    await until(lambda: stall.state() == "refunded", 1)
    assert stall.held(stall.payer, stall.payee, stall.float) == [100, 0, 1000]


@trading
async def test_with_no_wallet_the_operator_records_a_refund_made_by_hand(nodes, stall):
    seller, client = await stall.open(nodes, wallet=None, keys=REFUNDING)
    await fail_a_task(stall)
    assert "no wallet" in seller.entries()[0].known
    await seller.node.provider.operator.decide_payment(seller.key(client), "refunded", "0xabc")
    assert (read_note(stall.payment().refund_note).transaction, seller.queue()) == ("0xabc", [])


async def ask(seller, operation, key=None, **fields):
    return await seller.node.market.perform(operation, operation.params(**fields), None, key)


async def open_market(nodes, stall):
    seller, _ = await stall.open(nodes)
    await seller.crash()
    seller.configure(market=MarketSettings(network=NETWORK, asset=ASSET))
    await seller.start()
    await ask(seller, op.ADD_PROFILE, name="ann")
    await ask(seller, op.DEPOSIT, name="ann", amount="60")
    return seller


@trading
async def test_a_payout_is_sent_once_and_is_queued_while_the_wallet_is_short(nodes, stall):
    seller = await open_market(nodes, stall)
    for _ in range(2):
        await ask(seller, op.WITHDRAW, "k", actor="ann", amount="40", to=stall.float.address)
    await trio.sleep(130)
    read = seller.node.journal.read
    [entry] = read(lambda db: payout_entries(db, seller.now_ns(), seller.config.assets))
    assert "may lack the funds" in entry.known
    stall.facilitator.lasting["settled"] = "hang"
    stall.chain.mint(ASSET, stall.payee.address, 1000)
    await until(lambda: stall.chain.uses)
    await seller.restart()
    await trio.sleep(200)
    [sent], [listed] = stall.chain.uses.values(), (await ask(seller, op.PAYOUTS)).items
    assert (listed.to, listed.transaction) == (stall.float.address, sent.transaction)
    assert stall.held(stall.payee, stall.float) == [960, 40]


@trading
async def test_a_payout_needs_an_address_that_someone_owns(nodes, stall):
    seller = await open_market(nodes, stall)
    mistyped = stall.float.address[:-1] + ("0" if stall.float.address[-1] != "0" else "1")
    for to in (None, "ann", mistyped, ASSET, "0x" + "0" * 40):
        with pytest.raises(Refused, match="`to`"):
            await ask(seller, op.WITHDRAW, actor="ann", amount="1", to=to)
    assert (await ask(seller, op.BALANCE, actor="ann")).available == "60"


@trading
async def test_the_audit_holds_payouts_against_withdrawals(nodes, stall):
    seller = await open_market(nodes, stall)
    await ask(seller, op.WITHDRAW, actor="ann", amount="1", to=stall.float.address)
    journal = seller.node.journal
    [owed] = journal.read(payouts.owed_payouts)
    await journal.write(lambda db: payouts.save_payout(db, replace(owed, id="payout:x")))
    assert "never withdrawn" in journal.read(audit).problems[0]
    await seller.crash()
