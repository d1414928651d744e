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
_GENESIS = EPOCH_NS // 10**9


class Reverted(Exception):
    pass


class MemoryChain:
    """A block every two seconds. A transaction joins the newest one at once.

    While `down` is true, or a function that says so, reads fail. While `halted_at` is a block's
    number, the chain stands still at it.
    """

    def __init__(self, *tokens):
        self.tokens = {token.address.lower(): token for token in tokens}
        self.balances = Counter()  # By asset and owner, both in lower case.
        self.uses = {}  # By asset, payer and nonce: a Transfer, or a cancelled Consumed.
        self.down = False
        self.halted_at = None
        self.reads = 0
        self._sent = 0

    def at(self, network, url):
        """As `World.chain_at`."""
        return self

    @property
    def head(self):
        number = int(trio.current_time()) // BLOCK_SECS
        return _block(number if self.halted_at is None else self.halted_at)

    def held(self, asset, owner):
        return self.balances[asset.lower(), owner.lower()]

    def mint(self, asset, owner, amount):
        self.balances[asset.lower(), owner.lower()] += amount

    def check(self, asset, it, signature):
        """Raises Reverted where the token would."""
        for fault, found in (
            ("not a token", asset.lower() not in self.tokens),
            ("not valid now", not it.valid_after < self.head.time < it.valid_before),
            ("nonce used", _key(asset, it.payer, it.nonce) in self.uses),
            ("too few funds", self.held(asset, it.payer) < it.value),
        ):
            if found:
                raise Reverted(fault)
        if not evm.same(signer_of(self.tokens[asset.lower()], it, signature) or "", it.payer):
            raise Reverted("bad signature")

    def execute(self, asset, it, signature):
        """`transferWithAuthorization`. Returns the transaction."""
        self.check(asset, it, signature)
        parties = evm.checksummed(it.payer), evm.checksummed(it.payee)
        transfer = TokenTransfer(self._hash(), *parties, it.value, self.head.number)
        self.uses[_key(asset, it.payer, it.nonce)] = transfer
        self.mint(asset, it.payer, -it.value)
        self.mint(asset, it.payee, it.value)
        return transfer.transaction

    def settle(self, payload):
        """`execute`, from the bytes of an x402 payload."""
        return self.execute(*opened(payload))

    def cancel(self, asset, payer, nonce):
        cancelled = Consumed(self._hash(), self.head.number, cancelled=True)
        self.uses.setdefault(_key(asset, payer, nonce), cancelled)

    def reorg(self, transaction):
        """Take a transfer back out of the chain."""
        key, it = next(use for use in self.uses.items() if use[1].transaction == transaction)
        del self.uses[key]
        self.mint(key[0], it.payer, it.amount)
        self.mint(key[0], it.payee, -it.amount)

    async def block(self, number=None):
        await self._read()
        return self.head if number is None else _block(number)

    async def balance(self, asset, owner):
        await self._read()
        return self.held(asset, owner)

    async def is_used(self, asset, payer, nonce, block):
        await self._read()
        use = self.uses.get(_key(asset, payer, nonce))
        return use is not None and use.block <= block

    async def search(self, asset, it, since):
        await self._read()
        use = self.uses.get(_key(asset, it.payer, it.nonce))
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
    """The asset, authorization and signature in the bytes of an x402 payload."""
    payment = json_codec.decode(payload, Payload)
    signature = bytes.fromhex(payment.payload["signature"][2:])
    return payment.accepted.asset, evm.read_authorization(payment), signature


def _block(number):
    return Block(number, _GENESIS + number * BLOCK_SECS)


def _key(*parts):
    return tuple(part.lower() for part in parts)
