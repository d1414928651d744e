"""What a signed envelope must hold, also when its signature is good."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import mock, pay, quote, refund
from tallynode.wire.payments.billing import read_billing, write_billing
from tallynode.wire.payments.terms import read_terms, registry_of, write_terms
from tallynode.wire.payments.x402 import Payload, Requirements, read_requirements
from tests.support.quotes import write_quote

SECOND = 10**9
NOW = 1_800_000_000 * SECOND
KEY = Identity.from_seed(bytes(32))
HEX = KEY.entity_id.hex()
REQUIRED = Requirements("mock", "mock:net", "25", "musd", "seller", 60)
TEMPLATE = json_codec.encode(REQUIRED)
REQUEST = quote.write_request(
    KEY, provider=HEX, capability="c", template=TEMPLATE, input_hash=HEX, nonce="n", now_ns=NOW
).request_b64
BILL = write_billing(
    KEY,
    payer=HEX,
    capability="c",
    quote_id="q",
    network="mock:net",
    asset="musd",
    amount=25,
    transaction="x",
    now_ns=NOW,
).encode()
NOTE = refund.RefundNote("tally.refund.note@1", HEX, HEX, "q", None, "n", "a", "25", "x", NOW)


def a_quote(input_hash=HEX):
    return write_quote(
        KEY,
        caller=HEX,
        capability="c",
        input_hash=input_hash,
        requirements=TEMPLATE,
        registry=registry_of(KEY.entity_id),
        issued_at_ns=NOW,
        expires_at_ns=NOW + SECOND,
    )


def signed_with(data, changes):
    members = json.loads(data) | changes
    if members.pop("signature", None) and "signature" not in changes:
        members["signature"] = KEY.sign(json_codec.canonical(members)).hex()
    return json.dumps(members | changes).encode()


def read_request(data, now=NOW):
    return quote.read_request(quote.QuoteCall(data, TEMPLATE), KEY.entity_id, now)


def read_bill(data):
    return read_billing(data.decode())


@pytest.mark.behaviour(53)
def test_the_purchase_hash_is_part_of_the_quote_id():
    assert (
        len(
            {quote.read_quote(a_quote(input_hash)).quote_id for input_hash in (HEX, "0" * 64, None)}
        )
        == 3
    )


@pytest.mark.parametrize(
    ("read", "data", "changes", "cause"),
    [
        (read_request, REQUEST, {"nonce": "é" * 65}, "nonce"),
        (read_request, REQUEST, {"input_hash": HEX.upper()}, "input_hash"),
        (read_request, REQUEST, {"provider": "0" * 64}, "another provider"),
        (read_request, REQUEST, {"template_hash": HEX}, "template"),
        (read_request, REQUEST, {"expires_at_ns": NOW}, "valid for"),
        (read_request, REQUEST, {"expires_at_ns": NOW + 60 * SECOND + 1}, "valid for"),
        (read_request, REQUEST, {"caller": "0" * 64}, "does not verify"),
        (read_request, REQUEST, {"signature": "00" * 63}, "does not verify"),
        (read_request, REQUEST, {"signature": None}, "signature"),
        (read_request, REQUEST, {"object": "net.payment.quote@1"}, "object"),
        (read_request, REQUEST, {"extra": 1.5}, "whole numbers"),
        (quote.read_quote, a_quote(), {"input_hash": "0" * 64}, "does not follow"),
        (quote.read_quote, a_quote(), {"quote_id": HEX}, "does not follow"),
        (quote.read_quote, a_quote(), {"expires_at_ns": NOW}, "expires before"),
        (read_bill, BILL, {"quote_id": "other"}, "do not follow"),
        (read_bill, BILL, {"billing_event_id": HEX}, "do not follow"),
    ],
    ids=lambda change: next(iter(change)) if isinstance(change, dict) else "",
)
def test_envelopes_that_do_not_hold(read, data, changes, cause):
    assert read(signed_with(data, {"unknown": [1]})) == read(data)
    with pytest.raises(Malformed, match=cause):
        read(signed_with(data, changes))


@pytest.mark.parametrize(("last_good", "step"), [(-5 * SECOND, -1), (35 * SECOND - 1, 1)])
def test_a_request_is_good_within_five_seconds_of_its_window(last_good, step):
    read_request(REQUEST, NOW + last_good)
    with pytest.raises(Malformed):
        read_request(REQUEST, NOW + last_good + step)


def test_the_old_name_of_the_amount():
    assert read_requirements(TEMPLATE.replace(b"amount", b"maxAmountRequired")) == REQUIRED
    with pytest.raises(Malformed, match="both"):
        read_requirements(b'{"maxAmountRequired":"1",' + TEMPLATE[1:])


READERS = (
    (REQUEST, read_request),
    (a_quote(), quote.read_quote),
    (BILL, read_bill),
    (refund.write_note(NOTE, KEY), lambda data: refund.read_note(data.decode())),
    (write_terms(KEY.entity_id, "c", (TEMPLATE,)), lambda data: read_terms(data.decode())),
    (TEMPLATE, read_requirements),
    (
        mock.payload(REQUIRED, "q", b""),
        lambda data: mock.replay_key(json_codec.decode(data, Payload)),
    ),
    (json_codec.encode(pay.PayCall(b"q", b"p")), lambda data: json_codec.decode(data, pay.PayCall)),
    (
        json_codec.encode(pay.Served("b", "t")),
        lambda data: json_codec.decode(data, pay.ANY_VERDICT),
    ),
)
ODD = (
    None,
    True,
    -1,
    2**64 - 1,
    2**64,
    0.5,
    "",
    "é",
    "=",
    "ff" * 32,
    "9" * 39,
    [],
    [""],
    {"a": {}},
)


@pytest.mark.parametrize(("data", "read"), READERS, ids=range(len(READERS)))
def test_any_field_with_any_value_is_read_or_malformed(data, read):
    read(signed_with(data, {}))
    for name in json.loads(data):
        for value in ODD:
            with suppress(Malformed):
                read(signed_with(data, {name: value}))


@given(st.integers(0, 20), st.binary(max_size=12), st.integers(0, 20))
def test_a_damaged_delivery_is_read_or_malformed(start, splice, end):
    delivery = refund.NoteDelivery("t", "note")
    body = refund.write_delivery(delivery)
    assert refund.read_delivery(body) == delivery
    with suppress(Malformed):
        refund.read_delivery(body[:start] + splice + body[end:])
