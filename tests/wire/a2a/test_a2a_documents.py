from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tallynode.wire import json_codec
from tallynode.wire.a2a import documents, hashes, reasons, schematic
from tallynode.wire.a2a.bodies import MAX_REPLY_BYTES, fits_reply, unwrap, wrap
from tallynode.wire.a2a.documents import Ack, Bounds, Brief, Offer, Page, State
from tallynode.wire.errors import Malformed

OFFER = Offer(
    service_id="s",
    revision="r",
    bounds=Bounds(1, 2, 3, 4, 5),
    reservation_ttl_secs=6,
    reservation_retention_secs=7,
    retention_secs=8,
)
BRIEF = Brief("t", "p")


@pytest.mark.behaviour(16)
def test_every_field_but_the_description_is_committed_to():
    offers = [
        *(replace(OFFER, **{name: "x"}) for name in ("service_id", "revision", "pricing_terms")),
        replace(OFFER, pricing_terms=""),
        *(replace(OFFER, **{name: 0}) for name in Offer.__struct_fields__ if "secs" in name),
        *(replace(OFFER, bounds=replace(OFFER.bounds, **{n: 0})) for n in Bounds.__struct_fields__),
    ]
    commitments = [hashes.commitment(offer, BRIEF) for offer in (OFFER, *offers)]
    commitments += [hashes.commitment(OFFER, brief) for brief in (Brief("x", "p"), Brief("t", "x"))]
    assert len(set(commitments)) == 15
    assert hashes.commitment(replace(OFFER, description="x"), BRIEF) == commitments[0]


@pytest.mark.behaviour(17, 18)
def test_lists_and_admission_ids_are_committed_to_exactly():
    lists = [(), ("",), ("a,b",), ("a", "b"), ("b", "a"), ('a","b',)]
    found = {
        hashes.commitment(OFFER, Brief("t", "p", refs, tags)) for refs in lists for tags in lists
    }
    assert len(found) == len(lists) ** 2
    omitted = json_codec.decode(b'{"task_id":"t","prompt":"p"}', Brief)
    assert hashes.commitment(OFFER, omitted) == hashes.commitment(OFFER, Brief("t", "p", (), ()))
    assert hashes.purchase_hash("a", "c") != hashes.purchase_hash("b", "c")


@pytest.mark.behaviour(19)
def test_a_schematic_counts_only_if_there_is_exactly_one():
    refusal = schematic.refusal("retired", "tool")
    value = json_codec.encode(refusal)
    assert schematic.read((("Net-Failure-Schematic", value), ("other", b""))) == refusal
    assert schematic.read(((schematic.HEADER, value),) * 2) is None
    assert schematic.read(()) is None
    assert schematic.read(((schematic.HEADER, b'{"reason":"x",' + value[1:]),)) is None


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b'{"state":"paused"}', State),
        (b'{"state":"completed"}', State),
        (b'{"state":"interrupted","detail":null}', State),
        (b'{"reply":"maybe"}', documents.ANY_PREPARE_REPLY),
        (b'{"task_id":"t","prompt":"p","tags":null}', Brief),
        (b'{"task_id":"t","accepted":1}', Ack),
    ],
)
def test_documents_that_do_not_decode(data, kind):
    with pytest.raises(Malformed):
        json_codec.decode(data, kind)


@pytest.mark.parametrize(
    "body", [b"[256]", b"[-1]", b"[49.0]", b"[true]", b'"MQ=="', b"[%d]" % 9**99]
)
def test_bodies_that_do_not_unwrap(body):
    with pytest.raises(Malformed, match="array of bytes"):
        unwrap(body, int)


def test_names_in_refusals_are_quoted_as_rust_prints_them():
    quoted = '"\\0\\u{1b}\\u{7f}\\u{200f}e\\u{301}\\u{a0}\' é😀\\\\"'
    assert reasons.no_service("\0\x1b\x7f\u200fe\u0301\xa0' é😀\\") == (
        f"no service named {quoted} is served here"
    )


@pytest.mark.behaviour(32)
def test_a_long_reason_is_cut_between_characters():
    assert reasons.shorten("é" * 128) == "é" * 128
    assert reasons.shorten("a" + "😀" * 100) == "a" + "😀" * 63 + "… [148 more bytes dropped]"


@given(st.sampled_from("\1 0zé"), st.integers(0, 3600))
def test_the_quick_measure_of_a_reply_agrees_with_the_real_one(character, count):
    assert fits_reply(character * count) == (len(wrap(character * count)) <= MAX_REPLY_BYTES)


KINDS = (Brief, Ack, Page, documents.ANY_PREPARE_REPLY, documents.RECORD_OR_NULL, str, bool)
SAMPLES = (
    Brief("t", "p", ("r",), ("g",), "s", "r"),
    Page(offers=(OFFER,), next="s", services=1),
    documents.Record(BRIEF, State("failed", error="e"), 1),
    documents.Rejected("no"),
    schematic.refusal("retired", "tool"),
)
SPLICES = (
    b"null",
    b"[]",
    b"{}",
    b"-1",
    b"1e999",
    b'"\\ud800"',
    b"9" * 30,
    b"\xff",
    b'"',
    b"\\",
    b"",
)


@given(st.sampled_from(SAMPLES), st.data())
def test_a_damaged_document_decodes_or_is_malformed(sample, data):
    text = json_codec.encode(sample)
    start = data.draw(st.integers(0, len(text)))
    splice = data.draw(st.sampled_from(SPLICES) | st.binary(max_size=4))
    text = text[:start] + splice + text[start + data.draw(st.integers(0, 12)) :]
    schematic.read(((schematic.HEADER, text),))
    for kind in KINDS:
        for body in (text, json_codec.encode(list(text))):
            with suppress(Malformed):
                value = unwrap(body, kind)
                assert unwrap(wrap(value), kind) == value
