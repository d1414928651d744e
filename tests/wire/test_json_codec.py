import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a":1,"a":1}', "repeats a key"),
        (b'[{"a":1,"\\u0061":2}]', "repeats a key"),
        (b'"\\ud83d"', "not valid Unicode"),
        (b'{"\\ude00":1}', "not valid Unicode"),
        (b'"\xed\xa0\xbd"', "not valid Unicode"),
        (b'"\xff"', "not valid Unicode"),
        (b"NaN", "not JSON"),
        (b"[-Infinity]", "not JSON"),
        (b"1e999", "out of range"),
        (b"18446744073709551616", "64 bits"),
        (b"-9223372036854775809", "64 bits"),
        (b"9" * 8000, "64 bits"),
        (b"[" * 65 + b"]" * 65, "nested"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "nested"),
        (b"[" * 100_000, "nested"),
        (b'"\n"', "control character"),
        (b"1 2", "Extra data"),
        (b"", "Expecting value"),
    ],
    ids=lambda text: ascii(text[:16]),
)
def test_what_python_would_take_and_net_would_not(data, cause):
    with pytest.raises(Malformed, match=cause):
        json_codec.parse(data)


@pytest.mark.parametrize(
    "data",
    [
        b"[18446744073709551615,-9223372036854775808]",
        b"[" * 64 + b"]" * 64,
        b"[" + b"[]," * 100 + b'"[[[["]',
        b' {\r\n"a" : "\\ud83d\\ude00\\\\ud83d\\/" }\t',
        b"1.5",
    ],
    ids=lambda text: ascii(text[:16]),
)
def test_what_is_just_within_the_rules(data):
    assert json_codec.parse(data) == json.loads(data)


@pytest.mark.parametrize("data", [b"1.0", b"true", b'"1"', b"-1", b"null"])
def test_nothing_is_coerced_to_a_number(data):
    with pytest.raises(Malformed):
        json_codec.decode(data, json_codec.U64)


@given(VALUES)
def test_json_is_written_compactly_in_raw_utf8(value):
    style = {"separators": (",", ":"), "ensure_ascii": False}
    assert json_codec.encode(value) == json.dumps(value, **style).encode()
    assert json_codec.canonical(value) == json.dumps(value, sort_keys=True, **style).encode()
    assert json_codec.parse(json.dumps(value).encode()) == value
