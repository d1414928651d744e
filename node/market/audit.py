"""The market's part of `verify`, which checks balances, tasks and payouts against the ledger."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tallynode.journal import admissions, meta, payouts
from tallynode.journal.database import Db
from tallynode.journal.market import directory, ledger, tasks
from tallynode.journal.market.ledger import OUTSIDE, Account, Transfer
from tallynode.journal.market.tasks import MarketPhase, MarketTask
from tallynode.journal.values import Owner
from tallynode.node.market import runs
from tallynode.node.market.directory import counts_of
from tallynode.node.market.funding import funding_transfer
from tallynode.node.market.rules import HOLDING
from tallynode.wire.admin.market_requests import MAX_NUMBER
from tallynode.wire.payments import mock

_TASK_TRANSFER_KINDS = ("hold", "payment", "release")


def _expected(task: MarketTask, was_held: bool) -> set[Transfer]:
    """Return the transfers that the ledger must hold for a task in its current phase."""
    price, paid = int(task.price), int(task.paid)
    available, held = Account(task.client, "available"), Account(task.client, "held")
    ended = task.phase is MarketPhase.COMPLETED or (
        task.phase is MarketPhase.CANCELLED and was_held
    )
    transfers = []
    if ended or task.phase in HOLDING:
        transfers.append(Transfer("hold", task.id, available, held, price))
    if ended:
        transfers.append(
            Transfer("payment", task.id, held, Account(task.provider, "available"), paid)
        )
        transfers.append(Transfer("release", task.id, held, available, price - paid))
    return {transfer for transfer in transfers if transfer.amount}


def _has_right_accounts(transfer: Transfer) -> bool:
    """Return whether a transfer that is for no task joins OUTSIDE and an available balance."""
    outer, inner = (
        (transfer.target, transfer.source)
        if transfer.kind == "withdrawal"
        else (transfer.source, transfer.target)
    )
    return outer == OUTSIDE and inner.profile is not None and inner.kind == "available"


def _admission_problems(db: Db, fundings: dict[str, Transfer], started: set[str]) -> Iterator[str]:
    for admission in admissions.everything(db):
        if runs.is_run(admission):
            if admission.task_id not in started:
                yield f"an agent ran {admission.task_id}, but no such task is marked as started"
            started.discard(admission.task_id)
        elif admission.is_credited_to_market and admission.payment is not None:
            recorded, paid = fundings.pop(admission.payment.quote_id, None), admission.payment
            if recorded is None or recorded.amount != paid.price.units or paid.state != "settled":
                yield f"the funding {admission.task_id!r} is not one settled payment fully credited"
            elif admission.brief is not None and recorded != funding_transfer(admission):
                yield f"the funding {admission.task_id!r} was credited to another profile"
    yield from (f"the funding for quote {quote} has no payment" for quote in fundings)
    yield from (
        f"an agent started {task_id}, but the journal has no run for it"
        for task_id in sorted(started)
    )


def _pays_out(db: Db) -> bool:
    """Return whether the ledger is in a real token, so that every withdrawal has a payout."""
    unit = meta.get(db, meta.MARKET_UNIT)
    return isinstance(unit, bytes) and unit.split()[:1] not in (
        [b"credits"],
        [mock.NETWORK.encode()],
    )


def _payout_problems(db: Db) -> Iterator[str]:
    unmatched = {
        payout.id: (payout.profile, payout.money.units) for payout in payouts.all_payouts(db)
    }
    cancelled = {
        payout.id: unmatched[payout.id]
        for payout in payouts.all_payouts(db)
        if payout.ended == "cancelled"
    }
    if _pays_out(db):
        for transfer in (entry.transfer for entry in ledger.entries(db)):
            expected = transfer.source.profile, transfer.amount
            if (
                transfer.kind == "withdrawal"
                and unmatched.pop(transfer.reference, None) != expected
            ):
                yield f"the withdrawal {transfer.reference} has no payout of its amount"
            returned = transfer.target.profile, transfer.amount
            if transfer.kind == "reversal" and cancelled.pop(transfer.reference, None) != returned:
                yield f"the reversal of {transfer.reference} has no cancelled payout of its amount"
    yield from (f"{payout_id} is cancelled, but was not returned" for payout_id in cancelled)
    yield from (f"{payout_id} is owed or sent, but was never withdrawn" for payout_id in unmatched)


def _directory_problems(db: Db, owners: dict[str, Owner]) -> Iterator[str]:
    expected: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for task in tasks.everything(db):
        if owners.get(task.client) != owners.get(task.provider):
            expected[task.provider] += counts_of(task)
    entries = {entry.name: entry for entry in directory.everything(db)}
    for name in owners:
        counted = ("completed", "disputes", "ratings", "stars")
        if any(getattr(entries.get(name), key, None) != expected[name][key] for key in counted):
            yield f"the directory's entry for {name} is missing, or disagrees with the tasks"


def problems(db: Db) -> Iterator[str]:
    balances: Counter[Account] = Counter()
    by_task: defaultdict[str, set[Transfer]] = defaultdict(set)
    fundings: dict[str, Transfer] = {}
    for entry in ledger.entries(db):
        transfer = entry.transfer
        balances[transfer.source] -= transfer.amount
        balances[transfer.target] += transfer.amount
        if transfer.source != OUTSIDE and balances[transfer.source] < 0:
            yield f"ledger entry {entry.number} overdraws {transfer.source.profile}"
        for name in filter(None, {transfer.source.profile, transfer.target.profile}):
            after = balances[Account(name, "available")], balances[Account(name, "held")]
            if ledger.balances_after(db, name, entry.number) != after:
                yield f"the running balance of {name} is wrong after ledger entry {entry.number}"
        if transfer.kind in _TASK_TRANSFER_KINDS:
            by_task[transfer.reference].add(transfer)
        elif not _has_right_accounts(transfer):
            yield f"ledger entry {entry.number} is between the wrong accounts for a {transfer.kind}"
        if transfer.kind == "funding":
            fundings[transfer.reference] = transfer

    total = balances[OUTSIDE]
    profiles = ledger.profiles(db, None, "", MAX_NUMBER)
    for profile in profiles:
        total += profile.available + profile.held
        recorded = (
            balances[Account(profile.name, "available")],
            balances[Account(profile.name, "held")],
        )
        if (profile.available, profile.held) != recorded:
            yield f"the balance of {profile.name} is not the sum of its ledger entries"
    if total:
        yield f"the market's ledger sums to {total}, not to zero"

    awards: Counter[str] = Counter()
    started: set[str] = set()
    for task in tasks.everything(db):
        if not tasks.columns_match(db, task):
            yield f"the columns of {task.id} disagree with its record, or its thread has a gap"
        if task.agent in ("started", "held", "delivered"):
            started.add(task.id)
        transfers = by_task.pop(task.id, set())
        if transfers != _expected(task, bool(transfers)):
            yield f"the ledger entries of {task.id} are not those of a task that is {task.phase}"
        if task.listing and task.phase in (*HOLDING, MarketPhase.COMPLETED):
            awards[task.listing] += 1
    yield from (f"{listing} was awarded {n} times" for listing, n in awards.items() if n > 1)
    yield from (f"the ledger has entries for {task_id}, which is not a task" for task_id in by_task)
    yield from _directory_problems(db, {profile.name: profile.owner for profile in profiles})
    yield from _payout_problems(db)
    yield from _admission_problems(db, fundings, started)
