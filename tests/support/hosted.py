"""Stand-ins on loopback for hosted facilitators and RPC nodes, written from their documentation.

Each stand-in is a function from a request to a reply, which `serving` puts behind HTTP. The
facilitators pass the real work to the x402 package's facilitator, and the RPC nodes to anvil.
"""

import base64
import json
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

KEY_ID = "6f1c0d52-0000-4000-8000-000000000000"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"] or 0))
        status, reply, *headers = self.server.answer(self, json.loads(data) if data else None)
        data = json.dumps(reply).encode()
        with suppress(OSError):  # The caller may have stopped waiting.
            self.send_response(status)
            for name, value in (*headers, ("content-length", str(len(data)))):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(answer):
    """Yield a URL at which `answer(request, body)` gives a status, a JSON value and any headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _HostedFacilitator:
    """`calls` counts the requests by route, and `outcomes` holds each settlement by its body."""

    path = ""

    def __init__(self, facilitator):
        self.work, self.key = facilitator.work, ed25519.Ed25519PrivateKey.generate()
        self.calls, self.outcomes = Counter(), {}

    def configure(self, daemon, url):
        (daemon.directory / "api.key").write_text(self.secret + "\n")
        daemon.payments["facilitator_url"] = url + self.path
        auth = {"kind": self.kind, "key_id": KEY_ID, "key_file": "api.key"}
        daemon.payments["facilitator_auth"] = auth

    def claims(self, request, issuer, required):
        """Return the claims of the request's token, or None if the token is not valid."""
        token = (request.headers["authorization"] or "").removeprefix("Bearer ")
        with suppress(jwt.InvalidTokenError):
            options = {"require": ["exp", *required]}
            claims = jwt.decode(token, self.key.public_key(), ["EdDSA"], options, issuer=issuer)
            if claims["sub"] == jwt.get_unverified_header(token)["kid"] == KEY_ID:
                return claims
        return None


class Coinbase(_HostedFacilitator):
    """Coinbase's facilitator. The first reply to each settlement says that it is pending."""

    kind, path = "cdp", "/platform/v2/x402"
    has_billing = True

    @property
    def secret(self):
        pair = self.key.private_bytes_raw() + self.key.public_key().public_bytes_raw()
        return base64.b64encode(pair).decode()

    def __call__(self, request, body):
        route = request.path.removeprefix(self.path + "/")
        self.calls[route] += 1
        uri = f"{request.command} {request.headers['host']}{request.path}"
        if (self.claims(request, "cdp", ["nbf"]) or {}).get("uris") != [uri]:
            return 401, {"errorType": "unauthorized"}
        if route == "supported":
            return 200, self.work(route, body)
        if route == "settle" and not self.has_billing:
            return 402, {"errorType": "payment_method_required"}
        if reason := self._refusal(body["paymentPayload"]["payload"]["authorization"]):
            if route == "verify":
                return 400, {"isValid": False, "invalidReason": reason}
            return 400, {"success": False, "errorReason": reason}
        if route == "verify":
            return 200 if (verdict := self.work(route, body))["isValid"] else 400, verdict
        if outcome := self.outcomes.get(json.dumps(body)):
            return 200, outcome
        if not (outcome := self.work(route, body))["success"]:
            return 400, outcome
        self.outcomes[json.dumps(body)] = outcome
        return 500, outcome | {"success": False, "errorReason": "settlement_pending"}

    @staticmethod
    def _refusal(authorization):
        if authorization["from"].lower() == authorization["to"].lower():
            return "self_send_not_allowed"
        return "amount_too_low" if int(authorization["value"]) < 1000 else None


class PayAI(_HostedFacilitator):
    """PayAI's facilitator. A settlement is pending, then a duplicate, and only then has ended."""

    kind = "payai"

    def __init__(self, facilitator):
        super().__init__(facilitator)
        self._repeats, self._token_ids = Counter(), set()

    @property
    def secret(self):
        form = serialization.Encoding.DER, serialization.PrivateFormat.PKCS8
        der = self.key.private_bytes(*form, serialization.NoEncryption())
        return "payai_sk_" + base64.b64encode(der).decode()

    def __call__(self, request, body):
        route = request.path.removeprefix("/")
        self.calls[route] += 1
        if route != "supported":  # That route is public.
            claims = self.claims(request, "payai-merchant", ["iat", "jti"])
            if claims is None or claims["jti"] in self._token_ids:
                return 401, {}
            self._token_ids.add(claims["jti"])
        if route != "settle":
            return 200, self.work(route, body)
        self._repeats[key := json.dumps(body)] += 1
        if self._repeats[key] == 1:
            return 200, {"success": False, "errorReason": "settlement_pending", "transaction": ""}
        if self._repeats[key] == 2:
            return 409, {"success": False, "errorReason": "duplicate_settlement"}
        if key not in self.outcomes:
            self.outcomes[key] = self.work(route, body)
        return 200, self.outcomes[key]


class RpcNode:
    """A node with no limits. `calls` lists each call as its method and parameters."""

    def __init__(self, chain):
        self.chain, self.calls = chain, []

    def __call__(self, request, body):
        method, params = body["method"], body["params"]
        self.calls.append((method, params))
        return self.limit(method, params) or (200, {"result": self.chain.rpc(method, *params)})

    def limit(self, method, params):
        """Return the reply to a call that this kind of node does not simply pass on."""

    def spans(self):
        return [_span(params) for method, params in self.calls if method == "eth_getLogs"]


def _span(params):
    return int(params[0]["toBlock"], 16) - int(params[0]["fromBlock"], 16) + 1


class Alchemy(RpcNode):
    """Alchemy's free tier: logs of 10 blocks, and a pause of 1 s after every `burst` calls."""

    burst = 12
    too_early = 0  # The number of calls that came before a Retry-After had passed.
    _paused_until = 0

    def limit(self, method, params):
        if time.monotonic() < self._paused_until:
            self.too_early += 1
        elif len(self.calls) % self.burst == 0:
            self._paused_until = time.monotonic() + 1
        elif method == "eth_getLogs" and _span(params) > 10:
            return 400, {"error": {"code": -32600, "message": "up to a 10 block range"}}
        else:
            return None
        return 429, {"error": {"code": 429}}, ("retry-after", "1")


class QuickNode(RpcNode):
    """QuickNode's free tier, which gives the logs of 5 blocks."""

    def limit(self, method, params):
        if method == "eth_getLogs" and _span(params) > 5:
            return 413, {"error": {"code": -32615, "message": "limited to a 5 range"}}
        return None


class PublicNode(RpcNode):
    """A node that refuses old logs, and whose `latest` is behind its receipts, as on Base."""

    lag_blocks = 2

    def limit(self, method, params):
        head = int(self.chain.rpc("eth_blockNumber"), 16) - self.lag_blocks
        if method == "eth_getBlockByNumber" and params[0] == "latest":
            return 200, {"result": self.chain.rpc(method, hex(max(head, 0)), False)}
        if method == "eth_getLogs" and int(params[0]["fromBlock"], 16) < head - 60:
            return 403, {}
        return None
