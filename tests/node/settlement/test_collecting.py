"""Selling for a real token, with a facilitator and a chain in memory that fail."""

import base64
import json
import sqlite3
from contextlib import closing

import pytest
import trio
from attrs import evolve

from tallynode.config.errors import ConfigError
from tallynode.config.model import FacilitatorSettings
from tallynode.node.chain.http import HttpReply
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tallynode.wire.json_codec import encode
from tallynode.wire.payments import exact, pay, quote
from tallynode.wire.payments.pay import InProgress, PaymentRejected, Served
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import Payload, read_requirements
from tallynode.wire.rpc.frames import BACKPRESSURE
from tests.support import settling
from tests.support.chain import ASSET, NETWORK
from tests.support.trading import ACCEPTED, TTL, brief, paid, trading, until

FAILURE = {"success": False, "errorReason": "settlement_pending", "transaction": "0xab"}
FOREIGN = "0x" + "77" * 32
OTHER = "0x" + "12" * 20


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        *(
            ("verify", fault)
            for fault in (500, 429, "hang", HttpReply(200, b"<html>"), HttpReply(400, b"{}"))
        ),
        ("verify", {"isValid": False, "invalidReason": "unexpected_verify_error"}),
        *(("settle", fault) for fault in (503, 429, "hang", "lie", FAILURE)),
        *(("settled", fault) for fault in (502, 404, "hang", "drop", "lie", FAILURE)),
    ],
)
@trading
async def test_whatever_the_facilitator_does_the_sale_is_paid_once(nodes, sale, step, fault):
    _, client = await sale.open(nodes)
    sale.facilitator.faults[step] = [fault]
    signed, payload = await sale.order()
    assert isinstance(await client.pay(signed, payload), Served | InProgress)
    await until(lambda: sale.state() == "settled")
    [moved] = sale.chain.uses.values()
    assert (await client.pay(signed, payload)).transaction == moved.transaction
    assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    assert sale.held() == [75, 25]
    assert sale.facilitator.calls["settle"] == (2 if step == "settle" else 1)


@pytest.mark.parametrize("fault", ["lie", FAILURE, 500])
@trading
async def test_what_never_moves_is_released_by_the_chain_and_troubles_nobody(nodes, sale, fault):
    seller, client = await sale.open(nodes)
    sale.facilitator.lasting["settle"] = fault
    signed, payload = await sale.order()
    assert await client.pay(signed, payload) == InProgress()
    assert (await client.submit(brief(), client.proof(signed))).reason == "not_settled"
    await trio.sleep(TTL - 30)
    assert (sale.state(), seller.queue()) == ("settling", [])
    await until(lambda: sale.state() is None or seller.queue(), 200)
    assert (sale.state(), sale.held(), seller.runs()) == (None, [100, 0], {})


@trading
async def test_a_refused_settle_that_is_mined_late_still_pays(nodes, sale):
    seller, client = await sale.open(nodes)
    sale.facilitator.lasting["settle"] = FAILURE
    signed, payload = await sale.order()
    await client.pay(signed, payload)
    await seller.restart()
    sale.facilitator.lasting["verify"] = {"isValid": False, "invalidReason": "insufficient_funds"}
    await trio.sleep(100)
    transaction = sale.chain.settle(payload)
    await until(lambda: sale.state() == "settled")
    assert sale.payment().transaction == transaction


@pytest.mark.parametrize("status", [200, 400])
@trading
async def test_what_verify_refuses_is_never_sent_for_settling(nodes, sale, status):
    _, client = await sale.open(nodes)
    refusal = {"isValid": False, "invalidReason": "insufficient_funds"}
    sale.facilitator.faults["verify"] = [HttpReply(status, json.dumps(refusal).encode())]
    signed, payload = await sale.order()
    verdict = await client.pay(signed, payload)
    assert verdict == PaymentRejected("facilitator verify rejected: insufficient_funds")
    assert (sale.state(), sale.facilitator.calls["settle"]) == (None, 0)
    assert isinstance(await client.pay(signed, payload), Served)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"value": 24}, "another amount"),
        ({"value": 26}, "another amount"),
        ({"payee": OTHER}, "another payee"),
        ({"valid_before": 1}, exact.EXPIRED),
        ({"valid_before": 2**256 - 1}, "must end within"),
    ],
)
@trading
async def test_we_check_the_authorization_before_anyone_sees_it(nodes, sale, changes, why):
    _, client = await sale.open(nodes)
    assert why in (await client.pay(*await sale.order(**changes))).reason
    assert sale.facilitator.calls.keys() == {"supported"}


@trading
async def test_payloads_of_another_shape_are_rejected(nodes, sale):
    _, client = await sale.open(nodes)
    signed, payload = await sale.order()
    for change in ({"permit2Authorization": {}}, {"authorization": None}):
        document = json.loads(payload)
        document["payload"] |= change
        assert isinstance(await client.pay(signed, encode(document)), PaymentRejected)
    assert sale.facilitator.calls.keys() == {"supported"}


@trading
async def test_a_nonce_spent_on_something_else_does_not_pay(nodes, sale):
    seller, client = await sale.open(nodes)
    signed, payload = await sale.order("elsewhere")
    sale.chain.settle(await sale.sign(signed, payee=OTHER))
    assert "on something else" in (await client.pay(signed, payload)).reason

    signed, payload = await sale.order()
    sale.chain.settle(await sale.sign(signed, value=1))
    assert await client.pay(signed, payload) == InProgress()
    [entry] = seller.entries()
    assert "paid 0.000001 USDC" in entry.known and entry.price == "0.000025 USDC"


@trading
async def test_a_nonce_that_names_no_quote_pays_only_on_the_facilitators_word_too(nodes, sale):
    seller, client = await sale.open(nodes)
    signed, payload = await sale.order("old", nonce=FOREIGN)
    sale.chain.settle(payload)
    assert "used before" in (await client.pay(signed, payload)).reason

    assert isinstance(await client.pay(*await sale.order("new", nonce="0x" + "78" * 32)), Served)

    sale.facilitator.faults["settled"] = [FAILURE]  # As when another seller got there first.
    assert await client.pay(*await sale.order(nonce="0x" + "79" * 32)) == InProgress()
    assert "is not derived from this quote" in seller.entries()[0].known


@trading
async def test_work_waits_for_confirmations_and_outlasts_a_reorg(nodes, sale):
    seller, client = await sale.open(nodes, confirmations=20)
    signed, payload = await sale.order()
    assert await client.pay(signed, payload) == InProgress()
    [first] = sale.chain.uses.values()
    sale.chain.reorg(first.transaction)
    await until(lambda: sale.state() == "settled")
    [second] = sale.chain.uses.values()
    assert sale.payment().transaction == second.transaction != first.transaction
    assert sale.chain.head.number - second.block + 1 in (20, 21)
    assert (sale.held(), seller.queue()) == ([75, 25], [])


@trading
async def test_nothing_is_settled_or_released_while_the_chain_cannot_be_read(nodes, sale):
    seller, client = await sale.open(nodes)
    sale.chain.down = True
    assert await client.pay(*await sale.order()) == InProgress()
    await trio.sleep(TTL + 100)
    assert "the chain cannot be read" in seller.entries()[0].known
    assert sale.facilitator.calls["settle"] == 0
    sale.chain.down = False
    await until(lambda: sale.state() is None)


@pytest.mark.parametrize("step", ["settle", "settled"])
@trading
async def test_with_no_chain_a_lost_reply_is_the_operators_to_decide(nodes, sale, step):
    seller, client = await sale.open(nodes, rpc_url=None)
    sale.facilitator.lasting[step] = 502
    signed, payload = await sale.order()
    assert await client.pay(signed, payload) == InProgress()
    await trio.sleep(30)
    assert f"tallynode task payment {client.node_id} t --not-paid" in seller.entries()[0].commands
    key, decide = seller.key(client), seller.node.provider.operator.decide_payment
    with pytest.raises(Refused, match="can still be used"):
        await decide(key, "not_paid", None)
    if step == "settled":
        await decide(key, "paid", "0xabc")
        assert (await client.pay(signed, payload)).transaction == "0xabc"
        assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    else:
        await trio.sleep(TTL + 100)
        assert seller.queue() == ["settling"]
        await decide(key, "not_paid", None)
    with pytest.raises(Refused, match="for a payment that is settling"):
        await decide(key, "paid", "0xabc")
    assert seller.queue() == []


@pytest.mark.parametrize("claim", [{"network": "eip155:1"}, {"amount": "24"}, {"transaction": ""}])
@trading
async def test_with_no_chain_a_success_must_at_least_be_this_payments(nodes, sale, claim):
    _, client = await sale.open(nodes, rpc_url=None)
    success = {"success": True, "transaction": "0xab", "network": NETWORK}
    sale.facilitator.lasting["settle"] = success | claim
    assert await client.pay(*await sale.order()) == InProgress()


@trading
async def test_a_backup_cannot_know_that_a_payment_was_never_sent(nodes, sale):
    seller, client = await sale.open(nodes, rpc_url=None)
    sale.facilitator.lasting["verify"] = 500
    signed, payload = await sale.order()
    await client.pay(signed, payload)
    await nodes.restore(seller)
    sale.chain.settle(payload)  # As the daemon did, after the backup was made.
    sale.facilitator.lasting.clear()
    await seller.node.provider.operator.resolve(seller.key(client), State("failed", error="lost"))
    await trio.sleep(5)
    assert seller.queue() == ["settling"]


@trading
async def test_any_of_several_prices_pays_and_a_transaction_pays_once(nodes, sale):
    other = settling.price(7, "SolanaPayee", settling.SOLANA)
    seller, client = await sale.open(nodes, prices=(other,))

    async def pay_on_solana(task_id, transaction):
        reservation = await client.prepare(brief(task_id=task_id))
        template = read_terms(reservation.pricing_terms).accepts[1]
        signed = await client.quote(reservation, template=template)
        inner = {"transaction": base64.b64encode(transaction).decode()}
        return signed, await client.pay(
            signed, encode(Payload(2, read_requirements(template), inner))
        )

    signed, _ = await pay_on_solana("t", b"one")
    assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    assert seller.task(client).price.units == 7
    assert (await pay_on_solana("same", b"one"))[1] == PaymentRejected(pay.PAYLOAD_CONSUMED)
    assert "already paid" in (await pay_on_solana("respelled", b"one more"))[1].reason
    assert isinstance(await client.pay(*await sale.order("respelled")), Served)

    await seller.crash()
    with closing(sqlite3.connect(seller.directory / "journal.db")) as db:
        with pytest.raises(sqlite3.IntegrityError, match="only once its price is settled"):
            db.execute("INSERT INTO launch SELECT id, 0 FROM admission WHERE task_id = 'same'")
        db.execute("INSERT INTO launch SELECT id, 0 FROM admission WHERE task_id = 'respelled'")


@trading
async def test_a_facilitator_that_is_down_stops_only_new_quotes(nodes, sale):
    seller, client = await sale.open(nodes)
    signed, payload = await sale.order()
    await client.pay(signed, payload)
    sale.facilitator.lasting = dict.fromkeys(("supported", "verify", "settle"), "drop")
    await seller.restart()
    reservation = await client.prepare(brief(task_id="next"))
    refusal = await client.call(quote.SERVICE, client.quote_call(reservation))
    assert (refusal.status, refusal.body) == (
        BACKPRESSURE,
        b"the facilitator is unavailable; try again",
    )
    assert await client.submit(brief(), client.proof(signed)) == ACCEPTED
    await client.run(brief("free", task_id="free"))
    sale.facilitator.lasting = {}
    await trio.sleep(1.1)
    assert isinstance(await client.quote(reservation), bytes)
    assert seller.node.provider.facilitator_error is None


@trading
async def test_retry_after_is_obeyed(nodes, sale):
    _, client = await sale.open(nodes)
    sale.facilitator.faults["settle"] = [HttpReply(429, b"", "40")]
    await client.pay(*await sale.order())
    await trio.sleep(20)
    assert sale.facilitator.calls["settle"] == 1
    await until(lambda: sale.state() == "settled", 10)


@trading
async def test_what_the_facilitator_cannot_settle_is_a_mistake_in_the_config(nodes, sale):
    seller, _ = await sale.open(nodes, prices=(settling.price(7, "p", settling.SOLANA),))
    check, (base, solana) = seller.node.provider.check_settlement, sale.facilitator.kinds
    for kinds, why in (
        ([solana], "does not settle"),
        ([base | {"scheme": "upto"}, solana], "does not settle"),
        ([base | {"x402Version": 1}, solana], "does not settle"),
        ([base, solana | {"extra": {"feePayer": "Fee"}}], "feePayer = 'Fee'"),
    ):
        sale.facilitator.kinds = kinds
        with pytest.raises(ConfigError, match=why):
            await check(seller.config)
    sale.facilitator.kinds = [base | {"network": "eip155:*"}, solana]
    await check(seller.config)
    sale.facilitator.lasting["supported"] = 401
    with pytest.raises(ConfigError, match="credentials"):  # A reload keeps what works.
        await check(evolve(seller.config, facilitator=FacilitatorSettings("https://new.invalid")))


@trading
async def test_an_offer_made_under_mock_cannot_be_paid_once_money_is_real(nodes, sale):
    seller, client = await sale.open(nodes)
    real = seller.config
    seller.configure(settlement="mock", facilitator=None, services=(paid(),))
    reservation = await client.prepare(brief())
    signed = await client.quote(reservation)
    seller.node.reconfigure(real)
    assert "no longer takes" in await client.quote(reservation)
    assert "no longer takes" in (await client.pay(signed)).reason


@trading
async def test_a_real_payment_never_falls_back_to_mock(nodes, sale):
    seller, client = await sale.open(nodes)
    sale.facilitator.lasting["settle"] = 500
    await client.pay(*await sale.order())
    seller.configure(**dict.fromkeys(("facilitator", "wallet")), settlement="mock", services=())
    await seller.restart()
    await trio.sleep(5)
    assert (seller.queue(), seller.settler.charges) == (["settling"], [])
    assert sale.chain.held(ASSET, sale.payee.address) == 0
