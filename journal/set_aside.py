"""The part of the wallet's balance that is not the node's own to spend.

There are two such parts: what the node holds for others, and what it has already authorized someone
to take. `node/chain/set_aside.py` compares both with the chain. Each function returns its amounts
by a key, so that two readings can be merged without counting an amount twice.
"""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection

from attrs import frozen

from tallynode.journal import admissions, meta, payouts
from tallynode.journal import prepaid as accounts
from tallynode.journal.market import ledger
from tallynode.wire.payments import evm, funding, prepaid

FORMAT_4 = """
CREATE TABLE outflow (
    network TEXT NOT NULL,
    asset TEXT NOT NULL COLLATE NOCASE,
    nonce TEXT NOT NULL,
    amount TEXT NOT NULL CHECK (amount GLOB '[0-9]*'),
    valid_before INTEGER NOT NULL,
    PRIMARY KEY (network, asset, nonce)
) WITHOUT ROWID;
"""


@frozen
class Claim:
    """An amount of the wallet's balance that belongs to somebody else, or is promised to them."""

    amount: int
    # The nonce of the transfer that pays the claim. If there is one, it is also the claim's key.
    nonce: str | None = None
    valid_before: int | None = None  # The Unix second at which an unused authorization expires.
    has_arrived: bool = True  # False for a payment into the wallet that is still settling.


def held_for_others(db: Connection, network: str, asset: str) -> dict[str, Claim]:
    """Return everything that the node holds for others in one token.

    This is the only definition of that money. The result is empty only if the node keeps no
    accounts for others in the token, and so does not need to look before it spends.
    """
    return _held_for_market(db, network, asset) | _held_for_requesters(db, network, asset)


def _held_for_market(db: Connection, network: str, asset: str) -> dict[str, Claim]:
    unit = meta.get(db, meta.MARKET_UNIT)
    if not isinstance(unit, bytes) or unit.lower() != f"{network} {asset}".encode().lower():
        return {}
    claims = [
        Claim(payout.money.units, evm.payout_nonce(payout.id))
        for payout in payouts.owed_payouts(db)
    ]
    claims += _unreturned(db, funding.SERVICE_ID, network, asset)
    return {"balances": Claim(ledger.total_balance(db))} | _by_nonce(claims)


def _held_for_requesters(db: Connection, network: str, asset: str) -> dict[str, Claim]:
    claims = _by_nonce(
        claim
        for service in prepaid.BUILT_IN_SERVICES
        for claim in _unreturned(db, service, network, asset)
    )
    balances = accounts.total(db, "provider", network, asset)
    return claims if balances is None else {"prepaid": Claim(balances)} | claims


def _unreturned(db: Connection, service: str, network: str, asset: str) -> Iterator[Claim]:
    """Yield the payments that are their payers' money until they are credited or refunded."""
    for admission in admissions.unaccounted(db, service):
        payment = admission.payment
        if payment is None or admission.is_credited or payment.state == "refunded":
            continue
        price = payment.price
        is_same_asset = (price.network, price.asset.lower()) == (network, asset.lower())
        if is_same_asset and (payment.has_settled or payment.sent):
            nonce = evm.refund_nonce(payment.quote_id)
            yield Claim(price.units, nonce, has_arrived=payment.has_settled)


def outflows(db: Connection, network: str, asset: str) -> dict[str, Claim]:
    """Return the node's own authorizations that are not yet known to be used or expired."""
    query = "SELECT amount, nonce, valid_before FROM outflow WHERE network = ? AND asset = ?"
    rows = db.execute(query, (network, asset))
    return _by_nonce(Claim(int(amount), nonce, until) for amount, nonce, until in rows)


def add_outflow(db: Connection, network: str, asset: str, signed: evm.Authorization) -> None:
    row = network, asset, signed.nonce, str(signed.value), signed.valid_before
    db.execute(
        "INSERT INTO outflow VALUES (?, ?, ?, ?, ?) ON CONFLICT (network, asset, nonce)"
        " DO UPDATE SET valid_before = max(valid_before, excluded.valid_before)",
        row,
    )


def drop_outflows(db: Connection, network: str, asset: str, ended: Iterable[Claim]) -> None:
    """Delete outflows that have ended, except any that was signed again since it was read."""
    db.executemany(
        "DELETE FROM outflow WHERE (network, asset, nonce, valid_before) = (?, ?, ?, ?)",
        [(network, asset, claim.nonce, claim.valid_before) for claim in ended],
    )


def _by_nonce(claims: Iterable[Claim]) -> dict[str, Claim]:
    return {claim.nonce: claim for claim in claims if claim.nonce}
