"""The `verify` command, which reads the whole journal and checks it against the invariants."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from tallynode.journal import admissions, backup, earnings, orders
from tallynode.journal import orders as purchases
from tallynode.journal.admissions import Admission, Payment, Phase
from tallynode.journal.database import Db
from tallynode.journal.orders import Order
from tallynode.journal.values import NEVER
from tallynode.node.artifacts import tasks as files
from tallynode.node.market import audit as market
from tallynode.node.provider import lifecycle as selling
from tallynode.node.requester import lifecycle as buying
from tallynode.node.requester.selection import choice
from tallynode.wire.a2a import hashes
from tallynode.wire.admin.maintenance import Audit
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.quote import read_quote
from tallynode.wire.payments.refund import read_note

MAX_PROBLEMS = 100

_SPENDING = tuple(
    phase
    for phase in purchases.OrderPhase
    if phase not in (*buying.UNPAID, *buying.SETTLED, purchases.OrderPhase.SUBMITTING)
)


def _payment_problems(payment: Payment) -> Iterator[str]:
    agreed = payment.quote_id, payment.payer.hex(), payment.price.amount, payment.price.asset
    try:
        if payment.billing_event is not None:
            bill = read_billing(payment.billing_event)
            if (bill.quote_id, bill.payer, bill.amount, bill.asset) != agreed:
                yield "its billing event is for another payment"
        if payment.state == "refunded":
            note = read_note(payment.refund_note or "")
            if (note.quote_id, note.payer, note.amount, note.asset) != agreed:
                yield "its refund note is for another payment"
    except Malformed as error:
        yield f"a signed record of its payment does not hold: {error}"


def _task_problems(db: Db, it: Admission) -> Iterator[str]:
    payment = it.payment
    if it.launched != admissions.in_ledger(db, it.key):
        yield "it disagrees with the launch ledger about whether it ran"
    if it.launched and it.phase in (*selling.OPEN, Phase.REVOKED):
        yield f"it ran, yet is {it.phase}"
    if it.phase is Phase.RUNNING and not it.launched:
        yield "it is running without a claim"
    if it.launched_by_net:
        if it.imported is None or not it.launched or it.phase is Phase.RUNNING:
            yield "it is marked as run by Net, yet is not an imported task that has ended"
    elif it.price is not None and (it.launched or it.phase in selling.WAITING):
        if payment is None or payment.state == "settling":
            yield f"it is {it.phase} without a settled payment"
        elif payment.price != it.price:
            yield f"it costs {it.price}, and {payment.price} was paid"
    if payment is not None:
        if it.phase is Phase.RESERVED:
            yield "it has a payment that its state does not show"
        if payment.state.startswith("refund") and it.phase in (*selling.OPEN, Phase.RUNNING):
            yield "it is refunded, yet can still run"
        yield from _payment_problems(payment)
    if it.terms and it.brief and hashes.commitment(it.terms.offer, it.brief) != it.commitment:
        yield "its brief or offer is not the one that was committed to"
    yield from files.problems(db, it)
    if stale := admissions.stale_columns(db, it):
        yield f"it is filed under another {', '.join(stale)} than its record has"
    if selling.indexed(it) != it:
        yield "its slot, deadline or place in the unresolved queue does not follow from its state"


def _order_problems(db: Db, it: Order) -> Iterator[str]:
    if it.quoted is not None:
        if it.phase in _SPENDING and it.spent_on is None:
            yield f"it is {it.phase}, yet counts against no spend limit"
        try:
            if read_quote(it.quoted.quote).quote_id != it.quoted.quote_id:
                yield "its stored quote is not the one that it names"
        except Malformed as error:
            yield f"its stored quote does not hold: {error}"
    if it.phase is purchases.OrderPhase.REFUNDED and it.refund_note is None:
        yield "it is refunded without a note"
    if stale := orders.stale_columns(db, it):
        yield f"it is filed under another {', '.join(stale)} than its record has"
    if buying.indexed(it) != it:
        yield "its place in the unresolved queue does not follow from its state"


def _earned(it: Admission) -> Iterator[tuple[tuple[str, ...], int]]:
    if (payment := it.payment) is not None and payment.state != "settling" and not it.is_funding:
        for column in ("paid", "refunded") if payment.state == "refunded" else ("paid",):
            key = it.service, payment.price.network, payment.price.asset, column
            yield key, payment.price.units
            yield (*key, "count"), 1


def _reported(db: Db) -> Counter[tuple[str, ...]]:
    totals: Counter[tuple[str, ...]] = Counter()
    for it in earnings.between(db, 0, NEVER):
        for column, units, times in (
            ("paid", it.paid, it.sales),
            ("refunded", it.refunded, it.refunds),
        ):
            key = it.service, it.network, it.asset, column
            totals.update({key: units, (*key, "count"): times})
    return totals


def audit(db: Db) -> Audit:
    result = Audit(ok=False, tasks=0, orders=0, problems=backup.integrity_problems(db))
    held: Counter[tuple[int, str, str]] = Counter()
    itemized: Counter[tuple[int, int, str, str]] = Counter()
    earned: Counter[tuple[str, ...]] = Counter()

    def report(subject: str, problems: Iterator[str]) -> None:
        if len(result.problems) < MAX_PROBLEMS:
            result.problems += [f"{subject}: {problem}" for problem in problems]

    try:
        for task in admissions.everything(db):
            result.tasks += 1
            report(f"task {task.task_id!r} of {task.owner}", _task_problems(db, task))
            earned.update(dict(_earned(task)))
        for order in orders.everything(db):
            result.orders += 1
            subject = f"order {order.brief.task_id!r} with {order.provider}"
            report(subject, _order_problems(db, order))
            if (hold := orders.hold_of(order)) is not None:
                day, price = hold
                held[day, price.network, price.asset] += price.units
                itemized[day, order.provider, price.network, price.asset] += price.units
        report("buy any", islice(choice.problems(db), MAX_PROBLEMS))
        report("market", islice(market.problems(db), MAX_PROBLEMS))
    except Malformed as error:
        result.problems.append(f"a record cannot be read, so the audit stopped there: {error}")
    else:
        if (+held, +itemized) != (orders.totals(db), orders.provider_totals(db)):
            result.problems.append("the daily spend totals are not the sums of the orders")
        if earned != _reported(db):
            result.problems.append("the earnings are not the sums of the payments")
    result.ok = not result.problems
    return result
