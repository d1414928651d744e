"""Paying with tokens on the mock clock: what is signed, and what the chain decides."""

from functools import partial
from itertools import count

import pytest
import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.config.model import SpendLimit
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import OrderPhase
from tallynode.journal.values import SECOND, Money
from tallynode.node.chain.wallet import CannotSign, KeySigner
from tallynode.node.requester.events import Resolve
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.json_codec import decode, encode
from tallynode.wire.payments import evm, pay, refund
from tallynode.wire.payments.terms import write_terms
from tallynode.wire.payments.x402 import Requirements
from tallynode.wire.rpc.frames import OK
from tests.support import settling
from tests.support.chain import ASSET, NETWORK, TOKEN, Wallet
from tests.support.memory_chain import MemoryChain, opened
from tests.support.trading import (
    PRICE,
    SILENCE,
    ScriptedProvider,
    denial,
    paid,
    together,
    trading,
    until,
    verdict,
)

PAYER, PAYEE, STRANGER = map(Wallet.named, ("buyer", "seller", "stranger"))
LIMIT = SpendLimit(NETWORK, ASSET, max_per_task=50, max_per_day=1000)
TERMS = Requirements("exact", NETWORK, "25", ASSET, PAYEE.address, 60, dict(settling.USDC.extra))
SEPOLIA = settling.KNOWN.find("eip155:84532", "0x036CbD53842c5426634e7929541eC2318f3dCF7e")
ON_SEPOLIA = replace(TERMS, network=SEPOLIA.network, asset=SEPOLIA.asset)
REJECTED = verdict(pay.PaymentRejected("no"))
DOUBTS = {
    "rejected": REJECTED,
    "silence": SILENCE,
    "failure": verdict(pay.PaymentFailure(True, "timeout")),
    "in progress": verdict(pay.InProgress()),
}
each_doubt = pytest.mark.parametrize("answer", DOUBTS.values(), ids=DOUBTS)


def settings(wallet, **asset):
    return settling.settings(wallet, **asset) | {"facilitator": None}


class TokenPurchase:
    """A buyer with 100, and a scripted provider that settles only when the test does."""

    def __init__(self, monkeypatch):
        self.signed, self.signing = [], partial(trio.sleep, 0.01)
        sign = KeySigner.sign

        async def watched(signer, token, authorization):
            if signer.address == PAYER.address:
                await self.signing()
                self.signed.append(authorization)
            return await sign(signer, token, authorization)

        monkeypatch.setattr(KeySigner, "sign", watched)

    async def open(self, nodes, *prices, spend=(LIMIT,), **asset):
        self.chain = nodes.cluster.chain = MemoryChain(TOKEN)
        self.chain.mint(ASSET, PAYER.address, 100)
        self.provider = provider = await nodes.start(ScriptedProvider)
        provider.billing = {"network": NETWORK, "asset": ASSET, "transaction": "0xbilled"}
        self.offer(*prices or [TERMS])
        self.buyer = await nodes.buyer(provider, spend=spend, **settings(PAYER, **asset))
        return provider, self.buyer

    def offer(self, *prices):
        provider = self.provider
        terms = write_terms(
            provider.identity.entity_id, provider.capability, tuple(map(encode, prices))
        )
        provider.offer = replace(provider.offer, pricing_terms=terms)

    async def buy(self, task_id="t", cap=None):
        wanted, requester = Brief(task_id, "hi", service="paid"), self.buyer.node.requester
        return await requester.buy(self.provider.node_id, wanted, wait=True, max_price=cap)

    def order(self, task_id="t"):
        return self.buyer.order(self.provider, task_id)

    def sent(self):
        return {
            decode(request.body, pay.PayCall).payload_b64
            for request in self.provider.requests["pay"]
        }

    def spent(self):
        return self.buyer.spent(NETWORK, ASSET)

    async def send_back(self, task_id="t", **changes):
        nonce = evm.refund_nonce(self.order(task_id).quoted.quote_id)
        authorization = evm.Authorization(PAYEE.address, PAYER.address, PRICE, 0, 2**40, nonce)
        authorization = evolve(authorization, **changes)
        self.chain.mint(ASSET, PAYEE.address, authorization.value)
        return self.chain.execute(
            ASSET, authorization, await KeySigner(PAYEE.key).sign(TOKEN, authorization)
        )

    async def note(self, transaction, task_id="t"):
        provider, buyer = self.provider, self.buyer
        note = refund.RefundNote(
            "tally.refund.note@1",
            *(host.identity.entity_id.hex() for host in (provider, buyer)),
            *(self.order(task_id).quoted.quote_id, None, NETWORK, ASSET, str(PRICE)),
            *(transaction, provider.now_ns()),
        )
        delivery = refund.NoteDelivery(task_id, refund.write_note(note, provider.identity))
        body = refund.write_delivery(delivery)
        assert (await provider.mesh.call(buyer.node_id, refund.SERVICE, body)).status == OK


@pytest.fixture
def purchase(monkeypatch):
    return TokenPurchase(monkeypatch)


@trading
async def test_only_the_purchase_signs_and_it_signs_the_offered_terms(nodes, purchase):
    provider, buyer = await purchase.open(nodes)
    provider.quoting = {"expires_at_ns": buyer.now_ns() + 86400 * SECOND}
    quoted = (await buyer.prepare(provider)).quoted
    assert (quoted.payload, purchase.signed) == (b"", [])
    await together(*[partial(buyer.step, "purchase", provider)] * 3)
    now, nonce = buyer.now_ns() // SECOND, evm.payment_nonce(quoted.quote_id, PAYER.address)
    (authorization,) = purchase.signed
    assert (authorization.payer, authorization.payee, authorization.value, authorization.nonce) == (
        PAYER.address,
        PAYEE.address,
        25,
        nonce,
    )
    assert (
        authorization.valid_after < now - 50 and now + 55 < authorization.valid_before <= now + 60
    )
    assert purchase.sent() == {purchase.order().quoted.payload}
    purchase.chain.settle(*purchase.sent())
    assert purchase.order().history[-1][1] == "paid 0.000025 USDC"
    assert opened(*purchase.sent())[2].hex() not in repr(purchase.order())


@pytest.mark.parametrize(
    ("terms", "spend", "reason", "cause"),
    [
        (TERMS, (), "spend_limit", "no [[spend]] entry"),
        (ON_SEPOLIA, (LIMIT,), "spend_limit", "no [[spend]] entry"),
        (replace(TERMS, amount="51"), (LIMIT,), "spend_limit", "max_per_task (0.00005 USDC)"),
        (TERMS, (evolve(LIMIT, approve_above=1),), "needs_approval", "0.000025 USDC"),
        (replace(TERMS, scheme="upto"), (LIMIT,), "unpayable", "'upto'"),
        (replace(TERMS, scheme="mock"), (LIMIT,), "unpayable", "'mock'"),
        (replace(TERMS, asset=STRANGER.address), (LIMIT,), "unpayable", "[[assets]]"),
        (replace(TERMS, pay_to="seller"), (LIMIT,), "unpayable", "not an address"),
        (replace(TERMS, extra={"name": "USD Coin"}), (LIMIT,), "unpayable", "eip712_name"),
        (replace(TERMS, extra={"decimals": 18}), (LIMIT,), "unpayable", "decimals"),
        (replace(TERMS, extra={"assetTransferMethod": "permit2"}), (LIMIT,), "unpayable", "3009"),
        (
            replace(TERMS, amount="101"),
            (evolve(LIMIT, max_per_task=999),),
            "insufficient_funds",
            "",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@trading
async def test_what_may_not_be_paid_is_not_signed(nodes, purchase, terms, spend, reason, cause):
    provider, buyer = await purchase.open(nodes, terms, spend=spend)
    refusal = (await purchase.buy()).refusal
    assert refusal.reason == reason and cause in refusal.message
    if (await buyer.prepare(provider, task_id="by steps")).quoted:
        await buyer.step("purchase", provider, task_id="by steps")
    assert (purchase.signed, purchase.sent(), purchase.spent(), buyer.queue()) == ([], set(), 0, [])


@pytest.mark.parametrize(
    "change", [{"amount": "26"}, {"pay_to": STRANGER.address}, {"asset": SEPOLIA.asset}], ids=str
)
@trading
async def test_a_quote_that_differs_from_the_offer_is_not_signed(nodes, purchase, change):
    provider, _ = await purchase.open(nodes)
    provider.quoting = {"requirements": encode(replace(TERMS, **change))}
    assert ((await purchase.buy()).refusal.reason, purchase.signed) == ("bad_quote", [])


@trading
async def test_of_several_prices_the_first_spend_entry_that_allows_one_is_paid(nodes, purchase):
    other = SpendLimit(SEPOLIA.network, SEPOLIA.asset, 50, 1000)
    solana = replace(TERMS, network=settling.SOLANA.network, asset=settling.SOLANA.asset)
    prices = solana, replace(ON_SEPOLIA, amount="20"), replace(TERMS, amount="30"), TERMS
    await purchase.open(nodes, *prices, spend=(evolve(LIMIT, max_per_day=60), other))
    caps = None, "0.00002 usdc", "25", None
    bought = [(await purchase.buy(f"t{n}", cap)).quoted.price for n, cap in enumerate(caps)]
    base, sepolia = Money(NETWORK, ASSET, "25"), Money(SEPOLIA.network, SEPOLIA.asset, "20")
    assert bought == [base, sepolia, base, sepolia]
    for cap, cause in (
        ("0.000019 USDC", "over the cap of 0.000019 USDC"),
        ("5 DAI", "is in DAI"),
        ("0.0000251 USDC", "finer than"),
    ):
        assert cause in (await purchase.buy("capped", cap)).refusal.message


@trading
async def test_racing_purchases_sign_only_what_fits_however_the_asset_is_spelled(nodes, purchase):
    _, buyer = await purchase.open(nodes, spend=(evolve(LIMIT, max_per_day=99),))
    await purchase.buy()
    purchase.offer(replace(TERMS, asset=ASSET.lower(), pay_to=PAYEE.address.lower()))
    await together(*(partial(purchase.buy, f"t{n}") for n in range(6)))
    assert (len(purchase.signed), len(purchase.sent()), purchase.spent()) == (3, 3, 75)
    buyer.configure(spend=(evolve(LIMIT, max_per_provider_per_day=99),))
    assert "max_per_provider_per_day" in (await purchase.buy("more")).refusal.message


@trading
async def test_a_signature_that_cannot_be_stored_never_leaves(nodes, purchase):
    provider, buyer = await purchase.open(nodes, rpc_url=None)

    async def fill_the_disk():
        buyer.disk = "full"

    purchase.signing = fill_the_disk
    with pytest.raises(JournalUnavailable):
        await buyer.pay_for(provider)
    buyer.disk = "sound"
    await trio.sleep(30)
    assert (len(purchase.signed), purchase.sent(), purchase.spent()) == (1, set(), 0)
    assert (purchase.order().phase, buyer.queue()) == (OrderPhase.REFUSED, [])


@trading
async def test_a_signer_that_fails_or_outlasts_the_quote_costs_nothing(nodes, purchase):
    await purchase.open(nodes)

    async def refuse():
        raise CannotSign("the signer refused")

    for purchase.signing, cause in ((refuse, "refused"), (partial(trio.sleep, 55), "too long")):
        refusal = (await purchase.buy()).refusal
        assert (refusal.reason, purchase.sent(), purchase.spent()) == ("cannot_sign", set(), 0)
        assert cause in refusal.message


@each_doubt
@trading
async def test_an_order_continues_when_the_chain_shows_its_payment(nodes, purchase, answer):
    provider, buyer = await purchase.open(nodes, confirmations=5)
    provider.script["pay"] = answer
    nodes.cluster.nursery.start_soon(purchase.buy)
    await until(purchase.sent)
    await trio.sleep(21)
    transaction = purchase.chain.settle(*purchase.sent())
    purchase.chain.halted_at = purchase.chain.head.number + 3
    await trio.sleep(80)
    assert (provider.requests["submit"], buyer.queue()) == ([], [])  # It is only four deep.
    purchase.chain.halted_at = None
    await until(lambda: purchase.order().phase is OrderPhase.FINISHED)
    assert (purchase.order().transaction, purchase.spent(), len(purchase.signed)) == (
        transaction,
        PRICE,
        1,
    )


@each_doubt
@pytest.mark.parametrize("by_steps", [False, True])
@trading
async def test_a_payment_that_expired_unused_is_released(nodes, purchase, answer, by_steps):
    provider, buyer = await purchase.open(nodes)
    provider.script["pay"] = answer
    nodes.cluster.nursery.start_soon(partial(buyer.pay_for, provider) if by_steps else purchase.buy)
    await until(purchase.sent)
    await trio.sleep(25)
    while purchase.chain.head.time < purchase.signed[0].valid_before:
        assert (purchase.spent(), buyer.queue()) == (PRICE, [])
        await trio.sleep(0.5)
    await until(lambda: purchase.order().phase is OrderPhase.REFUSED, 40)
    assert (purchase.order().refusal.reason, purchase.spent(), buyer.queue()) == ("not_paid", 0, [])

    del provider.script["pay"]
    assert (await purchase.buy()).phase is OrderPhase.FINISHED
    assert (
        len({authorization.nonce for authorization in purchase.signed}) == 2
        and purchase.spent() == PRICE
    )


@pytest.mark.parametrize("trouble", ["down", "halted", "unnamed"])
@pytest.mark.parametrize("was_paid", [False, True])
@trading
async def test_only_what_the_chain_cannot_tell_reaches_the_operator(
    nodes, purchase, trouble, was_paid
):
    provider, buyer = await purchase.open(
        nodes, **({"rpc_url": None} if trouble == "unnamed" else {})
    )
    provider.script["pay"] = REJECTED
    purchase.chain.down, purchase.chain.halted_at = (
        trouble == "down",
        0 if trouble == "halted" else None,
    )
    assert (await purchase.buy()).phase is OrderPhase.AMBIGUOUS
    if was_paid:
        purchase.chain.halted_at = 1
        purchase.chain.settle(*purchase.sent())
        purchase.chain.halted_at = 0
    await buyer.restart()
    await trio.sleep(30)
    assert (buyer.queue(), purchase.spent()) == (["funds_ambiguous"], PRICE)

    purchase.chain.down, purchase.chain.halted_at = False, None
    buyer.configure(**settings(PAYER))
    await trio.sleep(60)
    expected = (OrderPhase.FINISHED, PRICE) if was_paid else (OrderPhase.REFUSED, 0)
    assert (purchase.order().phase, purchase.spent(), buyer.queue()) == (*expected, [])


@trading
async def test_a_provider_that_bills_late_is_asked_for_its_receipt(nodes, purchase):
    provider, _ = await purchase.open(nodes)
    provider.script = {"pay": DOUBTS["in progress"], "submit": denial("not_settled")}
    nodes.cluster.nursery.start_soon(purchase.buy)
    await until(purchase.sent)
    transaction = purchase.chain.settle(*purchase.sent())
    await until(lambda: purchase.order().phase is OrderPhase.PAID)
    provider.script.clear()
    await until(lambda: purchase.order().phase is OrderPhase.FINISHED)
    assert purchase.order().billing_event and purchase.order().transaction == transaction


@trading
async def test_a_refund_frees_the_spend_once_it_is_deep_enough(nodes, purchase):
    _, buyer = await purchase.open(nodes, confirmations=3)
    await purchase.buy()
    transaction = await purchase.send_back()
    purchase.chain.halted_at = purchase.chain.head.number + 1
    await purchase.note(transaction)
    await buyer.restart()
    await trio.sleep(60)
    assert (purchase.order().phase, purchase.spent(), buyer.queue()) == (
        OrderPhase.FINISHED,
        PRICE,
        [],
    )
    purchase.chain.halted_at = None
    await until(lambda: purchase.order().phase is OrderPhase.REFUNDED)
    assert (purchase.spent(), buyer.queue()) == (0, [])


@pytest.mark.parametrize("lie", ["absent", "short", "elsewhere", "another's", "no rpc_url"])
@trading
async def test_a_refund_note_that_the_chain_does_not_confirm_frees_nothing(nodes, purchase, lie):
    provider, buyer = await purchase.open(nodes, **({"rpc_url": None} if " " in lie else {}))
    for task_id in ("t", "other"):
        await purchase.buy(task_id)
    changes = {"short": {"value": PRICE - 1}, "elsewhere": {"payee": STRANGER.address}}
    transaction = await purchase.send_back(
        "other" if lie == "another's" else "t", **changes.get(lie, {})
    )
    await purchase.note("0x" + "5e" * 32 if lie == "absent" else transaction)
    if lie == "another's":
        await purchase.note(transaction, "other")
    await trio.sleep(100)
    held = PRICE if lie == "another's" else 2 * PRICE
    assert (buyer.queue(), purchase.spent()) == (["refund_unconfirmed"], held)
    assert (await purchase.buy()).phase is OrderPhase.FINISHED
    order = await buyer.step("resolve", provider, Resolve("closed", "asked them"))
    assert (order.phase, buyer.queue(), purchase.spent()) == (OrderPhase.FINISHED, [], held)


@pytest.mark.parametrize("pause", [0, 65])
@trading
async def test_a_crash_at_any_write_pays_a_real_seller_exactly_once(nodes, pause):
    chain = nodes.cluster.chain = MemoryChain(TOKEN)
    nodes.cluster.facilitator = settling.MemoryFacilitator(chain)
    chain.mint(ASSET, PAYER.address, 1000)
    work = evolve(paid(), price=settling.price(PRICE, PAYEE.address))
    seller = await nodes.seller(work, spend=(), **settling.settings())
    buyer = await nodes.buyer(seller, spend=(LIMIT,), **settings(PAYER))
    commit = buyer.run_blocking
    for point in count():
        task_id, writes = f"t{point}", count()

        async def crashing(call, point=point, writes=writes):
            if next(writes) != point // 2:
                return await commit(call)
            if point % 2:
                call()
            buyer._life.cancel()
            return await trio.sleep_forever()

        buyer.run_blocking = crashing
        buyer.node.nursery.start_soon(buyer.buy, seller, "paid", "hi", task_id)
        await trio.sleep(10)
        buyer.run_blocking, crashed = commit, buyer.node is None
        if crashed:
            await trio.sleep(pause)
            await buyer.start()
        if (await buyer.buy(seller, "paid", "hi", task_id)).phase is OrderPhase.REFUSED:
            assert pause and chain.held(ASSET, PAYEE.address) == PRICE * point
        assert (await buyer.buy(seller, "paid", "hi", task_id)).state.result_ref == "hi"
        assert (chain.held(ASSET, PAYEE.address), buyer.queue()) == (PRICE * (point + 1), [])
        if not crashed:
            break
    assert point >= 6 and set(seller.runs().values()) == {1}


@pytest.mark.parametrize("witness", ["chain", "provider", "provider, as the chain is down"])
@pytest.mark.parametrize("was_taken", [False, True])
@trading
async def test_not_paid_signs_no_second_payment_while_the_first_lives(
    nodes, purchase, witness, was_taken
):
    provider, buyer = await purchase.open(
        nodes, **({"rpc_url": None} if witness == "provider" else {})
    )
    purchase.chain.down = "down" in witness
    provider.script["pay"] = REJECTED
    await buyer.pay_for(provider)
    (first,) = purchase.sent()
    order = await buyer.step("resolve", provider, Resolve("not_paid"))
    assert (order.phase, purchase.spent(), buyer.queue()) == (OrderPhase.REFUSED, 0, [])
    for step in (buyer.prepare, partial(buyer.step, "cancel")):
        with pytest.raises(Refused, match="can still be settled"):
            await step(provider)

    await buyer.restart()
    nodes.cluster.nursery.start_soon(purchase.buy)
    await trio.sleep(40)
    assert len(purchase.signed) == 1
    if was_taken:
        purchase.chain.settle(first)
        del provider.script["pay"]
        await until(lambda: purchase.order().phase is OrderPhase.FINISHED)
        assert purchase.order().billing_event and purchase.sent() == {first}
    else:
        await until(lambda: len(purchase.signed) == 2)
        assert purchase.chain.head.time >= purchase.signed[0].valid_before
    assert purchase.spent() == PRICE


@trading
async def test_a_payment_that_lands_after_not_paid_is_not_lost_track_of(nodes, purchase):
    provider, buyer = await purchase.open(nodes)
    provider.script["pay"] = REJECTED
    await buyer.pay_for(provider)
    await buyer.step("resolve", provider, Resolve("not_paid"))
    purchase.chain.settle(*purchase.sent())
    await trio.sleep(310)
    assert (buyer.queue(), purchase.spent()) == (["paid_not_submitted"], PRICE)


@trading
async def test_a_refused_submit_is_retried_until_the_provider_has_the_payment(nodes, purchase):
    provider, _ = await purchase.open(nodes)
    provider.script = {"pay": SILENCE, "submit": denial("unknown_quote")}
    nodes.cluster.nursery.start_soon(purchase.buy)
    await until(purchase.sent)
    purchase.chain.settle(*purchase.sent())
    await until(lambda: provider.requests["submit"])
    await trio.sleep(1)
    provider.script.clear()
    await until(lambda: purchase.order().phase is OrderPhase.FINISHED)
