from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tallynode.wire.errors import Malformed
from tallynode.wire.rpc import fragments, frames
from tallynode.wire.rpc.frames import OK, RequestFrame, Response
from tests.support.external import vector

HEADERS = st.lists(
    st.tuples(st.text(min_size=1, max_size=16), st.binary(max_size=20)), max_size=3
).map(tuple)


def request(body=b"", headers=(), service="net.a2a.task"):
    return RequestFrame(1, 2, service, 3, frames.TAKES_FRAGMENTS, headers, body)


def pieces(response):
    return [frames.decode_response(piece) for piece in fragments.split(response)]


def test_request_vector():
    case = vector("nrpc/nrpc_frame.json")
    fields = case["fields"]
    frame = RequestFrame(
        int(fields["origin_hash"]),
        int(fields["call_id"]),
        fields["service"],
        fields["deadline_ns"],
        fields["payload_flags"],
        tuple((name, value.encode()) for name, value in fields["headers"]),
        fields["body_utf8"].encode(),
    )
    assert frames.request_hash(frame.service) == int(fields["route_canonical_hash"])
    assert frames.encode_request(frame).hex() == case["hex"]
    assert frames.decode(bytes.fromhex(case["hex"])) == frame


def test_large_response_vector():
    case = vector("nrpc/golden_vectors_large_response.json")
    response = Response(OK, bytes([case["response"]["body_byte"]]) * 22000)
    whole = frames.encode_response(response)
    assert len(whole) == case["encoded_response_bytes"]
    assert whole.hex().startswith(case["encoded_prefix_hex"])
    assert case["request_flag"] == frames.TAKES_FRAGMENTS
    assert case["max_response_bytes"] == fragments.MAX_RESPONSE_BYTES
    assert [(piece.headers, len(piece.body)) for piece in pieces(response)] == [
        (((case["header_name"], bytes.fromhex(piece["header_value_hex"])),), piece["body_bytes"])
        for piece in case["fragments"]
    ]


def test_size_limits_are_nets():
    frames.encode_request(request(bytes(8044)))
    assert len(fragments.split(Response(OK, bytes(8065)), allowed=False)) == 1
    assert len(fragments.split(Response(OK, bytes(1_048_569)))) == 256
    for too_large in (
        lambda: frames.encode_request(request(bytes(8045))),
        lambda: frames.encode_request(request(headers=(("h", bytes(4097)),))),
        lambda: frames.encode_request(request(headers=(("h", b""),) * 33)),
        lambda: fragments.split(Response(OK, bytes(8066)), allowed=False),
        lambda: fragments.split(Response(OK, bytes(1_048_570))),
    ):
        with pytest.raises(frames.TooLarge):
            too_large()


@given(st.binary(max_size=20), HEADERS)
def test_a_frame_survives_whole_and_no_part_of_it_passes(body, headers):
    response = Response(0x8006, body, headers)
    for frame, value in (
        (frames.encode_request(request(body, headers)), request(body, headers)),
        (
            frames.response_prefix(1, 2, 3) + frames.encode_response(response),
            frames.ResponseFrame(2, response),
        ),
        (frames.encode_cancel(1, 2, "echo"), frames.CancelFrame(2)),
    ):
        assert frames.decode(frame) == value
        for end in range(len(frame)):
            with pytest.raises(Malformed):
                frames.decode(frame[:end])


def test_a_request_must_be_on_its_own_channel():
    frame = frames.encode_request(request(service="one"))
    with pytest.raises(Malformed):
        frames.decode(frame.replace(b"one", b"two"))


@given(st.integers(0x0F, 0x17), st.binary(), st.integers(32, 80), st.binary(max_size=3))
def test_garbled_frames_raise_only_malformed(kind, noise, at, patch):
    good = frames.encode_request(request(b"body", (("name", b"value"),)))
    for rest in (noise, good[1:32] + noise, good[1:at] + patch + good[at + len(patch) :]):
        with suppress(Malformed):
            frames.decode(bytes([kind]) + rest)


@given(st.permutations([0, 0, 1, 2, 2, 3]))
def test_fragments_may_come_in_any_order_and_twice(order):
    response = Response(0x8001, bytes(range(250)) * 50, (("name", b"value"),))
    parts, reassembly = pieces(response), fragments.Reassembly()
    for count, index in enumerate(order, 1):
        complete = len(set(order[:count])) == 4
        assert reassembly.add(parts[index]) == (response if complete else None)


def fragment(total, index, body, status=OK):
    place = total.to_bytes(4, "little") + index.to_bytes(2, "little")
    return Response(status, body, ((fragments.HEADER, place),))


@pytest.mark.parametrize(
    "bad",
    [
        fragment(9001, 1, bytes(4096)),
        fragment(9000, 1, bytes(4095)),
        fragment(9000, 3, b""),
        fragment(9000, 0, b"x" * 4096),
        fragment(9000, 1, bytes(4096), status=6),
        Response(OK, bytes(4096), ((fragments.HEADER, b"short"),)),
    ],
)
def test_a_fragment_that_does_not_fit_is_refused(bad):
    reassembly = fragments.Reassembly()
    reassembly.add(fragment(9000, 0, bytes(4096)))
    with pytest.raises(Malformed):
        reassembly.add(bad)


def test_oversized_and_nested_responses_are_refused():
    inner = frames.encode_response(fragment(1, 0, b"x"))
    for bad in (fragment(2**20 + 1, 0, bytes(4096)), fragment(len(inner), 0, inner)):
        with pytest.raises(Malformed):
            fragments.Reassembly().add(bad)
