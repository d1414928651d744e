"""Real settlement on the mock clock: a facilitator over the chain in memory, and its settings."""

import json
from collections import Counter, defaultdict
from hashlib import sha256

import trio
from attrs import evolve

from tallynode.config.model import FacilitatorSettings, Price, WalletSettings
from tallynode.config.tokens import KNOWN
from tallynode.node.chain.http import HttpReply, NoReply
from tests.support.chain import ASSET, NETWORK
from tests.support.memory_chain import Reverted, opened

USDC = evolve(KNOWN.find(NETWORK, ASSET), eip712_name="USDC", rpc_url="https://chain.invalid")
SOLANA = next(asset for asset in KNOWN.known if asset.network.startswith("solana:"))


def price(amount, pay_to, asset=USDC):
    return Price(asset.network, asset.asset, amount, pay_to, asset.extra)


def settings(wallet=None, **asset):
    return {
        "settlement": "x402",
        "facilitator": FacilitatorSettings("https://facilitator.invalid"),
        "wallet": wallet and WalletSettings(key=wallet.key),
        "assets": KNOWN.plus(evolve(USDC, **asset)),
    }


class MemoryFacilitator:
    """A facilitator whose `request` serves as `World.web`. It settles no payment twice.

    For each of the steps `supported`, `verify`, `settle` and `settled`, `faults` has a list of the
    next answers, and `lasting` may have an answer for every call. An answer is a status, a JSON
    reply, an HttpReply, "hang", "drop" or "lie".
    """

    def __init__(self, chain):
        self.chain = chain
        self.faults, self.lasting = defaultdict(list), {}
        self.calls = Counter()
        self.kinds = [{"x402Version": 2, "scheme": "exact", "network": NETWORK}]

    async def fault_at(self, step):
        await trio.sleep(0.01)
        return self.faults[step].pop(0) if self.faults[step] else self.lasting.get(step)

    async def request(self, method, url, *, body=None, headers=None, timeout):
        route = url.rpartition("/")[2]
        self.calls[route] += 1
        if (outcome := await self.fault_at(route)) is None:
            outcome = self.work(route, body and json.loads(body))
            if route == "settle":
                outcome = await self.fault_at("settled") or outcome
        if outcome in ("hang", "drop"):
            await trio.sleep(timeout if outcome == "hang" else 0)
            raise NoReply("no reply")
        if outcome == "lie":
            outcome = {"success": True, "transaction": "0x" + "5e" * 32, "network": NETWORK}
        if isinstance(outcome, dict):
            return HttpReply(200, json.dumps(outcome).encode())
        return outcome if isinstance(outcome, HttpReply) else HttpReply(outcome, b"{}")

    def work(self, route, body):
        if route == "supported":
            return {"kinds": self.kinds, "extensions": [], "signers": {}}
        payload, network = body["paymentPayload"], body["paymentRequirements"]["network"]
        if network != NETWORK:  # The payload's first four characters name the transaction.
            name = sha256(payload["payload"]["transaction"][:4].encode()).hexdigest()
            return {"isValid": True, "success": True, "transaction": name, "network": network}
        try:
            self.chain.check(*opened(data := json.dumps(payload).encode()))
        except Reverted as error:
            why = str(error).replace(" ", "_")
            if route == "verify":
                return {"isValid": False, "invalidReason": why}
            return {"success": False, "errorReason": why, "transaction": "", "network": network}
        if route == "verify":
            return {"isValid": True}
        return {"success": True, "transaction": self.chain.settle(data), "network": network}
