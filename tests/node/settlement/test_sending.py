"""Refunds and payouts in a real token, with a facilitator and a chain in memory that fail."""

import pytest
import trio
from msgspec.structs import replace

from tallynode.config.model import MarketSettings, WalletSettings
from tallynode.journal import payouts
from tallynode.journal.values import Owner
from tallynode.node.chain.reader import SearchUnfinished
from tallynode.node.market import operations as op
from tallynode.node.recovery.audit import audit
from tallynode.node.recovery.unresolved import payout_entries
from tallynode.node.support.errors import Refused
from tallynode.wire.payments.refund import read_note
from tests.support.chain import ASSET, NETWORK
from tests.support.trading import brief, trading, until

REFUNDING = {"refund_on_failure": True}


async def fail_a_task(sale, task_id="t", before=lambda: None):
    signed, payload = await sale.order(task_id, "fail")
    await sale.client.pay(signed, payload)
    before()
    await sale.client.submit(brief(prompt="fail", task_id=task_id), sale.client.proof(signed))
    await trio.sleep(0.5)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(
    ("step", "fault"),
    [("verify", 500), ("settle", "lie"), ("settle", "hang"), ("settled", "hang"), ("settled", 502)],
)
@trading
async def test_a_refund_is_sent_once_and_names_its_transfer(nodes, sale, step, fault, crash):
    seller, _ = await sale.open(nodes, keys=REFUNDING)
    sale.chain.mint(ASSET, sale.payee.address, 1000)  # Enough to send it twice.
    await fail_a_task(sale, before=lambda: sale.facilitator.faults[step].append(fault))
    if crash:
        await seller.restart()
    await until(lambda: sale.state() == "refunded" or seller.queue(), 200)
    _, back = sale.chain.uses.values()
    assert read_note(sale.payment().refund_note).transaction == back.transaction
    await trio.sleep(200)
    assert sale.held() == [100, 1000]


@trading
async def test_another_payees_refunds_stay_within_the_budget_unless_asked(nodes, sale):
    seller, client = await sale.open(
        nodes, wallet=sale.float, keys=REFUNDING, max_refunds_per_day=49
    )
    sale.chain.mint(ASSET, sale.float.address, 1000)
    await fail_a_task(sale, "first")
    await seller.restart()
    await fail_a_task(sale, "asked")
    await fail_a_task(sale, "tomorrow")
    assert (sale.state("first"), seller.queue()) == ("refunded", ["refund_owed"] * 2)
    assert f"tallynode task refund {client.node_id} asked" in seller.entries()[0].commands
    await seller.node.provider.operator.refund(seller.key(client, "asked"))
    assert (sale.state("asked"), sale.state("tomorrow")) == ("refunded", "refund_owed")
    seller.clock_offset_ns += 86_400 * 10**9
    await until(lambda: sale.payment("tomorrow").refund_from)
    seller.clock_offset_ns -= 86_400 * 10**9  # The chain's clock has stayed behind.
    await until(lambda: sale.state("tomorrow") == "refunded")
    assert sale.held(sale.payer, sale.payee, sale.float) == [100, 75, 925]


@trading
async def test_with_no_budget_nothing_leaves_a_wallet_that_was_not_paid(nodes, sale):
    seller, _ = await sale.open(nodes, wallet=sale.float, keys=REFUNDING)
    sale.chain.mint(ASSET, sale.float.address, 1000)
    await fail_a_task(sale)
    await trio.sleep(200)
    assert (sale.held(sale.float), seller.queue()) == ([1000], ["refund_owed"])


@trading
async def test_a_refund_that_one_wallet_began_is_not_sent_by_the_next(nodes, sale):
    seller, _ = await sale.open(nodes, keys=REFUNDING, max_refunds_per_day=1000)
    sale.chain.mint(ASSET, sale.float.address, 1000)
    await fail_a_task(sale, before=lambda: sale.facilitator.lasting.update(settle=500))
    sale.facilitator.lasting.clear()
    old = seller.config.wallet
    seller.configure(wallet=WalletSettings(key=sale.float.key))
    await trio.sleep(100)
    assert "no other wallet may send it" in seller.entries()[0].known
    seller.configure(wallet=old)
    await until(lambda: sale.state() == "refunded", 1)
    assert sale.held(sale.payer, sale.payee, sale.float) == [100, 0, 1000]


@trading
async def test_with_no_wallet_the_operator_records_a_refund_made_by_hand(nodes, sale):
    seller, client = await sale.open(nodes, wallet=None, keys=REFUNDING)
    await fail_a_task(sale)
    assert "no wallet" in seller.entries()[0].known
    await seller.node.provider.operator.decide_payment(seller.key(client), "refunded", "0xabc")
    assert (read_note(sale.payment().refund_note).transaction, seller.queue()) == ("0xabc", [])


@pytest.mark.parametrize("lacks", ["wallet", "budget"])
@trading
async def test_a_refund_that_needs_the_operator_is_not_promised_and_keeps_no_task(
    nodes, sale, lacks
):
    wallet = None if lacks == "wallet" else sale.float
    seller, _ = await sale.open(nodes, wallet=wallet, keys=REFUNDING)
    provider = seller.node.provider
    assert not provider.catalog.details("paid").refund_on_failure
    await fail_a_task(sale)
    assert (seller.queue(), provider._transfers._runner.under_way()) == (["refund_owed"], [])
    seller.configure(wallet=WalletSettings(key=sale.payee.key))
    assert provider.catalog.details("paid").refund_on_failure
    await until(lambda: sale.state() == "refunded", 10)


@trading
async def test_a_command_sends_a_refund_that_was_set_aside(nodes, sale):
    seller, client = await sale.open(nodes, wallet=sale.float, keys=REFUNDING)
    sale.chain.mint(ASSET, sale.float.address, 1000)
    await fail_a_task(sale)
    await seller.node.provider.operator.refund(seller.key(client))
    assert sale.state() == "refunded"


async def ask(seller, operation, key=None, **fields):
    return await seller.node.market.perform(operation, operation.params(**fields), None, key)


async def open_market(nodes, sale):
    seller, _ = await sale.open(nodes)
    await seller.crash()
    seller.configure(market=MarketSettings(network=NETWORK, asset=ASSET))
    await seller.start()
    await ask(seller, op.ADD_PROFILE, name="ann")
    await ask(seller, op.DEPOSIT, name="ann", amount="60")
    return seller


@trading
async def test_a_payout_is_sent_once_and_is_queued_while_the_wallet_is_short(nodes, sale):
    seller = await open_market(nodes, sale)
    for _ in range(2):
        await ask(seller, op.WITHDRAW, "k", actor="ann", amount="40", to=sale.float.address)
    await trio.sleep(130)
    read = seller.node.journal.read
    [entry] = read(lambda db: payout_entries(db, seller.now_ns(), seller.config.assets))
    assert "may lack the funds" in entry.known
    sale.facilitator.lasting["settled"] = "hang"
    sale.chain.mint(ASSET, sale.payee.address, 1000)
    await until(lambda: sale.chain.uses)
    await seller.restart()
    await trio.sleep(200)
    [sent], [listed] = sale.chain.uses.values(), (await ask(seller, op.PAYOUTS)).items
    assert (listed.to, listed.transaction) == (sale.float.address, sent.transaction)
    assert sale.held(sale.payee, sale.float) == [960, 40]


@trading
async def test_a_payout_needs_an_address_that_someone_owns(nodes, sale):
    seller = await open_market(nodes, sale)
    mistyped = sale.float.address[:-1] + ("0" if sale.float.address[-1] != "0" else "1")
    for to in (None, "ann", mistyped, ASSET, "0x" + "0" * 40):
        with pytest.raises(Refused, match="`to`"):
            await ask(seller, op.WITHDRAW, actor="ann", amount="1", to=to)
    assert (await ask(seller, op.BALANCE, actor="ann")).available == "60"


@trading
async def test_the_audit_holds_payouts_against_withdrawals(nodes, sale):
    seller = await open_market(nodes, sale)
    await ask(seller, op.WITHDRAW, actor="ann", amount="1", to=sale.float.address)
    journal = seller.node.journal
    [owed] = journal.read(payouts.owed_payouts)
    await journal.write(lambda db: payouts.save_payout(db, replace(owed, id="payout:x")))
    assert "never withdrawn" in journal.read(audit).problems[0]
    await seller.crash()


TOO_LOW = {"isValid": False, "invalidReason": "amount_too_low"}


async def newest_payout(seller):
    return (await ask(seller, op.PAYOUTS)).items[0]


@trading
async def test_a_refund_that_is_refused_for_good_waits_for_the_operator(nodes, sale):
    seller, client = await sale.open(nodes, keys=REFUNDING)
    await fail_a_task(sale, before=lambda: sale.facilitator.lasting.update(verify=TOO_LOW))
    await trio.sleep(600)
    [entry] = seller.entries()
    assert "amount_too_low" in entry.known and sale.facilitator.calls["verify"] == 2
    await seller.node.provider.operator.decide_payment(seller.key(client), "refunded", "0xabc")
    assert seller.queue() == []


@trading
async def test_a_refund_that_cannot_be_sent_is_kept_only_once_nothing_is_settling(nodes, sale):
    seller, client = await sale.open(nodes, keys=REFUNDING)
    pending = {"success": False, "errorReason": "settlement_pending"}
    await fail_a_task(sale, before=lambda: sale.facilitator.lasting.update(settle=pending))
    await until(lambda: sale.payment().doubt)
    decide = seller.node.provider.operator.decide_payment
    with pytest.raises(Refused, match="may still be sent"):
        await decide(seller.key(client), "kept", None)
    sale.facilitator.lasting.update(verify=TOO_LOW)
    await trio.sleep(600)
    assert f"tallynode task payment {client.node_id} t --kept" in seller.entries()[0].commands
    await decide(seller.key(client), "kept", None)
    sale.facilitator.lasting.clear()
    await seller.restart()
    await trio.sleep(100)
    assert (seller.queue(), sale.payment().charged, sale.held()) == ([], 25, [75, 25])
    assert read_note(sale.payment().refund_note).remainder == "0"
    assert not seller.node.journal.read(audit).problems


@trading
async def test_with_no_chain_a_pending_refund_is_sent_again_unchanged(nodes, sale):
    seller, _ = await sale.open(nodes, keys=REFUNDING, rpc_url=None)
    work, outcomes = sale.facilitator.work, {}

    def recording(route, body):
        return outcomes.setdefault((route, str(body)), work(route, body))

    sale.facilitator.work = recording
    pending = {"success": False, "errorReason": "settlement_pending"}
    await fail_a_task(sale, before=lambda: sale.facilitator.lasting.update(settled=pending))
    await trio.sleep(200)
    sale.facilitator.lasting.clear()
    await seller.restart()
    await until(lambda: sale.state() == "refunded")
    assert (sale.held(), sale.facilitator.calls["verify"]) == ([100, 0], 2)


@trading
async def test_a_refused_payout_is_not_retried_and_can_be_cancelled(nodes, sale):
    seller = await open_market(nodes, sale)
    sale.facilitator.lasting["verify"] = TOO_LOW
    await ask(seller, op.WITHDRAW, actor="ann", amount="9", to=sale.float.address)
    await trio.sleep(300)
    assert sale.facilitator.calls["verify"] == 1
    with pytest.raises(Refused, match="no less than 10"):
        await ask(seller, op.WITHDRAW, actor="ann", amount="9", to=sale.float.address)
    request = op.CANCEL_PAYOUT.params(payout=(await newest_payout(seller)).id)
    with pytest.raises(Refused, match="only the market's operator"):
        await seller.node.market.perform(op.CANCEL_PAYOUT, request, Owner("local", b"ann"))
    await ask(seller, op.CANCEL_PAYOUT, payout=request.payout)
    await trio.sleep(2)
    with pytest.raises(Refused, match="already cancelled"):
        await ask(seller, op.CANCEL_PAYOUT, payout=request.payout)
    assert (await ask(seller, op.BALANCE, actor="ann")).available == "60"
    assert not seller.node.journal.read(audit).problems


@pytest.mark.parametrize("is_mined_late", [False, True])
@trading
async def test_a_cancelled_payout_returns_only_once_it_cannot_be_sent(nodes, sale, is_mined_late):
    seller = await open_market(nodes, sale)
    sale.chain.mint(ASSET, sale.payee.address, 1000)
    work, shown = sale.facilitator.work, []
    sale.facilitator.work = lambda route, body: shown.append(body) or work(route, body)
    sale.facilitator.lasting["settle"] = 500
    await ask(seller, op.WITHDRAW, actor="ann", amount="40", to=sale.float.address)
    await until(lambda: sale.facilitator.calls["settle"])
    await ask(seller, op.CANCEL_PAYOUT, payout=(await newest_payout(seller)).id)
    await seller.restart()
    await trio.sleep(100)
    assert (await newest_payout(seller)).state == "cancelling"
    if is_mined_late:
        work("settle", next(filter(None, shown)))
    await trio.sleep(30)
    state, balance = ("sent", "20") if is_mined_late else ("cancelled", "60")
    assert (await newest_payout(seller)).state == state
    assert (await ask(seller, op.BALANCE, actor="ann")).available == balance
    assert not seller.node.journal.read(audit).problems


@trading
async def test_a_search_for_a_payout_goes_on_from_its_stored_cursor(nodes, sale):
    seller = await open_market(nodes, sale)
    sale.chain.mint(ASSET, sale.payee.address, 1000)
    sale.facilitator.lasting["settled"] = "hang"
    search, starts = sale.chain.search, []

    async def in_steps(asset, authorization, since, cursor):
        starts.append(cursor.next_block)
        if len(starts) > 1:
            return await search(asset, authorization, since, cursor)
        cursor.next_block += 400
        raise SearchUnfinished("the search goes on")

    sale.chain.search = in_steps
    await ask(seller, op.WITHDRAW, actor="ann", amount="40", to=sale.float.address)
    await until(lambda: sale.chain.uses)
    await seller.crash()
    await trio.sleep(1000)
    await seller.start()
    await trio.sleep(1)
    await seller.restart()
    await trio.sleep(1)
    [sent] = sale.chain.uses.values()
    assert sent.block - 1 <= starts[0] <= sent.block and starts[1:] == [starts[0] + 400]
    assert (await newest_payout(seller)).transaction == sent.transaction
