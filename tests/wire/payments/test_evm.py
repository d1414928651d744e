import json

import pytest
from attrs import evolve
from eth_account.messages import encode_typed_data
from hypothesis import given, settings
from hypothesis import strategies as st

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import evm
from tallynode.wire.payments.x402 import Payload
from tests.support.chain import TOKEN
from tests.support.external import vector

ADDRESSES = st.binary(min_size=20, max_size=20).map(lambda raw: "0x" + raw.hex())
WORDS = st.integers(0, 2**256 - 1)
NONCES = WORDS.map(lambda number: f"0x{number:064x}")


@pytest.fixture
def captured():
    found = vector("payments/captured/evm.json")
    request = json.loads(found["facilitator"][1]["request"])
    return found | {"payload": json_codec.encode(request["paymentPayload"])}


def test_nets_payment_is_written_again_byte_for_byte(captured):
    payment = json_codec.decode(captured["payload"], Payload)
    authorization = evm.read_authorization(payment)
    signature = bytes.fromhex(payment.payload["signature"][2:])
    ((quote_id, record),) = captured["engine_store"]["quotes"].items()
    assert evm.typed_data(TOKEN, authorization) == captured["typed_data"]
    assert evm.write_payload(payment.accepted, authorization, signature) == captured["payload"]
    assert (
        evm.payment_nonce(quote_id, authorization.payer)
        == authorization.nonce
        != evm.refund_nonce(quote_id)
    )
    assert evm.replay_key(payment) == record["payload_hash"]


@settings(max_examples=15)
@given(st.builds(evm.Authorization, ADDRESSES, ADDRESSES, WORDS, WORDS, WORDS, NONCES), st.text())
def test_digest_and_checksum_are_those_of_eth_account(authorization, name):
    from eth_utils import keccak, to_checksum_address

    token = evolve(TOKEN, name=name)
    theirs = encode_typed_data(full_message=evm.typed_data(token, authorization))
    assert evm.signing_digest(token, authorization) == keccak(b"\x19" + b"".join(theirs))
    assert evm.checksummed(authorization.payer) == to_checksum_address(authorization.payer)


@pytest.mark.parametrize(
    "text", [TOKEN.address.replace("fCD", "fcD"), TOKEN.address[:-1], TOKEN.address + "\n", ""]
)
def test_a_mistyped_address_is_refused(text):
    with pytest.raises(ValueError, match=r"checksum|40 hex"):
        evm.checksummed(text)


@pytest.mark.parametrize(
    "change", [{"value": 5}, {"value": "9" * 78}, {"value": "-1"}, {"nonce": "0x1"}, {"to": None}]
)
def test_a_malformed_authorization_is_refused(captured, change):
    payment = json_codec.decode(captured["payload"], Payload)
    payment.payload["authorization"] |= change
    with pytest.raises(Malformed):
        evm.read_authorization(payment)
