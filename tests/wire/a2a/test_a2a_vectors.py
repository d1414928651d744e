"""Our documents against those that Net wrote."""

import base64
import json

import pytest
from msgspec.structs import replace

from tallynode.wire import json_codec
from tallynode.wire.a2a import bodies, documents, hashes, schematic
from tallynode.wire.a2a.bodies import unwrap, wrap
from tallynode.wire.a2a.documents import Ack, Brief, Offer, Page, PageRequest
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments.proof import Proof
from tests.support.external import vector

CAPTURED = "a2a/captured-0.45.1.json"
KINDS = {
    documents.SUBMIT: (Brief, Ack),
    documents.PREPARE: (Brief, documents.ANY_PREPARE_REPLY),
    documents.STATUS: (str, documents.RECORD_OR_NULL),
    documents.CANCEL: (str, bool),
}
UNREADABLE = {
    "status_unquoted_id",
    "status_garbage_reads_empty_id",
    "submit_not_wrapped",
    "submit_missing_prompt",
    "submit_null_tags",
}


@pytest.mark.behaviour(15)
def test_hashes():
    cases = vector("a2a/hashes.json")["cases"]
    assert len(cases) == 4
    for case in cases:
        offer, brief = (
            json_codec.convert(case["offer"], Offer),
            json_codec.convert(case["brief"], Brief),
        )
        assert hashes.offer_hash(offer) == case["offer_hash"]
        assert hashes.commitment(offer, brief) == case["commitment"]
        assert (
            hashes.purchase_hash(case["admission_id"], case["commitment"])
            == (case["purchase_hash"])
        )


def test_the_binding_signature():
    case = vector("a2a/hashes.json")["binding"]
    payer = Identity.from_seed(bytes.fromhex(case["seed_hex"]))
    proof = Proof.sign(payer, case["quote_id"], case["tool_id"])
    assert proof.signature.hex() == case["signature_hex"]
    assert proof.is_signed_by(bytes.fromhex(case["public_key_hex"]), case["tool_id"])
    assert not proof.is_signed_by(payer.entity_id, f"1/{case['tool_id']}")


def test_the_headers_of_a_paid_submit():
    captured = vector(CAPTURED)
    (call,) = (exchange for exchange in captured["exchanges"] if exchange["name"] == "paid_submit")
    sent = tuple((k, bytes.fromhex(v)) for k, v in dict(call["request_headers_hex"]).items())
    payer = Identity.from_seed(bytes.fromhex(captured["nodes"]["a"]["seed_hex"]))
    proof = Proof.read(sent)
    assert Proof.sign(payer, proof.quote_id, documents.tool_id("summarize")).headers() == sent


def test_captured_exchanges_are_read_and_written_back():
    calls = [exchange for exchange in vector(CAPTURED)["exchanges"] if exchange["service"] in KINDS]
    unreadable, rewritten = set(), 0
    for call in calls:
        request_kind, reply_kind = KINDS[call["service"]]
        if call["status"] == 0:
            reply = call["reply_body"].encode()
            assert wrap(unwrap(reply, reply_kind)) == reply, call["name"]
        try:
            request = unwrap(call["request_body"].encode(), request_kind)
        except Malformed:
            unreadable.add(call["name"])
        else:  # Eight were written with other keys, order or spacing on purpose.
            rewritten += wrap(request) == call["request_body"].encode()
    assert (len(calls), unreadable, rewritten) == (60, UNREADABLE, 47)


def test_captured_pages():
    calls = {exchange["name"]: exchange for exchange in vector(CAPTURED)["exchanges"]}
    offers = json_codec.decode(calls["describe_first"]["reply_body"].encode(), Page).offers
    for name in ("describe_first", "describe_after", "describe_past_end"):
        request = json_codec.decode(calls[name]["request_body"].encode(), PageRequest)
        assert json_codec.encode(request).decode() == calls[name]["request_body"]
        page = bodies.page_after(offers, request.after)
        assert json_codec.encode(page).decode() == calls[name]["reply_body"]


def test_the_schematics_that_net_sent():
    captured = vector(CAPTURED)
    other_service = documents.capability(captured["nodes"]["configured"]["node_id"], "other")
    assert len(captured["payment_refusals"]) == 13
    for case in captured["payment_refusals"]:
        nets = json.loads(case["schematic"])
        message = {
            "paid_row_other_quote": schematic.PAID_BY_ANOTHER_QUOTE,
            "wrong_tool_binding": schematic.wrong_tool(other_service, nets["tool_id"]),
        }.get(case["name"])
        ours = schematic.refusal(nets["reason"], nets["tool_id"], nets.get("quote_id"), message)
        if ours.reason == "journal_unavailable":  # After the colon, Net names its file.
            assert ours.message.split(":")[0] == case["body"].split(":")[0]
            ours = replace(ours, message=case["body"])
        assert (ours.message, json_codec.encode(ours).decode()) == (case["body"], case["schematic"])


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (
            "missing_quote",
            "admission new_quote_required caller_agent False False True no none request_new_quote",
        ),
        (
            "binding_required",
            "redeem caller_configuration_error caller_operator False False False unknown unknown "
            "fix_payment_client",
        ),
        (
            "not_settled",
            "redeem payment_required caller_agent True True True no none complete_payment",
        ),
    ],
)
def test_the_schematics_that_were_not_captured(reason, expected):
    refusal = schematic.refusal(reason, "tool")
    recovery = refusal.recovery
    found = (
        refusal.stage,
        recovery.kind,
        recovery.actor,
        refusal.retryable,
        recovery.safe_to_retry,
        recovery.safe_to_requote,
    )
    assert (
        " ".join(
            map(str, (*found, refusal.funds_moved, refusal.prior_payment, recovery.next_action))
        )
        == expected
    )


@pytest.mark.behaviour(19)
def test_schematic_tolerance():
    vectors = vector("a2a/failure_schematic_vectors.json")
    assert len(vectors["cases"]) == 12
    for case in vectors["cases"]:
        text = case.get("header_utf8")
        value = base64.b64decode(case["header_base64"]) if text is None else text.encode()
        found = schematic.read(((vectors["header_name"], value),))
        assert (found is not None) == case["accepted"], case["name"]
        if found is not None:
            members, expected = json.loads(json_codec.encode(found)), case["expect"]
            assert expected.pop("recovery").items() <= members["recovery"].items()
            assert expected.items() <= members.items()
