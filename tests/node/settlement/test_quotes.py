"""Only the offer of a live reservation is quoted."""

import pytest
import trio

from tallynode.journal.values import SECOND
from tallynode.node.provider.quotes import MAX_QUOTES_PER_RESERVATION
from tallynode.wire.a2a.documents import capability
from tallynode.wire.payments import quote
from tallynode.wire.payments.terms import read_terms
from tests.support.trading import TTL, brief, template, trading


@pytest.mark.behaviour(53)
@trading
async def test_a_quote_binds_the_reservation_and_writes_nothing(nodes):
    seller, client = await nodes.raw_pair()
    reservations = [await client.prepare(brief(task_id=task_id)) for task_id in "ab"]
    commits = seller.node.journal.commits
    for reservation in reservations:
        issued = quote.read_quote(await client.quote(reservation))
        assert (issued.input_hash, issued.capability) == (
            reservation.purchase_hash,
            reservation.capability,
        )
        assert (issued.requirements,) == read_terms(reservation.pricing_terms).accepts
        assert issued.caller == client.identity.entity_id.hex()
        assert issued.expires_at_ns // SECOND == reservation.expires_at
    assert seller.node.journal.commits == commits


@trading
async def test_nothing_else_than_the_offer_is_quoted(nodes):
    seller, client = await nodes.raw_pair()
    reservation = await client.prepare(brief())
    of_free_work = await client.prepare(brief("free", task_id="free"))
    for changes, why in (
        ({"template": template(1, str(seller.node_id))}, "does not offer"),
        ({"template": template(pay_to="me")}, "does not offer"),
        ({"capability": capability(seller.node_id, "free")}, "does not offer"),
        ({"input_hash": "0" * 64}, "no reservation"),
        ({"input_hash": None}, "no reservation"),
        ({"input_hash": of_free_work.purchase_hash}, "no reservation"),
        ({"provider": client.identity.entity_id.hex()}, "another provider"),
        ({"now_ns": client.now_ns() - 36 * SECOND}, "expired"),
    ):
        assert why in await client.quote(reservation, **changes)
    assert (await client.call(quote.SERVICE, b"{}")).status == 0x8000


@trading
async def test_a_reservation_that_is_lapsed_released_or_paid_gets_no_quote(nodes):
    _, client = await nodes.raw_pair()
    reservation = await client.prepare(brief())
    await nodes.skip(TTL)
    assert await client.quote(reservation) == quote.LAPSED
    await client.cancel()
    assert "no reservation" in await client.quote(reservation)
    reservation = await client.prepare(brief())
    await client.purchase(brief())
    assert "already paid" in await client.quote(reservation)


@trading
async def test_a_request_is_good_once_and_quotes_are_capped(nodes):
    _, client = await nodes.raw_pair()
    reservation = await client.prepare(brief())
    assert isinstance(await client.quote(reservation, nonce="once"), bytes)
    assert "already used" in await client.quote(reservation, nonce="once")
    for _ in range(MAX_QUOTES_PER_RESERVATION - 1):
        assert isinstance(await client.quote(reservation), bytes)
    assert await client.quote(reservation) == quote.TOO_MANY
    assert isinstance(await client.quote(await client.prepare(brief(task_id="other"))), bytes)
    await trio.sleep(36)
    assert isinstance(await client.quote(reservation), bytes)
