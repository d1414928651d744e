"""Holding the market's balances and tasks against its ledger."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tallynode.journal import admissions
from tallynode.journal.database import Db
from tallynode.journal.market import deals, ledger
from tallynode.journal.market.records import OUTSIDE, Account, Deal, Phase, Transfer
from tallynode.node.market import payouts, runs
from tallynode.node.market.rules import HOLDING
from tallynode.wire.admin.market_requests import MAX_NUMBER

_OF_TASKS = ("hold", "payment", "release")


def _expected(deal: Deal, was_held: bool) -> set[Transfer]:
    price, paid = int(deal.price), int(deal.paid)
    available, held = Account(deal.client, "available"), Account(deal.client, "held")
    ended = deal.phase is Phase.COMPLETED or (deal.phase is Phase.CANCELLED and was_held)
    transfers = []
    if ended or deal.phase in HOLDING:
        transfers.append(Transfer("hold", deal.id, available, held, price))
    if ended:
        transfers.append(
            Transfer("payment", deal.id, held, Account(deal.provider, "available"), paid)
        )
        transfers.append(Transfer("release", deal.id, held, available, price - paid))
    return {transfer for transfer in transfers if transfer.amount}


def _crosses_rightly(it: Transfer) -> bool:
    """Money from or to the outside touches only what is available."""
    outer, inner = (it.target, it.source) if it.kind == "withdrawal" else (it.source, it.target)
    return outer == OUTSIDE and inner.profile is not None and inner.pot == "available"


def _admission_problems(db: Db, fundings: dict[str, Transfer], started: set[str]) -> Iterator[str]:
    for it in admissions.everything(db):
        if runs.is_run(it):
            if it.task_id not in started:
                yield f"an agent ran {it.task_id}, which is no task that it took on"
            started.discard(it.task_id)
        elif it.is_credited and it.payment is not None:
            booked, paid = fundings.pop(it.payment.quote_id, None), it.payment
            if booked is None or booked.amount != paid.price.units or paid.state != "settled":
                yield f"the funding {it.task_id!r} is not one settled payment, credited in full"
            elif it.brief is not None and booked != ledger.funding_of(it):
                yield f"the funding {it.task_id!r} was credited to another profile"
    yield from (f"the funding booked for quote {quote} has no payment" for quote in fundings)
    yield from (f"an agent took on {task}, which has no run" for task in sorted(started))


def problems(db: Db) -> Iterator[str]:
    balances: Counter[Account] = Counter()
    by_task: defaultdict[str, set[Transfer]] = defaultdict(set)
    fundings: dict[str, Transfer] = {}
    for booking in ledger.bookings(db):
        transfer = booking.transfer
        balances[transfer.source] -= transfer.amount
        balances[transfer.target] += transfer.amount
        if transfer.source != OUTSIDE and balances[transfer.source] < 0:
            yield f"booking {booking.number} overdraws {transfer.source.profile}"
        if transfer.kind in _OF_TASKS:
            by_task[transfer.reference].add(transfer)
        elif not _crosses_rightly(transfer):
            yield f"booking {booking.number} is between the wrong accounts for a {transfer.kind}"
        if transfer.kind == "funding":
            fundings[transfer.reference] = transfer

    total = balances[OUTSIDE]
    for profile in ledger.profiles(db, None, "", MAX_NUMBER):
        total += profile.available + profile.held
        booked = (
            balances[Account(profile.name, "available")],
            balances[Account(profile.name, "held")],
        )
        if (profile.available, profile.held) != booked:
            yield f"the balance of {profile.name} is not the sum of its bookings"
    if total:
        yield f"the market's ledger sums to {total}, not to zero"

    awards: Counter[str] = Counter()
    started: set[str] = set()
    for deal in deals.everything(db):
        if not deals.is_filed_rightly(db, deal):
            yield f"{deal.id} is filed otherwise than its record says, or its thread has a gap"
        if deal.agent in ("started", "held", "delivered"):
            started.add(deal.id)
        transfers = by_task.pop(deal.id, set())
        if transfers != _expected(deal, bool(transfers)):
            yield f"the bookings of {deal.id} are not those of a task that is {deal.phase}"
        if deal.listing and deal.phase in (*HOLDING, Phase.COMPLETED):
            awards[deal.listing] += 1
    yield from (f"{listing} was awarded {n} times" for listing, n in awards.items() if n > 1)
    yield from (f"the ledger has bookings for {task}, which is no task" for task in by_task)
    yield from payouts.problems(db)
    yield from _admission_problems(db, fundings, started)
