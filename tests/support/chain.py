"""A real chain on loopback: anvil, an EIP-3009 token, and the x402 package's facilitator.

The chain has Base's chain id, and the token has USDC's address, because Net sells for no other
token. All the keys are public. The tests share one chain, so each test takes wallets of its own.
"""

import json
import socket
import subprocess
import threading
import time
from collections import defaultdict, deque
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from attrs import frozen

from tallynode.node.chain.wallet import KeySigner
from tallynode.wire.payments import evm
from tests.support.daemon import eventually
from tests.support.external import program, token_bytecode

NETWORK = "eip155:8453"
ASSET = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
TOKEN = evm.Token(NETWORK, ASSET, "USDC", "2")
USDC = {"network": NETWORK, "asset": ASSET}
LONGEST_PAUSE_SECS = 120


@frozen
class Wallet:
    """A throwaway key, derived from a name, and its address."""

    key: bytes
    address: str

    @classmethod
    def named(cls, name):
        key = sha256(f"tallynode throwaway test key: {name}".encode()).digest()
        return cls(key, KeySigner(key).address)

    def save(self, directory):
        """Write the key to `wallet.key` in a node's directory."""
        path = directory / "wallet.key"
        path.touch(mode=0o600)
        path.write_text(self.key.hex() + "\n")


class LocalChain:
    """A client of the running anvil."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self._wallets = count()

    def rpc(self, method, *params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", "/", body, {"content-type": "application/json"})
            answer = json.load(connection.getresponse())
        assert "error" not in answer, answer
        return answer["result"]

    def transact(self, **fields):
        """Send a transaction from one of anvil's own accounts, and return the receipt."""
        sent = self.rpc("eth_sendTransaction", {"from": self.rpc("eth_accounts")[0], **fields})
        return eventually(lambda: self.rpc("eth_getTransactionReceipt", sent))

    def send(self, function, *arguments):
        """Call the token. Returns the transaction."""
        receipt = self.transact(to=ASSET, data=calldata(function, *arguments))
        assert receipt["status"] == "0x1"
        return receipt["transactionHash"]

    def wallet(self, funds=0):
        """Return a wallet that no other test has."""
        wallet = Wallet.named(f"wallet {next(self._wallets)}")
        if funds:
            self.mint(wallet.address, funds)
        return wallet

    def mint(self, address, amount):
        self.send("mint(address,uint256)", address, amount)

    def balance(self, address):
        call = {"to": ASSET, "data": calldata("balanceOf(address)", address)}
        return int(self.rpc("eth_call", call, "latest"), 16)

    def balances(self, *wallets):
        return [self.balance(wallet.address) for wallet in wallets]

    def execute(self, authorization, signature):
        """Settle an authorization with no facilitator. Returns the transaction."""
        kinds = "address,address,uint256,uint256,uint256,bytes32,uint8,bytes32,bytes32"
        terms = (
            authorization.payer,
            authorization.payee,
            authorization.value,
            authorization.valid_after,
            authorization.valid_before,
            authorization.nonce,
        )
        parts = signature[64], signature[:32].hex(), signature[32:64].hex()
        return self.send(f"transferWithAuthorization({kinds})", *terms, *parts)

    def mine(self, blocks=1):
        self.rpc("anvil_mine", hex(blocks), "0x0")

    def time(self):
        return int(self.rpc("eth_getBlockByNumber", "latest", False)["timestamp"], 16)

    @contextmanager
    def ahead(self, seconds):
        """Move the chain's clock ahead. Leaving the block undoes all that happened inside it."""
        snapshot = self.rpc("evm_snapshot")
        try:
            self.rpc("evm_increaseTime", seconds)
            self.rpc("evm_mine")
            yield
        finally:
            self.rpc("evm_revert", snapshot)
            self.rpc("evm_setTime", int(time.time()))
            self.rpc("evm_mine")

    def asset(self, **keys):
        """Return the `[[assets]]` entry for the token."""
        return {**USDC, "eip712_name": TOKEN.name, "rpc_url": self.url, **keys}


def calldata(function, *arguments):
    return "0x" + (evm.keccak(function.encode())[:4] + b"".join(map(evm.word, arguments))).hex()


@contextmanager
def open_chain():
    bytecode = token_bytecode()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --chain-id {evm.chain_id(NETWORK)} --block-time 1"
    command = [program("anvil"), *options.split(), "--mixed-mining", "--no-cors", "--quiet"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as anvil:
        try:
            chain = LocalChain(port)

            def answers():
                assert anvil.poll() is None, "anvil ended"
                with suppress(OSError):
                    return chain.rpc("eth_chainId")

            eventually(answers, 60)
            deployed = chain.transact(data=bytecode)["contractAddress"]
            chain.rpc("anvil_setCode", ASSET, chain.rpc("eth_getCode", deployed, "latest"))
            yield chain
        finally:
            anvil.kill()


class Pause:
    """Holds one call to the facilitator until the test releases the call."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def wait(self):
        assert self.reached.wait(60), "the facilitator never came to this step"

    def release(self):
        self.released.set()


class Facilitator(ThreadingHTTPServer):
    """The x402 package's facilitator behind HTTP, with faults that a test can inject.

    `calls` lists each call as (route, body). If `token` is set, a call without that bearer token
    gets the status 401. A fault is injected at a step. The steps `supported`, `verify` and `settle`
    come before the work of that route, and the step `settled` comes after the money has moved.
    """

    def __init__(self, chain):
        from x402 import x402FacilitatorSync
        from x402.mechanisms.evm.exact.facilitator import ExactEvmScheme
        from x402.mechanisms.evm.signers import FacilitatorWeb3Signer

        super().__init__(("127.0.0.1", 0), _Routes)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.token = [], None
        self._faults, self._pauses, self._lasting = defaultdict(deque), [], {}
        # Each facilitator pays for gas from its own wallet, so that their nonces cannot collide.
        gas = chain.wallet()
        chain.rpc("anvil_setBalance", gas.address, hex(10**20))
        signer = FacilitatorWeb3Signer(gas.key.hex(), chain.url, 60)
        signer._w3.provider.global_ccip_read_enabled = False  # Never fetch a URL from a revert.
        self.core = x402FacilitatorSync()
        self.core.register([NETWORK], ExactEvmScheme(signer))

    def fail(self, step, fault, times=1):
        """Answer with `fault` at that step; with `times=None`, until `heal`.

        A fault is an HTTP status, a JSON reply, "hang", "drop" (the connection) or "lie" (success,
        with a transaction that does not exist).
        """
        if times is None:
            self._lasting[step] = fault
        else:
            self._faults[step].extend([fault] * times)

    def pause(self, step):
        """Hold the next call at that step. The test does `wait()`, and later `release()`."""
        self._pauses.append(pause := Pause())
        self._faults[step].append(pause)
        return pause

    def heal(self):
        self._faults.clear()
        self._lasting.clear()
        for pause in self._pauses:
            pause.release()

    def count(self, route):
        return sum(called == route for called, _ in self.calls)

    def fault_at(self, step):
        try:
            fault = self._faults[step].popleft()
        except IndexError:
            fault = self._lasting.get(step)
        if fault == "hang":
            self._pauses.append(pause := Pause())
            pause.released.wait(LONGEST_PAUSE_SECS)
            return "drop"
        if isinstance(fault, Pause):
            fault.reached.set()
            return None if fault.released.wait(LONGEST_PAUSE_SECS) else "drop"
        if fault == "lie":
            return {"success": True, "transaction": "0x" + "5e" * 32, "network": NETWORK}
        return fault

    def work(self, route, body):
        from x402.schemas import PaymentPayload, PaymentRequirements

        if route == "supported":
            result = self.core.get_supported()
        else:
            result = getattr(self.core, route)(
                PaymentPayload.model_validate(body["paymentPayload"]),
                PaymentRequirements.model_validate(body["paymentRequirements"]),
            )
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)


class _Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self._serve(("supported",), None)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self._serve(("verify", "settle"), body)

    def _serve(self, routes, body):
        server, route = self.server, self.path.removeprefix("/")
        server.calls.append((route, body))
        if route not in routes:
            outcome = 404
        elif server.token and self.headers["authorization"] != f"Bearer {server.token}":
            outcome = 401
        elif (outcome := server.fault_at(route)) is None:
            outcome = server.work(route, body)
            if route == "settle":
                outcome = server.fault_at("settled") or outcome
        if outcome != "drop":
            with suppress(OSError):  # The caller may have been killed.
                self._answer(*((outcome, {}) if isinstance(outcome, int) else (200, outcome)))

    def _answer(self, status, reply):
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def open_facilitator(chain):
    with Facilitator(chain) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.heal()
            server.shutdown()
