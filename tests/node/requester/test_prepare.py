"""Prepare learns the price, moves no money, and checks everything that the provider sends."""

from functools import partial

import pytest
import trio
from msgspec.structs import replace

from tallynode.journal.orders import OrderPhase
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.documents import Page
from tallynode.wire.identity import Identity
from tallynode.wire.payments.quote import read_quote
from tallynode.wire.payments.terms import write_terms
from tallynode.wire.rpc.frames import OK, Response
from tests.support.memory import service
from tests.support.trading import (
    PRICE,
    SILENCE,
    TTL,
    PlainProvider,
    paid,
    reply,
    template,
    together,
    trading,
    verdict,
)

STRANGER = Identity.from_seed(bytes(32))


@pytest.mark.behaviour(73, 74, 75)
@trading
async def test_prepares_converge_on_one_quote_and_move_no_money(nodes):
    provider, buyer = await nodes.scripted()
    order, *others = await together(*[partial(buyer.prepare, provider)] * 5)
    await buyer.restart()
    assert [*others, await buyer.prepare(provider)] == [order] * 5
    assert (order.quoted.price.units, buyer.spent()) == (PRICE, 0)
    assert (len(provider.requests["quote"]), provider.requests["pay"]) == (1, [])

    for name, prompt in (("paid", "other work"), ("other", "hi")):
        for attempt in (buyer.prepare, buyer.buy):
            with pytest.raises(Refused, match="other work"):
                await attempt(provider, name, prompt)
    assert buyer.order(provider) == order


@pytest.mark.behaviour(29, 76)
@pytest.mark.parametrize(
    ("name", "prompt", "reason", "words"),
    [
        ("none", "hi", "no_such_service", "no service named"),
        ("paid", "x" * 1025, "brief_unfit", "at most 1024"),
        ("paid", '"' * 700, "brief_unfit", "1472 bytes as JSON, over the wire's limit of 1387"),
    ],
    ids=["unknown", "out of bounds", "over the wire's limit"],
)
@trading
async def test_what_can_never_be_bought_is_refused_before_it_is_sent(
    nodes, name, prompt, reason, words
):
    provider, buyer = await nodes.scripted()
    refusal = (await buyer.buy(provider, name, prompt)).refusal
    assert (refusal.reason, refusal.retryable) == (reason, False)
    assert words in refusal.message
    assert (provider.requests["prepare"], buyer.order(provider)) == ([], None)


@pytest.mark.behaviour(76)
@trading
async def test_each_answer_to_prepare_is_classed(nodes):
    provider, buyer = await nodes.scripted()
    for answer, reason, retryable in (
        (reply(documents.Busy()), "busy", True),
        (reply(documents.Rejected("not allowed")), "rejected", False),
        (reply(documents.Rejected("admission journal I/O error at x")), "busy", True),
        (reply(documents.Existing("t")), "existing", False),
        (reply(documents.Reconciliation("t")), "reconciliation", False),
        (reply(documents.Retired("t")), "retired", False),
        (reply({"reply": "new"}), "bad_reply", False),
        (Response(OK, b"[" * 5000), "bad_reply", False),
        (Response(6, b"\xff"), "provider_error", True),
    ):
        provider.script["prepare"] = answer
        refusal = (await buyer.prepare(provider)).refusal
        assert (refusal.reason, refusal.retryable) == (reason, retryable)
    assert (provider.requests["quote"], buyer.order(provider)) == ([], None)


@pytest.mark.behaviour(33)
@trading
async def test_a_silent_provider_is_told_from_an_absent_one(nodes):
    provider, buyer = await nodes.scripted()
    provider.script["prepare"] = SILENCE
    started = trio.current_time()
    silent = (await buyer.prepare(provider)).refusal
    assert trio.current_time() - started == pytest.approx(20, abs=1)
    absent = (await buyer.prepare(STRANGER)).refusal
    assert (silent.retryable, absent.retryable) == (True, True)
    assert (silent.message[:14], absent.message[:10]) == ("no answer from", "no link to")


@pytest.mark.behaviour(77)
@trading
async def test_a_prepare_cut_short_by_a_crash_leaves_nothing_to_wait_for(nodes):
    provider, buyer = await nodes.scripted()
    provider.script["quote"] = SILENCE
    with trio.move_on_after(2):
        await buyer.prepare(provider)
    await buyer.restart()
    provider.script.clear()
    with trio.fail_after(5):
        assert (await buyer.prepare(provider)).phase is OrderPhase.PREPARED


@pytest.mark.behaviour(78)
@trading
async def test_a_quote_for_anything_else_is_not_paid(nodes):
    provider, buyer = await nodes.scripted()
    for change in (
        {"input_hash": "0" * 64},
        {"input_hash": None},
        {"requirements": template(PRICE + 1)},
        {"requirements": template(pay_to="another")},
        {"caller": STRANGER.entity_id.hex()},
        {"provider": STRANGER},
        {"capability": "1/net.a2a.task/paid"},
        {"issued_at_ns": 1, "expires_at_ns": 2},
    ):
        provider.quoting = change
        assert (await buyer.buy(provider, "paid", "hi")).refusal.reason == "bad_quote", change
    assert (provider.requests["pay"], buyer.spent()) == ([], 0)


@trading
async def test_an_invalid_offer_or_reservation_gets_no_quote_request(nodes):
    provider, buyer = await nodes.scripted()
    own, capability = provider.identity.entity_id, provider.capability
    for changes, reason in (
        ({"retention_secs": 1}, "offer_changed"),
        ({"pricing_terms": "{}"}, "unpayable"),
        (
            {"pricing_terms": write_terms(own, capability, (template(network="abc:1"),))},
            "unpayable",
        ),
        (
            {"pricing_terms": write_terms(STRANGER.entity_id, capability, (template(),))},
            "bad_offer",
        ),
    ):
        page = Page(offers=(replace(provider.offer, **changes),), services=1)
        provider.script["describe"] = verdict(page)
        assert (await buyer.prepare(provider)).refusal.reason == reason
    assert provider.requests["quote"] == []


@pytest.mark.behaviour(79)
@trading
async def test_only_prepare_replaces_an_expired_quote(nodes):
    seller, buyer = await nodes.pair()
    first = (await buyer.prepare(seller)).quoted
    seller.sell(paid(99))
    await nodes.skip(TTL)
    refused = await buyer.step("purchase", seller)
    assert (refused.phase, refused.refusal.reason) == (OrderPhase.REFUSED, "quote_expired")
    assert (refused.quoted, buyer.spent(), seller.settler.charges) == (first, 0, [])

    second = (await buyer.pay_for(seller)).quoted
    assert read_quote(second.quote).input_hash == read_quote(first.quote).input_hash
    assert seller.settler.charges == [(second.quote_id, PRICE)] != [(first.quote_id, PRICE)]


@pytest.mark.behaviour(25)
@trading
async def test_the_catalog_is_read_to_its_end(nodes):
    seller, buyer = await nodes.pair(*(service(f"s{n:02}", 1) for n in range(30)))
    assert (await buyer.buy(seller, "s29", "hi")).state.result_ref == "hi"

    provider, buyer = await nodes.scripted()
    for page, reason in (
        (Page(offers=(provider.offer,), next="paid", services=2), "bad_reply"),
        (Page(offers=(provider.offer,), services=2), "catalog_changed"),
    ):
        provider.script["describe"] = verdict(page)
        assert (await buyer.prepare(provider)).refusal.reason == reason


@pytest.mark.behaviour(13, 14)
@trading
async def test_a_provider_with_no_catalog_is_found_out_at_once_and_bought_from(nodes):
    provider, buyer = await nodes.scripted(PlainProvider)
    with trio.fail_after(2):
        order = await buyer.buy(provider, "anything", "hi")
    assert (order.offer, order.state.result_ref) == (None, "done")
    assert [request.headers for request in provider.requests["submit"]] == [()]
