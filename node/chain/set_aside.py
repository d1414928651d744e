"""Keeps the node from spending the money that its wallet holds for others.

Every authorization that the wallet signs passes through `SetAsideSigner`. It signs only if the
balance on the chain covers the new amount, all that is held for others, and every earlier
authorization that can still be used. That decision and its record are one transaction, so payments
that are signed at the same time cannot overspend between them.

The chain and the journal cannot be read at one instant. So the journal is read both before and
after the balance: money that arrived meanwhile is in the second reading, and money that left
meanwhile is in the first.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import trio

from tallynode.config.tokens import Asset
from tallynode.journal import set_aside
from tallynode.journal.database import Db
from tallynode.journal.set_aside import Claim
from tallynode.journal.writer import Journal
from tallynode.node.chain.reader import Chain, ChainUnavailable
from tallynode.node.chain.wallet import CannotSign, Signer
from tallynode.wire.payments.evm import Authorization, Token

TIMEOUT_SECS = 15.0
MAX_NONCES_CHECKED = 64  # Each costs one call to the RPC node.

Claims = Mapping[str, Claim]


class MoneySetAside(CannotSign):
    """The payment would draw on money that the wallet holds for others."""


class SetAsideSigner:
    """A `Signer` that spends only the node's own money. `find_chain` looks a token up."""

    def __init__(
        self,
        signer: Signer,
        journal: Journal,
        find_chain: Callable[[Token], tuple[Asset, Chain] | None],
    ) -> None:
        self.address = signer.address
        self._signer = signer
        self._journal = journal
        self._find_chain = find_chain

    async def sign(self, token: Token, authorization: Authorization) -> bytes:
        held = self._journal.read(
            lambda db: set_aside.held_for_others(db, token.network, token.address)
        )
        # A transfer that pays one of the claims, such as a payout, sends its recipient's own money.
        if held and authorization.nonce not in held:
            try:
                await self._reserve(token, authorization, held)
            except ChainUnavailable as error:
                why = "the wallet also holds money for others, and its balance cannot be read"
                raise CannotSign(f"{why}: {error}") from None
        return await self._signer.sign(token, authorization)

    async def _reserve(self, token: Token, authorization: Authorization, held: Claims) -> None:
        if (found := self._find_chain(token)) is None:
            if not any(claim.amount for claim in held.values()):
                return
            raise ChainUnavailable("the token's [[assets]] entry needs an rpc_url")
        try:
            await self._reserve_once(*found, authorization, check_nonces=False)
        except MoneySetAside:
            # A transfer that has been mined counts twice until its nonce is found to be used.
            await self._reserve_once(*found, authorization, check_nonces=True)

    async def _reserve_once(
        self, asset: Asset, chain: Chain, authorization: Authorization, *, check_nonces: bool
    ) -> None:
        network, address = asset.network, asset.asset

        def read_claims(db: Db) -> dict[str, Claim]:
            claims = set_aside.outflows(db, network, address)
            claims.pop(authorization.nonce, None)  # A nonce can be spent only once.
            return claims | set_aside.held_for_others(db, network, address)

        before = self._journal.read(read_claims)
        with _timeout():
            block = await chain.block()
            ended = {
                key: claim
                for key, claim in before.items()
                if claim.valid_before is not None and claim.valid_before <= block.time
            }
            if check_nonces:
                ended |= await _paid(chain, asset, self.address, before, block.number)
            balance = await chain.balance(address, self.address)

        def reserve(db: Db) -> int | None:
            """Record the authorization, or else return the amount that is set aside."""
            set_aside.drop_outflows(db, network, address, ended.values())
            earlier = {key: claim for key, claim in before.items() if key not in ended}
            later = {key: now for key, now in read_claims(db).items() if ended.get(key) != now}
            claimed = sum(
                max(claims[key].amount for claims in (earlier, later) if key in claims)
                for key in earlier.keys() | later.keys()
            )
            if balance - claimed < authorization.value:
                return claimed
            set_aside.add_outflow(db, network, address, authorization)
            return None

        if (claimed := await self._journal.write(reserve)) is not None:
            raise MoneySetAside(
                f"the wallet {self.address} has {asset.show(balance)} on {network}, but "
                f"{asset.show(claimed)} is set aside for the balances of others and for payments "
                f"under way, so it cannot pay {asset.show(authorization.value)}"
            )


async def balance_and_owed(
    read_held: Callable[[], Claims], chain: Chain, asset: Asset, wallet: str
) -> tuple[int, int]:
    """Return the wallet's balance, and how much of it is owed to others. Raises ChainUnavailable.

    Money that is on its way in or out is not counted as owed, so that it shows no false shortfall.
    """
    before = read_held()
    with _timeout():
        balance = await chain.balance(asset.asset, wallet)
        after = read_held()
        owed = {
            key: min(claim.amount, after[key].amount)
            for key, claim in before.items()
            if key in after and claim.has_arrived
        }
        if balance < sum(owed.values()):
            block = await chain.block()
            for key in await _paid(chain, asset, wallet, after, block.number):
                owed.pop(key, None)
    return balance, sum(owed.values())


async def _paid(
    chain: Chain, asset: Asset, wallet: str, claims: Claims, block: int
) -> dict[str, Claim]:
    """Return the claims whose transfers the chain shows as made. The largest are checked first."""
    by_size = sorted(claims.values(), key=lambda claim: -claim.amount)
    payable = [(claim.nonce, claim) for claim in by_size if claim.nonce][:MAX_NONCES_CHECKED]
    return {
        nonce: claim
        for nonce, claim in payable
        if await chain.is_used(asset.asset, wallet, nonce, block)
    }


@contextmanager
def _timeout() -> Iterator[None]:
    with trio.move_on_after(TIMEOUT_SECS) as scope:
        yield
    if scope.cancelled_caught:
        raise ChainUnavailable(f"the RPC server gave no answer in {TIMEOUT_SECS:g} s")
