"""Prepaid accounts as the operator meets them: in the unresolved queue, `verify` and a restore."""

import shlex
from collections.abc import Iterable, Iterator, Mapping

from tallynode.config.tokens import Assets
from tallynode.journal import prepaid as accounts
from tallynode.journal.database import Db
from tallynode.journal.prepaid import NOTHING, Account, AccountKey, Figures
from tallynode.journal.values import SECOND
from tallynode.node.recovery.unresolved import stake
from tallynode.wire.admin.prepaid import Side
from tallynode.wire.admin.unresolved import BalanceEntry

_KNOWN = {
    "restored": (
        "The balance comes from a backup, and its buyer may since have spent, withdrawn or added "
        "money. The balance pays for nothing and cannot be withdrawn until you confirm it."
    ),
    "disagreement": (
        "The two nodes have booked different balances, which a restore on either side can cause. "
        "Meanwhile the buyer pays for each task by itself."
    ),
    "not_returned": (
        "The balance is idle, and its provider has not returned it. The daemon keeps asking. "
        "Resolving the balance as 0 writes it off."
    ),
}


def side_of(key: AccountKey) -> Side:
    return "seller" if key.role == "provider" else "buyer"


def balance_entry(account: Account, now: int, assets: Assets) -> BalanceEntry:
    key, details, evidence = account.key, account.details, account.details.evidence
    if details.restored_at is not None:
        reason = "restored"
    else:
        reason = "disagreement" if evidence and not evidence.is_accepted else "not_returned"
    known, figures = _KNOWN[reason], [account.balance]
    theirs = None if evidence is None else account.balance - int(evidence.difference)
    if theirs is not None:
        known += f" The other node has signed for {assets.show(key.network, key.asset, theirs)}."
        figures.insert(0, theirs)
    if reason == "not_returned":
        figures = [0]
    naming = ["--side", side_of(key), "--network", key.network, "--asset", key.asset]
    resolve = ["tallynode", "prepaid", "resolve", str(key.peer), *naming, "--balance"]
    return BalanceEntry(
        peer=str(key.peer),
        side=side_of(key),
        reason=reason,
        known=known,
        age_secs=max(0, now - (account.unresolved_since or now)) // SECOND,
        commands=[
            shlex.join([*resolve, str(figure)])
            for figure in dict.fromkeys(max(0, figure) for figure in figures)
        ],
        their_balance=None if theirs is None else str(theirs),
        our_statement=evidence.ours if evidence else None,
        their_statement=evidence.theirs if evidence else None,
        top_up_receipt=details.top_up.receipt if details.top_up else None,
        **stake(key.money(account.balance), assets),
    )


def balance_entries(db: Db, now: int, assets: Assets) -> tuple[BalanceEntry, ...]:
    return tuple(balance_entry(account, now, assets) for account in accounts.unresolved(db))


def problems(stored: Iterable[Account], sums: Mapping[AccountKey, Figures]) -> Iterator[str]:
    """Compare each account with the sum of the postings of its admissions or orders."""
    found = {
        account.key: account.figures.plus(Figures(int(account.details.correction)), -1)
        for account in stored
    }
    for key in found.keys() | sums.keys():
        if found.get(key, NOTHING) != sums.get(key, NOTHING):
            yield f"the {side_of(key)}'s account with {key.peer} is not the sum of its entries"


def quarantine(db: Db, now: int) -> None:
    """Keep each account of a backup from being used before it has been checked.

    A requester must compare its account with the provider's. A provider waits for its operator,
    because a requester could agree with an old figure in order to spend the same money again.
    """
    for account in list(accounts.everything(db)):
        if account.key.role == "requester":
            accounts.save(db, account.changed(terms=None))
        elif account.balance:
            accounts.save(db, account.changed(restored_at=now, evidence=None))
