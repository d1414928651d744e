"""Our payment objects against those that Net wrote. Ed25519 signs deterministically."""

import base64
import hashlib
import json

import pytest

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import mock, pay, quote
from tallynode.wire.payments.billing import read_billing, write_billing
from tallynode.wire.payments.signing import verify_envelope
from tallynode.wire.payments.terms import read_terms, registry_of, write_terms
from tallynode.wire.payments.units import Amount
from tallynode.wire.payments.x402 import Network, Payload, read_requirements
from tests.support.external import shared, vector
from tests.support.quotes import write_quote

VECTORS, CAPTURED = "payments/payment_vectors.json", "payments/captured/mock.json"
PROVIDER, CALLER = (
    Identity.from_seed(
        hashlib.sha256(f"tallynode throwaway test key: {role} node".encode()).digest()
    )
    for role in ("provider", "caller")
)


def envelope(name):
    (found,) = (envelope for envelope in vector(VECTORS)["envelopes"] if envelope["name"] == name)
    return found["canonical"]


def golden_provider():
    return Identity.from_seed(bytes.fromhex(vector(VECTORS)["identities"]["provider_seed_hex"]))


def rewritten_quote(data, provider):
    issued_quote = quote.read_quote(data)
    names = ("caller", "capability", "input_hash", "requirements", "issued_at_ns", "expires_at_ns")
    fields = {name: getattr(issued_quote, name) for name in names}
    return write_quote(provider, registry=issued_quote.asset_registry, **fields)


def rewritten_bill(text, payee):
    receipt = read_billing(text)
    names = ("payer", "capability", "quote_id", "network", "asset", "transaction")
    fields = {name: getattr(receipt, name) for name in (*names, "verification_ref")}
    return write_billing(payee, amount=int(receipt.amount), now_ns=receipt.occurred_at_ns, **fields)


def test_canonical_form_and_signature_of_every_envelope():
    envelopes = vector(VECTORS)["envelopes"]
    assert len(envelopes) == 9
    for case in envelopes:
        data = case["canonical"].encode()
        members = json.loads(data)
        assert json_codec.canonical(dict(reversed(members.items()))) == data
        if case["signer_hex"] is not None:
            field = next(name for name, value in members.items() if value == case["signer_hex"])
            assert (
                json_codec.canonical(verify_envelope(data, dict, field)).decode()
                == case["signed_payload"]
            )


def test_golden_quotes_and_billing_event():
    provider = golden_provider()
    for name in ("payment_quote_mock", "payment_quote_eip155"):
        assert rewritten_quote(envelope(name).encode(), provider).decode() == envelope(name)
    assert rewritten_bill(envelope("billing_event"), provider) == envelope("billing_event")


def test_unknown_keys_of_a_quote_are_signed_too():
    text = envelope("payment_quote_with_unknowns")
    assert quote.read_quote(text.encode()).provider == golden_provider().entity_id.hex()
    with pytest.raises(Malformed, match="does not verify"):
        quote.read_quote(text.replace("[1,true,null]", "[2,true,null]").encode())


def test_terms_and_the_registry_hash():
    golden = envelope("pricing_terms")
    assert json_codec.canonical(read_terms(golden)).decode() == golden
    offers = json.loads(vector("a2a/captured-0.45.1.json")["exchanges"][0]["reply_body"])["offers"]
    text = offers[-1]["pricing_terms"]
    pricing = read_terms(text)
    assert write_terms(bytes.fromhex(pricing.provider), pricing.capability, pricing.accepts) == text
    assert json_codec.encode(read_requirements(pricing.accepts[0])) == pricing.accepts[0]


def test_x402_documents_are_carried_as_they_came():
    fixtures = shared("vectors/payments/fixtures/x402/v2.0")
    original = (fixtures / "payment_requirements.json").read_bytes()
    assert quote.read_quote(envelope("payment_quote_eip155").encode()).requirements == original
    payload = json_codec.decode((fixtures / "payment_payload.json").read_bytes(), Payload)
    assert payload.accepted == read_requirements(original)


def test_the_quote_call():
    captured = vector(CAPTURED)["quote_call"]
    call = json_codec.decode(captured["request"].encode(), quote.QuoteCall)
    issued = json.loads(call.request_b64)["issued_at_ns"]
    request = quote.read_request(call, PROVIDER.entity_id, issued)
    ours = quote.write_request(
        CALLER,
        provider=request.provider,
        capability=request.capability,
        template=call.template_b64,
        input_hash=request.input_hash,
        nonce=request.nonce,
        now_ns=issued,
    )
    assert json_codec.encode(ours).decode() == captured["request"]

    signed = json_codec.decode(captured["response"].encode(), quote.QuoteReply).quote_b64
    reply = quote.QuoteReply(rewritten_quote(signed, PROVIDER))
    assert json_codec.encode(reply).decode() == captured["response"]
    assert quote.read_quote(signed).asset_registry == registry_of(PROVIDER.entity_id)


def test_the_pay_call():
    captured = vector(CAPTURED)["pay_call"]
    signed = json_codec.decode(captured["request"].encode(), pay.PayCall).quote_b64
    issued_quote = quote.read_quote(signed)
    payload = mock.payload(
        read_requirements(issued_quote.requirements), issued_quote.quote_id, CALLER.entity_id
    )
    assert json_codec.encode(pay.PayCall(signed, payload)).decode() == captured["request"]

    bill = rewritten_bill(json.loads(captured["response"])["billing_event"], PROVIDER)
    served = pay.Served(bill, mock.transaction(payload))
    assert json_codec.encode(served).decode() == captured["response"]


def test_replay_keys_and_transactions_of_nets_store():
    records = vector(CAPTURED)["engine_store"]["quotes"]
    assert len(records) == 3
    for record in records.values():
        payload = base64.b64decode(record["payload_b64"])
        respelled = json.dumps(json.loads(payload), indent=1, sort_keys=True).encode()
        for spelling in (payload, respelled):
            assert mock.replay_key(json_codec.decode(spelling, Payload)) == record["payload_hash"]
        assert mock.transaction(payload) == record["billing"]["transaction"]


def test_verdicts():
    answers = vector(CAPTURED)["wheel_answers"]
    verdicts = {
        name: answer
        for name, answer in answers.items()
        if isinstance(answer, dict) and "status" in answer
    }
    assert len(verdicts) == 10
    for members in (
        *verdicts.values(),
        {"status": "in_progress"},
        {"status": "pending_tier", "reached": "Observed", "required": "Confirmed(1)"},
        {"status": "failure", "retryable": True, "message": "timeout"},
        {"status": "invalidated", "reason": "AmountMismatch"},
        {"status": "exception", "kind": "Overpayment"},
    ):
        data = json_codec.encode(members)
        assert json_codec.encode(json_codec.decode(data, pay.ANY_VERDICT)) == data
    for name, words in (
        ("payload for other terms", pay.OTHER_REQUIREMENTS),
        ("pay again, other payload", pay.OTHER_PAYMENT),
        ("payload of another quote", pay.PAYLOAD_CONSUMED),
        ("quote expired", pay.QUOTE_EXPIRED),
    ):
        assert verdicts[name]["reason"] == words


def is_valid(read, *arguments):
    try:
        read(*arguments)
    except Malformed:
        return False
    return True


def test_amounts_and_networks():
    vectors = vector(VECTORS)
    base = {"scheme": "s", "network": "mock:net", "amount": "1", "asset": "a", "payTo": "p"}
    cases = [("amount", case) for case in vectors["atomic_amount_vectors"]]
    cases += [("network", case) for case in vectors["caip_vectors"] if case["kind"] == "chain"]
    assert len(cases) == 21
    for field, case in cases:
        data = json_codec.encode(base | {"maxTimeoutSeconds": 1, field: case["input"]})
        assert is_valid(read_requirements, data) == case["valid"], case
    assert not is_valid(json_codec.convert, "1\n", Amount)
    assert not is_valid(json_codec.convert, "mock:net\n", Network)
