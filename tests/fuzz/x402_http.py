"""Fuzz targets for the headers of x402 over HTTP. The JSON inside each header is mutated too."""

import base64
from functools import partial

from tallynode.wire import json_codec
from tallynode.wire.payments import evm, exact, http
from tallynode.wire.payments.x402 import Payload, Requirements
from tests.fuzz import mutations
from tests.fuzz.harness import Target

_ADDRESS = "0x" + "11" * 20
_PRICE = Requirements("exact", "eip155:1", "5", _ADDRESS, _ADDRESS, 60, {"name": "USDC"})
_SIGNED = evm.Authorization(_ADDRESS, _ADDRESS, 5, 0, 60, "0x" + "22" * 32)
_EXTENSIONS = {http.IDENTIFIER: http.with_identifier(http.identifier_extension(), "i" * 16)}
_PAYMENT = json_codec.parse(evm.write_payload(_PRICE, _SIGNED, bytes(65)))
_URLS = dict.fromkeys(("state_url", "events_url", "result_url"), "http://127.0.0.1/a")
_STATUS = http.TaskStatus(state="failed", charged="0", refund=http.TaskRefund("5", "0x1"), **_URLS)


def _read(kind, data):
    return http.read_header(base64.b64encode(data).decode(), kind)


def _payment(data):
    signature = _read(http.PaymentSignature, data)
    payload = Payload(2, json_codec.convert(signature.accepted, Requirements), signature.payload)
    http.identifier_in(signature)
    exact.replay_key(payload)
    exact.objection(payload, 0)


def _target(parse, document):
    return Target(parse, [json_codec.encode(document)], mutations.as_json)


TARGETS = {
    "x402_header": Target(
        lambda data: http.read_header(data.decode("latin-1"), http.TaskStatus),
        [http.write_header(_STATUS).encode()],
    ),
    "x402_payment": _target(_payment, _PAYMENT | {"extensions": _EXTENSIONS}),
    "x402_challenge": _target(
        partial(_read, http.PaymentRequired),
        {"x402Version": 2, "accepts": [_PRICE], "extensions": _EXTENSIONS},
    ),
    "x402_response": _target(
        partial(_read, http.PaymentResponse), http.PaymentResponse(True, "0x1", "eip155:1")
    ),
    "x402_task": _target(partial(_read, http.TaskStatus), _STATUS),
}
