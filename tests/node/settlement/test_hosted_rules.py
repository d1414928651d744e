"""What hosted facilitators do in ordinary operation, on the mock clock."""

import json

import pytest
import trio

from tallynode.node.admin.views import task_view
from tallynode.node.chain.http import HttpReply
from tallynode.node.chain.reader import ChainUnavailable
from tallynode.node.settlement.x402.readiness import PROBE_EVERY_SECS
from tallynode.wire.payments import quote
from tallynode.wire.payments.pay import InProgress, Served
from tallynode.wire.rpc.frames import BACKPRESSURE
from tests.support.chain import ASSET, NETWORK
from tests.support.trading import brief, trading, until

HASH = "0x" + "ab" * 32
PENDING = {"success": False, "errorReason": "settlement_pending", "transaction": HASH}
DUPLICATE = HttpReply(409, b'{"success": false, "errorReason": "duplicate_settlement"}')
SUCCESS = {"success": True, "transaction": HASH, "network": NETWORK}
NO_BILLING = HttpReply(402, b'{"errorType": "payment_method_required"}')


async def refuses_quotes(client):
    reservation = await client.prepare(brief(task_id="next"))
    return (await client.call(quote.SERVICE, client.quote_call(reservation))).status == BACKPRESSURE


@trading
async def test_a_pending_settlement_is_repeated_and_not_verified_again(nodes, sale):
    seller, client = await sale.open(nodes, rpc_url=None)
    sale.facilitator.faults["settled"] = [PENDING]
    sale.facilitator.faults["settle"] = [None, *[DUPLICATE] * 5, SUCCESS]
    assert await client.pay(*await sale.order()) == InProgress()
    await seller.restart()
    assert task_view(seller.config, seller.task(client)).transaction == HASH
    await until(lambda: sale.state() == "settled")
    assert (sale.facilitator.calls["verify"], sale.held()) == (1, [75, 25])


@trading
async def test_a_settlement_may_take_100_seconds(nodes, sale):
    _, client = await sale.open(nodes, rpc_url=None)
    answer = sale.facilitator.request

    async def slow(method, url, *, timeout, **request):
        with trio.fail_after(timeout):
            await trio.sleep(105 if url.endswith("/settle") else 0)
        return await answer(method, url, timeout=timeout, **request)

    nodes.cluster.facilitator.request = slow
    await sale.seller.restart()
    await client.pay(*await sale.order())
    await until(lambda: sale.state() == "settled", 110)
    assert sale.facilitator.calls["settle"] == 1


@trading
async def test_a_lost_reply_for_a_random_nonce_is_asked_for_again(nodes, sale):
    _, client = await sale.open(nodes)
    work, outcomes = sale.facilitator.work, {}
    sale.facilitator.work = lambda route, body: outcomes.setdefault(route, work(route, body))
    sale.facilitator.faults["settled"] = ["drop"]
    assert isinstance(await client.pay(*await sale.order(nonce="0x" + "77" * 32)), Served)


@trading
async def test_a_journaled_hash_needs_no_search_after_a_restart(nodes, sale):
    seller, client = await sale.open(nodes, confirmations="safe")

    async def no_logs(*arguments):
        raise ChainUnavailable("the RPC server answered eth_getLogs with HTTP 403")

    sale.chain.search = no_logs
    await trio.sleep(300)
    assert await client.pay(*await sale.order()) == InProgress()
    await seller.restart()
    await trio.sleep(150)
    assert (sale.state(), seller.queue()) == ("settling", [])
    assert sale.payment().doubt == "the transfer waits until its block is safe"
    await until(lambda: sale.state() == "settled", 60)


@pytest.mark.parametrize(
    ("fault", "cause"), [(NO_BILLING, "payment_method_required"), (403, "403")]
)
@trading
async def test_a_fault_of_our_account_stops_quotes_until_it_is_mended(nodes, sale, fault, cause):
    seller, client = await sale.open(nodes)
    sale.facilitator.lasting["settle"] = fault
    await client.pay(*await sale.order())
    for _ in range(4):  # This outlasts the payment, after which only probes ask the facilitator.
        assert await refuses_quotes(client)
        assert cause in seller.node.provider.facilitator_error
        await trio.sleep(200)
    assert sale.state() is None
    sale.facilitator.lasting.clear()
    await trio.sleep(PROBE_EVERY_SECS)
    assert not await refuses_quotes(client)
    assert (seller.node.provider.facilitator_error, sale.held()) == (None, [100, 0])


@trading
async def test_refused_credentials_do_not_prevent_a_start(nodes, sale):
    seller, client = await sale.open(nodes)
    sale.facilitator.lasting["supported"] = 403
    await seller.restart()
    assert await refuses_quotes(client)
    assert "refuses our credentials (403" in seller.node.provider.facilitator_error
    await client.run(brief("free", task_id="free"))


@pytest.mark.parametrize(
    "reason",
    [
        "invalid_exact_evm_failed_to_check_nonce",
        "invalid_exact_evm_failed_to_get_balance",
        "invalid_exact_evm_failed_to_check_deployment",
        "invalid_exact_evm_failed_to_verify_signature",
        "invalid_exact_evm_transaction_simulation_failed",
        "unknown_error",
    ],
)
@trading
async def test_a_passing_fault_of_verify_is_retried(nodes, sale, reason):
    _, client = await sale.open(nodes)
    refusal = json.dumps({"isValid": False, "invalidReason": reason}).encode()
    sale.facilitator.faults["verify"] = [HttpReply(400, refusal)]
    assert isinstance(await client.pay(*await sale.order()), Served)


@pytest.mark.parametrize("same_nonce", [False, True])
@trading
async def test_a_bad_payment_that_is_being_verified_does_not_refuse_the_good_one(
    nodes, sale, same_nonce
):
    _, client = await sale.open(nodes)
    signed, good = await sale.order()
    # In both cases the signature is not that of the payer whom the authorization names.
    bad = good.replace(b'"validAfter":"', b'"validAfter":"1')
    if not same_nonce:
        bad = await sale.sign(signed, payer=sale.float.address)
    sale.facilitator.faults["verify"] = [500]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.pay, signed, bad)
        await until(sale.payment)
        assert await client.pay(signed, good) == InProgress()
    assert isinstance(await client.pay(signed, good), Served)
    assert sale.chain.held(ASSET, sale.payee.address) == 25
