"""Fuzz targets for the bodies of calls: tasks, payments, the market and artifacts."""

import json
from contextlib import suppress
from functools import partial

from tallynode.wire import artifacts, json_codec, market
from tallynode.wire.a2a import (
    advert,
    bodies,
    details,
    extensions,
    hashes,
    queue,
    reasons,
    schematic,
)
from tallynode.wire.a2a import documents as a2a
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import (
    billing,
    evm,
    exact,
    facilitator,
    funding,
    mock,
    pay,
    quote,
    refund,
    terms,
    units,
    x402,
)
from tallynode.wire.payments.proof import QUOTE_HEADER, SIGNATURE_HEADER, Proof
from tallynode.wire.rpc import series
from tallynode.wire.rpc.frames import Response
from tests.fuzz.harness import ALICE, BOB, Target
from tests.fuzz.mutations import as_json, as_msgpack
from tests.support.quotes import write_quote

HASH, ADDRESS, NOW = "ab" * 32, "0x" + "12" * 20, 10**18
BRIEF = a2a.Brief("id", "prompt é", (f"blob:{HASH}", f"blob:{HASH}#prompt"), ("tag",), "work", "r1")
BOUNDS = a2a.Bounds(100, 2, 2, 10, 1)
MOCK = x402.Requirements("mock", "mock:net", "5", "musd", ADDRESS, 60)
TEMPLATE = json_codec.encode(MOCK)
TERMS = terms.write_terms(ALICE.entity_id, "capability", (TEMPLATE,))
OFFER = a2a.Offer(
    service_id="work",
    revision="r1",
    pricing_terms=TERMS,
    bounds=BOUNDS,
    reservation_ttl_secs=1,
    reservation_retention_secs=2,
    retention_secs=3,
)
QUOTE_CALL = quote.write_request(
    ALICE,
    provider=BOB.entity_id.hex(),
    capability="capability",
    template=TEMPLATE,
    input_hash=HASH,
    nonce="nonce",
    now_ns=NOW,
)
QUOTE = write_quote(
    ALICE,
    caller=HASH,
    capability="capability",
    input_hash=HASH,
    requirements=TEMPLATE,
    registry=terms.registry_of(ALICE.entity_id),
    issued_at_ns=NOW,
    expires_at_ns=NOW + 1,
)
MONEY = {"quote_id": HASH, "network": "mock:net", "asset": "musd", "transaction": "mock:1"}
BILL = billing.write_billing(ALICE, payer=HASH, capability="c", amount=5, now_ns=NOW, **MONEY)
NOTE = refund.write_note(
    refund.RefundNote(
        object="tally.refund.note@1",
        payee=ALICE.entity_id.hex(),
        payer=HASH,
        billing_event_id=HASH,
        amount="5",
        refunded_at_ns=NOW,
        **MONEY,
    ),
    ALICE,
)


def _requirements(network):
    return x402.Requirements("exact", network, "5", ADDRESS, ADDRESS, 60, {"name": "USDC"})


PAYLOADS = [
    mock.payload(MOCK, HASH, ALICE.entity_id),
    evm.write_payload(
        _requirements("eip155:8453"),
        evm.Authorization(ADDRESS, ADDRESS, 5, 0, 100, "0x" + HASH),
        bytes(65),
    ),
    json_codec.encode(x402.Payload(2, _requirements("solana:main"), {"transaction": "AAAA"})),
    json_codec.encode(x402.Payload(2, _requirements("xrpl:0"), {"signedTxBlob": "00"})),
]


def signed_again(rng, data):
    """Mutate a document and sign it again, as a dishonest author could."""
    data = as_json(rng, data)
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        members = json.loads(data)
        members.pop("signature", None)
        signature = ALICE.sign(json_codec.canonical(members)).hex()
        return json_codec.canonical(members | {"signature": signature})
    return data


def _wrapped(rng, data):
    if rng.random() < 0.2:
        return as_json(rng, data)
    return json_codec.encode(list(as_json(rng, bytes(json.loads(data)))))


def from_text(read):
    return lambda data: read(data.decode(errors="replace"))


def _brief(data):
    brief = bodies.unwrap(data, a2a.Brief)
    reasons.invalid_brief(brief)
    reasons.out_of_bounds(brief, BOUNDS)
    reasons.no_service(brief.service)
    artifacts.inputs_of(brief)
    bodies.wrap(brief)


def _page(data):
    for offer in json_codec.decode(data, a2a.Page).offers:
        hashes.offer_hash(offer)


def _payload(data):
    payment = json_codec.decode(data, x402.Payload)
    mock.replay_key(payment)
    exact.replay_key(payment)
    exact.objection(payment, 1)


def _proof(data):
    headers = (QUOTE_HEADER, data[64:]), (SIGNATURE_HEADER, data[:64])
    Proof.read(headers).is_signed_by(ALICE.entity_id, "tool")


def _part(data):
    part = market.read_part(data)
    part.header.is_for(1, "service")
    part.header.covers(part.data)


def _artifact_call(data):
    call = load(data, artifacts.ANY_CALL)
    for item in getattr(call, "items", ()):
        assert "/" not in artifacts.file_name(item.name)


def wrapped(kind, *values):
    return Target(
        partial(bodies.unwrap, kind=kind), [bodies.wrap(value) for value in values], _wrapped
    )


def in_json(kind, *values):
    valid = [json_codec.encode(value) for value in values]
    return Target(partial(json_codec.decode, kind=kind), valid, as_json)


def in_msgpack(kind, *values):
    valid = [dump(value) for value in values]
    return Target(lambda data: load(data, kind), valid, as_msgpack)


TARGETS = {
    "json": Target(json_codec.parse, [b'{"a":[1,-2.5e3,"\\u00e9",null],"b":{"c":true}}'], as_json),
    "brief": Target(_brief, [bodies.wrap(BRIEF)], _wrapped),
    "ack": wrapped(a2a.Ack, a2a.Ack("id", False, "why")),
    "record": wrapped(a2a.RECORD_OR_NULL, a2a.Record(BRIEF, a2a.State("completed", "ref"), 1)),
    "prepare reply": wrapped(
        a2a.ANY_PREPARE_REPLY,
        a2a.Rejected("why"),
        a2a.Reservation(
            task_id="id",
            admission_id="id",
            commitment=HASH,
            purchase_hash=HASH,
            capability="capability",
            expires_at=1,
        ),
    ),
    "page request": in_json(a2a.PageRequest, a2a.PageRequest("work")),
    "page": Target(_page, [json_codec.encode(a2a.Page(offers=(OFFER,), services=1))], as_json),
    "advert": Target(
        from_text(lambda text: advert.read(advert.write([]) | {"tally.offer.work": text}, "work")),
        [json_codec.encode(advert.Advert("r1", (("mock:net", "musd", "5"),)))],
        as_json,
    ),
    "schematic": Target(
        lambda data: schematic.read(((schematic.HEADER, data),)),
        [json_codec.encode(schematic.refusal("missing_quote", "tool", HASH))],
        as_json,
        refusal=(),
    ),
    "terms": Target(from_text(terms.read_terms), [TERMS.encode()], as_json),
    "requirements": Target(x402.read_requirements, [TEMPLATE], as_json),
    "quote call": in_json(quote.QuoteCall, QUOTE_CALL),
    "quote request": Target(
        lambda data: quote.read_request(quote.QuoteCall(data, TEMPLATE), BOB.entity_id, NOW),
        [QUOTE_CALL.request_b64],
        signed_again,
    ),
    "quote": Target(quote.read_quote, [QUOTE], signed_again),
    "pay call": in_json(pay.PayCall, pay.PayCall(QUOTE, PAYLOADS[0])),
    "facilitator failure": in_json(facilitator.Failure, facilitator.Failure(error_type="x")),
    "payload": Target(_payload, PAYLOADS, as_json),
    "verdict": in_json(
        pay.ANY_VERDICT, pay.Served(BILL, "mock:1"), pay.PaymentFailure(True, "why")
    ),
    "billing event": Target(from_text(billing.read_billing), [BILL.encode()], signed_again),
    "proof": Target(
        _proof, [Proof.sign(ALICE, HASH, "tool").signature + HASH.encode()], refusal=()
    ),
    "refund note": Target(from_text(refund.read_note), [NOTE.encode()], signed_again),
    "refund delivery": Target(
        refund.read_delivery, [refund.write_delivery(refund.NoteDelivery("id", NOTE))], as_msgpack
    ),
    "facilitator kinds": in_json(
        facilitator.Supported,
        facilitator.Supported((facilitator.SupportedKind(2, "exact", "eip155:*"),)),
    ),
    "facilitator settlement": in_json(
        facilitator.Settlement, facilitator.Settlement(True, None, HASH, "eip155:1", "5")
    ),
    "amount": Target(
        from_text(lambda text: units.parse(text, "USDC", 6)), [b"12.250 USDC"], refusal=ValueError
    ),
    "offer details": Target(
        lambda body: load(body, details.ANY_REPLY),
        [details.write_reply(details.OfferDetails(revision="r1", refund_on_failure=True))],
        as_msgpack,
    ),
    "stored tasks": Target(extensions.read_tasks, [extensions.write_tasks(["a", "é"])], as_msgpack),
    "ended task": Target(extensions.read_task, [extensions.write_task("id é")], as_msgpack),
    "queue request": Target(
        partial(load, kind=queue.QueueRequest),
        [dump(queue.QueueRequest("work", 3, True))],
        as_msgpack,
    ),
    "queue reply": Target(
        lambda data: load(data, queue.QueueReply).place(5),
        [dump(queue.QueueReply(1, 2, (3, 4), "busy"))],
        as_msgpack,
    ),
    "series": Target(
        series.read_request,
        [series.write_request([series.SeriesCall("work", b"body", (("name", b"value"),))] * 2)],
        as_msgpack,
    ),
    "series reply": Target(
        series.read_reply,
        [series.write_reply([Response(0, b"body", (("name", b"value"),))] * 2)],
        as_msgpack,
    ),
    "funding": in_msgpack(funding.FundingRequest, funding.FundingRequest("profile", "5")),
    "market part": Target(
        _part,
        [market.encode(market.sign(ALICE, 1, "service", b"body", "key", NOW)[0])],
        as_msgpack,
    ),
    "market answer": Target(
        market.read_answer,
        [
            market.encode(market.Done.of({"id": [1]})),
            market.encode(market.MarketRefusal("code", "why")),
        ],
        as_msgpack,
    ),
    "artifact call": Target(
        _artifact_call,
        [
            dump(call)
            for call in (
                artifacts.Stage(BRIEF, (artifacts.Item(0, HASH, 5, "name.txt"),)),
                artifacts.Put(HASH, 0, b"data"),
                artifacts.FinishUpload(HASH),
                artifacts.Get("id", 0, 5),
            )
        ],
        as_msgpack,
    ),
    "artifact progress": in_msgpack(
        artifacts.Staged, artifacts.Staged((artifacts.UploadProgress(5, True),))
    ),
    "artifact piece": in_msgpack(artifacts.Piece, artifacts.Piece(4, b"data")),
    "artifact denial": in_msgpack(artifacts.BlobRefusal, artifacts.BlobRefusal("code", "why")),
}
