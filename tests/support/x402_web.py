"""The x402 package's own client and server, and a proxy that loses replies, all on loopback."""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.support.chain import ASSET, NETWORK, USDC
from tests.support.daemon import eventually, service
from tests.support.servers import free_tcp_port

PRICE = 2500


def decoded(header):
    return json.loads(base64.b64decode(header))


def encoded(document):
    return base64.b64encode(json.dumps(document).encode()).decode()


def with_paywall(daemon, **keys):
    """Sell all of a daemon's services at its paywall, whose address becomes `daemon.url`."""
    listen = f"127.0.0.1:{free_tcp_port()}"
    daemon.paywall = {"listen": listen, "services": [s["id"] for s in daemon.services], **keys}
    daemon.url = f"http://{listen}"
    return daemon


def token_service(name, wallet, price=(), **keys):
    price = {**USDC, "amount": str(PRICE), "pay_to": wallet.address, **dict(price)}
    return service(name, **keys) | {"price": price}


def official_client(wallet):
    from eth_account import Account
    from x402 import x402ClientSync
    from x402.mechanisms.evm import EthAccountSigner
    from x402.mechanisms.evm.exact import ExactEvmScheme

    signer = EthAccountSigner(Account.from_key(wallet.key))
    return x402ClientSync().register(NETWORK, ExactEvmScheme(signer))


def payment_for(wallet, url, prompt, identifier=None):
    """Ask for the price, and return the header with which the official client would pay it."""
    from x402.extensions.payment_identifier import append_payment_identifier_to_extensions
    from x402.http.utils import decode_payment_required_header, encode_payment_signature_header

    answer = http.post(url, content=prompt)
    assert answer.status_code == 402, answer.text
    required = decode_payment_required_header(answer.headers["payment-required"])
    if identifier is not None:
        append_payment_identifier_to_extensions(required.extensions, identifier)
    payload = official_client(wallet).create_payment_payload(required)
    return {"payment-signature": encode_payment_signature_header(payload)}


def to_end(response):
    """Follow a 202 to the answer that it promises."""
    while response.status_code == 202:
        response = http.get(response.headers["location"], headers={"prefer": "wait=20"})
    return response


# This client keeps no connection, because tests kill the servers.
http = httpx.Client(timeout=60, trust_env=False, verify=False, headers={"connection": "close"})


@contextmanager
def official_server(facilitator, payee):
    """Run FastAPI behind the x402 middleware. Yields its URL, and the requests that it served."""
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from x402 import x402ResourceServer
    from x402.http import FacilitatorConfig, HTTPFacilitatorClient
    from x402.http.middleware.fastapi import payment_middleware
    from x402.mechanisms.evm.exact import ExactEvmServerScheme

    server = x402ResourceServer(HTTPFacilitatorClient(FacilitatorConfig(url=facilitator.url)))
    server.register(NETWORK, ExactEvmServerScheme())
    price = {"amount": str(PRICE), "asset": ASSET, "extra": {"name": "USDC", "version": "2"}}
    option = {"scheme": "exact", "payTo": payee.address, "price": price, "network": NETWORK}
    app, served = FastAPI(), []
    routes = {f"{method} /paid/*": {"accepts": option} for method in ("GET", "POST")}
    app.middleware("http")(payment_middleware(routes, server))

    @app.api_route("/{kind}/{name}", methods=["GET", "POST"])
    async def answer(name: str, request: Request):
        served.append((name, request.headers.get("content-type"), body := await request.body()))
        if status := {"moved": 307, "later": 202}.get(name):
            return Response(name, status, {"location": request.query_params["to"]})
        if name == "broken":
            return Response("out of order", 500)
        return Response(bytes(range(256)) * 1000 if name == "binary" else b"got " + body)

    port = free_tcp_port()
    running = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_level="critical"))
    (thread := threading.Thread(target=running.run, daemon=True)).start()
    try:
        eventually(lambda: running.started)
        yield f"http://127.0.0.1:{port}", served
    finally:
        running.should_exit = True
        thread.join(30)


class _Forwarding(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, payment = self.server, self.headers["payment-signature"]
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        proxy.paths.append(self.path)
        if payment is not None:
            proxy.payments.append(payment)
            if proxy.before():
                return
        with suppress(OSError):
            upstream = HTTPConnection(proxy.target, timeout=60)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            data = reply.read()
            upstream.close()
            if payment is not None and proxy.after():
                return
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_POST = do_GET


@contextmanager
def http_proxy(url):
    """Forward requests to `url`, and record them in `paths` and their payments in `payments`.

    `before` is called when a paid request has arrived, and `after` when its reply has. If either
    returns true, the connection is dropped there.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Forwarding) as proxy:
        proxy.target = url.removeprefix("http://")
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        proxy.payments, proxy.paths = [], []
        proxy.before = proxy.after = lambda: False
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
