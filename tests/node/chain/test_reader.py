"""The reader against anvil, directly and through a server with a hosted node's limits."""

import json
import logging
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio

from tallynode.node.chain import http as http_module
from tallynode.node.chain import rpc
from tallynode.node.chain.authorization import Expired, Pending, Used, authorization_status
from tallynode.node.chain.http import Http, NoReply
from tallynode.node.chain.reader import (
    ChainUnavailable,
    SearchCursor,
    SearchUnfinished,
    TokenTransfer,
    WrongChain,
)
from tallynode.node.chain.rpc import RpcChain
from tallynode.node.chain.wallet import KeySigner
from tallynode.wire.payments import evm
from tallynode.wire.payments.x402 import Requirements
from tests.support import hosted as stand_ins
from tests.support.chain import ASSET, NETWORK, TOKEN

SECRET = "k3y-in-the-url"


@pytest.fixture
async def http():
    async with Http() as opened:
        yield opened


class RpcProxy(BaseHTTPRequestHandler):
    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, body = self.server.answer(call["method"], call["params"]) or (200, None)
        if body is None:
            body = {"result": self.server.chain.rpc(call["method"], *call["params"])}
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hosted(chain):
    """Passes calls on to the chain, but for those that `answer` gives a status and body for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RpcProxy) as server:
        server.chain, server.url = chain, f"http://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def authorize(chain, life=600):
    payer, payee, now = chain.wallet(1000), chain.wallet(), chain.time()
    nonce = "0x" + os.urandom(32).hex()
    authorization = evm.Authorization(
        payer.address, payee.address, 250, now - 60, now + life, nonce
    )
    return payer, authorization, await KeySigner(payer.key).sign(TOKEN, authorization)


async def test_what_the_facilitator_settles_is_found_with_its_depth(chain, facilitator, http):
    reader = RpcChain(http, NETWORK, chain.url)
    _, authorization, signature = await authorize(chain)
    assert await authorization_status(reader, ASSET, authorization) == Pending()
    terms = Requirements("exact", NETWORK, "250", ASSET, authorization.payee, 60)
    payload = json.loads(evm.write_payload(terms, authorization, signature))
    payload["accepted"]["extra"] = {"name": "USDC", "version": "2"}
    body = json.dumps({"paymentPayload": payload, "paymentRequirements": payload["accepted"]})
    reply = await http.request("POST", facilitator.url + "/settle", body=body.encode(), timeout=60)
    sent = json.loads(reply.body)["transaction"]
    block = int(chain.rpc("eth_getTransactionReceipt", sent)["blockNumber"], 16)
    chain.mine(5)
    other = chain.send("mint(address,uint256)", authorization.payer, 1)
    for hint in (None, sent, other, "0x" + "5e" * 32, "not a hash"):
        status = await authorization_status(reader, ASSET, authorization, hints=[hint])
        assert status.transfer == TokenTransfer(
            sent, authorization.payer, authorization.payee, 250, block
        )
    for depth, is_confirmed in ((7, True), (1000, False)):
        status = await authorization_status(reader, ASSET, authorization, depth, hints=[sent])
        assert status.is_confirmed == is_confirmed
    assert [
        await reader.balance(ASSET, who) for who in (authorization.payer, authorization.payee)
    ] == [751, 250]
    assert await reader.transfer(ASSET, sent, "0x" + "00" * 32) is None
    assert await reader.transfer(ASSET, sent, authorization.nonce, authorization.payee) is None
    assert await reader.transfer(authorization.payee, sent, authorization.nonce) is None


async def test_expiry_goes_by_the_time_of_a_block_that_is_deep_enough(chain, http):
    reader = RpcChain(http, NETWORK, chain.url)
    _, authorization, signature = await authorize(chain)
    with chain.ahead(700):
        assert isinstance(await authorization_status(reader, ASSET, authorization), Expired)
        assert await authorization_status(reader, ASSET, authorization, 50) == Pending()
        chain.mine(50)
        assert isinstance(await authorization_status(reader, ASSET, authorization, 50), Expired)
    assert await authorization_status(reader, ASSET, authorization) == Pending()
    chain.execute(authorization, signature)


async def test_a_cancelled_authorization_counts_as_expired(chain, http):
    from eth_account import Account

    payer, authorization, _ = await authorize(chain)
    kinds = [{"name": "authorizer", "type": "address"}, {"name": "nonce", "type": "bytes32"}]
    signed = Account.sign_typed_data(
        payer.key,
        evm.typed_data(TOKEN, authorization)["domain"],
        {"CancelAuthorization": kinds},
        {"authorizer": authorization.payer, "nonce": authorization.nonce},
    )
    function = "cancelAuthorization(address,bytes32,uint8,bytes32,bytes32)"
    chain.send(function, authorization.payer, authorization.nonce, signed.v, signed.r, signed.s)
    reader = RpcChain(http, NETWORK, chain.url)
    assert await authorization_status(reader, ASSET, authorization) == Expired(
        "the authorization was cancelled"
    )
    assert await authorization_status(reader, ASSET, authorization, 1000) == Pending()


@pytest.mark.parametrize("status", [200, 400])
async def test_an_old_transfer_is_found_through_a_cap_on_log_queries(chain, hosted, http, status):
    spans = []

    def capped(method, params):
        if method == "eth_getLogs":
            spans.append(int(params[0]["toBlock"], 16) - int(params[0]["fromBlock"], 16) + 1)
            return spans[-1] > 10 and (status, {"error": {"code": -32005, "message": "too wide"}})
        return None

    hosted.answer = capped
    _, authorization, signature = await authorize(chain)
    with chain.ahead(100):
        began = chain.time()
        chain.mine(25)
        sent = chain.execute(authorization, signature)
        chain.mine(150)
        status = await authorization_status(
            RpcChain(http, NETWORK, hosted.url), ASSET, authorization, since=began
        )
    assert isinstance(status, Used) and status.transfer.transaction == sent
    assert 3 <= spans.count(10) < 10  # It went forwards from `since`, and not back from the head.


@pytest.mark.parametrize(
    ("method", "answer", "cause"),
    [
        ("eth_chainId", (200, {"result": "0x1"}), "leads to eip155:1"),
        ("eth_call", (200, {"result": "0x"}), "no such token"),
        ("eth_call", (200, {"error": {"code": -32000, "message": SECRET}}), "code -32000"),
        ("eth_call", (200, {}), "cannot be read"),
        ("eth_call", (200, b"[" * 100_000), "cannot be read"),
        ("eth_call", (200, b" " * (http_module.MAX_REPLY_BYTES + 1)), "longer than"),
        ("eth_call", (429, SECRET.encode()), "HTTP 429"),
        ("eth_call", (307, b""), "HTTP 307"),
        ("eth_getBlockByNumber", (200, {"result": None}), "does not have the block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_answer_decides_nothing(hosted, http, caplog, method, answer, cause):
    caplog.set_level(logging.DEBUG)
    hosted.answer = lambda called, params: called == method and answer
    expired = evm.Authorization(ASSET, ASSET, 1, 0, 1, "0x" + "00" * 32)
    with pytest.raises(ChainUnavailable, match=cause) as raised:
        await authorization_status(RpcChain(http, NETWORK, hosted.url), ASSET, expired)
    assert isinstance(raised.value, WrongChain) == (method == "eth_chainId")
    assert SECRET not in str(raised.value) + caplog.text


async def test_a_silent_server_and_a_closed_port_are_told_apart(http):
    with trio.socket.socket() as server:
        await server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}/{SECRET}"
        with pytest.raises(NoReply, match="no connection") as closed:
            await http.request("GET", url)
        server.listen()
        with pytest.raises(NoReply, match="no reply") as silent:
            await http.request("GET", url, timeout=0.05)
    assert (closed.value.sent, silent.value.sent) == (False, True)
    assert SECRET not in str(closed.value)


def test_topics_and_selectors_follow_from_their_signatures():
    for value, signature in (
        (rpc.BALANCE_OF, "balanceOf(address)"),
        (rpc.AUTHORIZATION_STATE, "authorizationState(address,bytes32)"),
        (rpc.TRANSFER, "Transfer(address,address,uint256)"),
        (rpc.USED, "AuthorizationUsed(address,bytes32)"),
        (rpc.CANCELED, "AuthorizationCanceled(address,bytes32)"),
    ):
        assert evm.keccak(signature.encode()).hex().startswith(value[2:])


@pytest.mark.parametrize(
    ("name", "value"),
    [("HTTPS_PROXY", f"ftp://{SECRET}@127.0.0.1"), ("SSL_CERT_FILE", f"/absent/{SECRET}")],
)
async def test_an_unusable_environment_is_no_reply(http, monkeypatch, name, value):
    monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv(name, value)
    with trio.socket.socket() as closed, pytest.raises(NoReply, match="environment") as raised:
        await closed.bind(("127.0.0.1", 0))
        await http.request("GET", f"https://127.0.0.1:{closed.getsockname()[1]}/")
    assert SECRET not in str(raised.value)


async def test_a_search_keeps_its_place_and_the_span_that_worked(chain, http, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_LOG_QUERIES", 4)
    _, authorization, signature = await authorize(chain)
    node, cursor = stand_ins.QuickNode(chain), SearchCursor()
    with stand_ins.serving(node) as url:
        status = partial(authorization_status, RpcChain(http, NETWORK, url), ASSET, authorization)
        assert await status(cursor=cursor) == Pending()
        chain.mine(22)
        sent = chain.execute(authorization, signature)
        chain.mine(200)
        with pytest.raises(SearchUnfinished):
            await status(cursor=cursor)
        assert (await status(cursor=cursor)).transfer.transaction == sent
        queries = node.spans()
        assert queries[1:] in ([100, 10] + [5] * count for count in range(5, 9))
        await status(cursor=cursor)
    assert node.spans() == queries  # The receipt of the transaction that was found is enough.


async def test_a_cursor_that_has_passed_the_transfer_starts_again(chain, http):
    _, authorization, signature = await authorize(chain)
    sent = chain.execute(authorization, signature)
    chain.mine(2)
    reader = RpcChain(http, NETWORK, chain.url)
    cursor = SearchCursor((await reader.block()).number)
    with pytest.raises(ChainUnavailable, match="shows no transfer"):
        await authorization_status(reader, ASSET, authorization, cursor=cursor)
    status = await authorization_status(reader, ASSET, authorization, cursor=cursor)
    assert status.transfer.transaction == sent


async def test_a_node_that_is_behind_and_refuses_old_logs(chain, http):
    _, authorization, signature = await authorize(chain)
    chain.mine(100)
    node = stand_ins.PublicNode(chain)
    with stand_ins.serving(node) as url:
        status = partial(authorization_status, RpcChain(http, NETWORK, url), ASSET, authorization)
        sent = chain.execute(authorization, signature)
        node.lag_blocks = 50
        assert not (await status(hints=[sent])).is_confirmed
        node.lag_blocks = 0
        assert (await status()).transfer.transaction == sent
        chain.mine(100)
        assert (await status(hints=[sent])).is_confirmed
        with pytest.raises(ChainUnavailable, match="HTTP 403"):
            await status()
        both = RpcChain(http, NETWORK, url, chain.url)
        assert (await authorization_status(both, ASSET, authorization)).transfer.transaction == sent


async def test_block_tags(chain, http):
    _, authorization, signature = await authorize(chain)
    sent, reader = chain.execute(authorization, signature), RpcChain(http, NETWORK, chain.url)
    # anvil's safe block is 32 behind its newest, and its finalized block is 64 behind.
    for expected in ([False, False], [True, False], [True, True]):
        assert expected == [
            (await authorization_status(reader, ASSET, authorization, t, hints=[sent])).is_confirmed
            for t in ("safe", "finalized")
        ]
        chain.mine(33)


async def test_a_rate_limit_is_waited_out(chain, http):
    node = stand_ins.Alchemy(chain)
    node.burst = 3
    with stand_ins.serving(node) as url:
        reader = RpcChain(http, NETWORK, url)
        for _ in range(3):
            await reader.block()
    assert (len(node.calls), node.too_early) == (5, 0)


async def test_a_node_that_asks_for_a_long_pause_is_left_alone(chain, http):
    calls = []
    with stand_ins.serving(lambda *_: calls.append(1) or (429, {}, ("retry-after", "200"))) as url:
        alone = RpcChain(http, NETWORK, url)
        for _ in range(3):
            with pytest.raises(ChainUnavailable, match="HTTP 429") as raised:
                await alone.block()
        assert len(calls) == 1 and raised.value.wait_secs > 100
        assert await RpcChain(http, NETWORK, url, chain.url).block()
