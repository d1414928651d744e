"""The facilitator's client: its tokens, the redirects it follows, and how it reads an error."""

import base64
import json
import time
from collections import Counter

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from tallynode.config.facilitator import read_facilitator
from tallynode.config.model import FacilitatorSettings
from tallynode.config.table import Table
from tallynode.node.chain.http import HttpReply
from tallynode.node.settlement.settler import Undecided
from tallynode.node.settlement.x402.facilitator import (
    AccountFault,
    Facilitator,
    SettlementFailed,
    SettlementPending,
)
from tallynode.node.settlement.x402.tokens import sign_token

CDP_HOST, CDP_PATH = "api.cdp.coinbase.com", "/platform/v2/x402"
SUPPORTED = HttpReply(200, b'{"kinds": []}')


def cdp_secret(form):
    if form == "ed25519":
        key = ed25519.Ed25519PrivateKey.generate()
        pair = key.private_bytes_raw() + key.public_key().public_bytes_raw()
        return key, base64.b64encode(pair).decode()
    key = ec.generate_private_key(ec.SECP256R1())
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    text = key.private_bytes(*pem, serialization.NoEncryption()).decode()
    return key, text.replace("\n", "\\n") if form == "escaped pem" else text


def cdp_settings(directory, secret):
    (directory / "cdp.key").write_text(secret)
    auth = {"kind": "cdp", "key_id": "organizations/o/apiKeys/k", "key_file": "cdp.key"}
    keys = {"facilitator_url": f"https://{CDP_HOST}{CDP_PATH}/", "facilitator_auth": auth}
    return read_facilitator(Table(directory / "node.toml", keys))


def client(settings, *replies):
    """Return a client that gets these replies in turn, and the list of its URLs and tokens."""
    requests, replies = [], list(replies)

    async def web(method, url, *, body, headers, timeout):
        requests.append((url, headers.get("authorization")))
        return replies.pop(0)

    return Facilitator(settings, web, Counter(), time.time_ns), requests


@pytest.mark.parametrize("form", ["ed25519", "pem", "escaped pem"])
def test_the_token_for_coinbase_is_what_its_own_sdk_makes(tmp_path, form):
    from cdp.auth.utils.jwt import JwtOptions, generate_jwt

    key, secret = cdp_secret(form)
    settings = cdp_settings(tmp_path, secret)

    def opened(token):
        header = jwt.get_unverified_header(token)
        nonce = header.pop("nonce")
        claims = jwt.decode(token, key.public_key(), [header["alg"]])
        return header, len(nonce), nonce.isdigit(), claims

    for method, route in (("GET", "supported"), ("POST", "verify"), ("POST", "settle")):
        options = JwtOptions(
            api_key_id=settings.auth.key_id,
            api_key_secret=secret,
            request_method=method,
            request_host=CDP_HOST,
            request_path=f"{CDP_PATH}/{route}",
        )
        theirs = opened(generate_jwt(options))
        ours = sign_token(settings.auth, method, f"{settings.url}/{route}", theirs[-1]["nbf"])
        assert opened(ours) == theirs
    assert "PRIVATE" not in repr(settings)


async def test_a_redirect_within_the_origin_gets_a_token_for_the_new_path(tmp_path):
    moved = HttpReply(308, b"", location="/v3/supported")
    facilitator, requests = client(cdp_settings(tmp_path, cdp_secret("pem")[1]), moved, SUPPORTED)
    await facilitator.supported()
    claims = jwt.decode(requests[1][1].split()[1], options={"verify_signature": False})
    assert claims["uris"] == [f"GET {CDP_HOST}/v3/supported"]


@pytest.mark.parametrize(
    ("token", "target", "is_followed"),
    [
        (None, "https://b.invalid", True),
        ("t0ken", "https://b.invalid", False),
        ("t0ken", "https://a.invalid:8443", False),
        (None, "http://b.invalid", False),
        (None, "http://localhost", False),
    ],
)
async def test_a_redirect_elsewhere_is_followed_or_named(token, target, is_followed):
    moved = HttpReply(308, b"", location=f"{target}/s3cret/supported")
    settings = FacilitatorSettings("https://a.invalid/s3cret", token)
    facilitator, requests = client(settings, moved, SUPPORTED)
    if is_followed:
        await facilitator.supported()
        assert requests[1] == (moved.location, None)
    else:
        with pytest.raises(Undecided, match=f"redirects to '{target}/.../supported'"):
            await facilitator.supported()
        assert len(requests) == 1


async def test_redirects_in_a_circle_end():
    moved = HttpReply(307, b"", location="supported")
    facilitator, _ = client(FacilitatorSettings("https://a.invalid"), *[moved] * 4)
    with pytest.raises(Undecided, match="more than 3 times"):
        await facilitator.supported()


@pytest.mark.parametrize(
    ("status", "reply", "kind"),
    [
        (401, "Unauthorized", AccountFault),
        (403, {"errorType": "forbidden"}, AccountFault),
        (402, {"errorType": "payment_method_required"}, AccountFault),
        # A payer must not be able to stop this node's quotes.
        (403, {"errorType": "kyt_risk_detected"}, SettlementFailed),
        (402, {"success": False, "errorReason": "insufficient_funds"}, SettlementFailed),
        (400, {"errorType": "invalid_request"}, SettlementFailed),
        (409, {"success": False, "errorReason": "duplicate_settlement"}, SettlementPending),
        (500, {"success": False, "errorReason": "settlement_pending"}, SettlementPending),
        (500, {"errorType": "internal_server_error"}, Undecided),
        (503, "<html>", Undecided),
    ],
)
async def test_whose_fault_an_error_is(status, reply, kind):
    answer = HttpReply(status, json.dumps(reply).encode())
    facilitator, _ = client(FacilitatorSettings("https://a.invalid"), answer)
    with pytest.raises(Undecided) as raised:
        await facilitator.settle(b"{}", b"{}", "eip155:1", 1)
    assert type(raised.value) is kind
