"""A chain with EIP-3009 tokens, in memory, for nodes on the mock clock."""

from collections import Counter
from hashlib import sha256

import trio

from tallynode.node.chain.reader import Block, ChainUnavailable, Consumed, TokenTransfer
from tallynode.node.chain.wallet import signer_of
from tallynode.wire import json_codec
from tallynode.wire.payments import evm
from tallynode.wire.payments.x402 import Payload
from tests.support.memory import EPOCH_NS

BLOCK_SECS = 2
TAG_DEPTHS = {"safe": 100, "finalized": 600}  # How far each tag is behind the newest block.
_GENESIS = EPOCH_NS // 10**9


class Reverted(Exception):
    pass


class MemoryChain:
    """A chain that makes a block every two seconds. A transaction joins the newest block at once.

    Reads fail while `down` is true, or is a function that returns true. While `halted_at` is a
    block's number, that block stays the newest.
    """

    def __init__(self, *tokens):
        self.tokens = {token.address.lower(): token for token in tokens}
        self.balances = Counter()  # By asset and owner, both in lower case.
        self.uses = {}  # By asset, payer and nonce: a Transfer, or a cancelled Consumed.
        self.down = False
        self.halted_at = None
        self.reads = 0
        self._sent = 0

    def at(self, network, urls):
        """Serves as `World.chain_at`."""
        return self

    @property
    def head(self):
        number = int(trio.current_time()) // BLOCK_SECS
        return _block(number if self.halted_at is None else self.halted_at)

    def held(self, asset, owner):
        return self.balances[asset.lower(), owner.lower()]

    def mint(self, asset, owner, amount):
        self.balances[asset.lower(), owner.lower()] += amount

    def check(self, asset, authorization, signature):
        """Raises Reverted where the token would."""
        for fault, found in (
            ("not a token", asset.lower() not in self.tokens),
            (
                "not valid now",
                not authorization.valid_after < self.head.time < authorization.valid_before,
            ),
            ("nonce used", _key(asset, authorization.payer, authorization.nonce) in self.uses),
            ("too few funds", self.held(asset, authorization.payer) < authorization.value),
        ):
            if found:
                raise Reverted(fault)
        if not evm.same(
            signer_of(self.tokens[asset.lower()], authorization, signature) or "",
            authorization.payer,
        ):
            raise Reverted("bad signature")

    def execute(self, asset, authorization, signature):
        """Do what `transferWithAuthorization` does. Returns the transaction."""
        self.check(asset, authorization, signature)
        parties = evm.checksummed(authorization.payer), evm.checksummed(authorization.payee)
        transfer = TokenTransfer(self._hash(), *parties, authorization.value, self.head.number)
        self.uses[_key(asset, authorization.payer, authorization.nonce)] = transfer
        self.mint(asset, authorization.payer, -authorization.value)
        self.mint(asset, authorization.payee, authorization.value)
        return transfer.transaction

    def settle(self, payload):
        """Execute the authorization in the bytes of an x402 payload."""
        return self.execute(*opened(payload))

    def cancel(self, asset, payer, nonce):
        cancelled = Consumed(self._hash(), self.head.number, cancelled=True)
        self.uses.setdefault(_key(asset, payer, nonce), cancelled)

    def reorg(self, transaction):
        """Take a transfer back out of the chain."""
        key, transfer = next(use for use in self.uses.items() if use[1].transaction == transaction)
        del self.uses[key]
        self.mint(key[0], transfer.payer, transfer.amount)
        self.mint(key[0], transfer.payee, -transfer.amount)

    async def block(self, number=None):
        await self._read()
        if number in TAG_DEPTHS:
            number = max(self.head.number - TAG_DEPTHS[number], 0)
        return self.head if number is None else _block(number)

    async def balance(self, asset, owner):
        await self._read()
        return self.held(asset, owner)

    async def is_used(self, asset, payer, nonce, block):
        await self._read()
        use = self.uses.get(_key(asset, payer, nonce))
        return use is not None and use.block <= block

    async def search(self, asset, authorization, since, cursor):
        await self._read()
        use = self.uses.get(_key(asset, authorization.payer, authorization.nonce))
        return Consumed(use.transaction, use.block) if isinstance(use, TokenTransfer) else use

    async def transfer(self, asset, transaction, nonce, payer=None):
        await self._read()
        for key, use in self.uses.items():
            if isinstance(use, TokenTransfer) and use.transaction == transaction:
                return use if key == _key(asset, payer or use.payer, nonce) else None
        return None

    async def _read(self):
        self.reads += 1
        await trio.sleep(0.005)
        if self.down() if callable(self.down) else self.down:
            raise ChainUnavailable("the RPC server did not answer")

    def _hash(self):
        self._sent += 1
        return "0x" + sha256(b"%d" % self._sent).hexdigest()


def opened(payload):
    """Return the asset, authorization and signature in the bytes of an x402 payload."""
    payment = json_codec.decode(payload, Payload)
    signature = bytes.fromhex(payment.payload["signature"][2:])
    return payment.accepted.asset, evm.read_authorization(payment), signature


def _block(number):
    return Block(number, _GENESIS + number * BLOCK_SECS)


def _key(*parts):
    return tuple(part.lower() for part in parts)
