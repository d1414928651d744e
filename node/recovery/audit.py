"""The `verify` command, which reads the whole journal and checks it against the invariants."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from tallynode.journal import admissions, backup, earnings, orders, table_checks
from tallynode.journal import prepaid as accounts
from tallynode.journal.admissions import Admission, Payment, Phase
from tallynode.journal.artifacts import Artifact
from tallynode.journal.database import Db
from tallynode.journal.orders import SETTLED, Order, OrderPhase
from tallynode.journal.prepaid import NOTHING, AccountKey, Figures, Posting
from tallynode.journal.values import NEVER
from tallynode.node.artifacts import tasks as files
from tallynode.node.market import audit as market
from tallynode.node.provider import lifecycle as selling
from tallynode.node.recovery import balances
from tallynode.node.requester import lifecycle as buying
from tallynode.node.requester.selection import choice
from tallynode.wire import json_codec
from tallynode.wire.a2a import hashes
from tallynode.wire.admin.maintenance import Audit
from tallynode.wire.artifacts import ref_of
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import prepaid
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.http import PaymentSignature
from tallynode.wire.payments.quote import read_quote
from tallynode.wire.payments.refund import read_note

MAX_PROBLEMS = 100

# An order in one of these phases has sent its payment, so its price must count as spend.
_SPENDING = tuple(
    phase for phase in OrderPhase if phase not in (*buying.UNPAID, *SETTLED, OrderPhase.SUBMITTING)
)


def _voucher_problems(voucher: bytes, voucher_id: str) -> Iterator[str]:
    """Check a voucher, if there is one. Raises Malformed."""
    if voucher:
        prepaid.read_voucher(voucher)
        if prepaid.voucher_id(voucher) != voucher_id:
            yield "the stored voucher is not the one that paid"


def _payment_problems(payment: Payment) -> Iterator[str]:
    agreed = payment.quote_id, payment.payer.hex(), payment.price.amount, payment.price.asset
    try:
        yield from _voucher_problems(payment.voucher, payment.quote_id)
        if payment.billing_event is not None:
            bill = read_billing(payment.billing_event)
            if (bill.quote_id, bill.payer, bill.amount, bill.asset) != agreed:
                yield "the billing event is for another payment"
        if payment.state == "refunded":
            note = read_note(payment.refund_note or "")
            owed = payment.quote_id, payment.payer.hex(), payment.refund.amount, payment.price.asset
            if (note.quote_id, note.payer, note.amount, note.asset) != owed:
                yield "the refund note is for another payment"
    except Malformed as error:
        yield f"a signed record of the payment is invalid: {error}"


def _task_problems(db: Db, admission: Admission) -> Iterator[str]:
    payment = admission.payment
    if admission.launched != admissions.in_ledger(db, admission.key):
        yield "the record disagrees with the launch ledger about whether the task ran"
    if admission.launched and admission.phase in (*selling.OPEN, Phase.REVOKED):
        yield f"the task ran, yet is {admission.phase}"
    if admission.phase is Phase.RUNNING and not admission.launched:
        yield "the task is running without a claim"
    if admission.launched_by_net:
        if admission.imported is None or not admission.launched or admission.phase is Phase.RUNNING:
            yield "the task is marked as run by Net, yet is not imported or has not ended"
    elif admission.price is not None and (
        admission.launched or admission.phase in selling.AWAITING_SUBMIT
    ):
        if payment is None or payment.state == "settling":
            yield f"the task is {admission.phase} without a settled payment"
        elif payment.price != admission.price:
            yield f"the task costs {admission.price}, and {payment.price} was paid"
    if payment is not None:
        if admission.phase is Phase.RESERVED:
            yield "the task has a payment that its state does not show"
        if payment.state.startswith("refund") and admission.phase in (*selling.OPEN, Phase.RUNNING):
            yield "the task is refunded, yet can still run"
        yield from _payment_problems(payment)
    if (
        admission.terms
        and admission.brief
        and hashes.commitment(admission.terms.offer, admission.brief) != admission.commitment
    ):
        yield "the brief or offer is not the one that was committed to"
    yield from files.problems(db, admission)
    if stale := admissions.stale_columns(db, admission):
        yield f"these columns disagree with the record: {', '.join(stale)}"
    if selling.indexed(admission) != admission:
        yield "the slot, deadline or place in the unresolved queue does not follow from the state"


def _order_problems(db: Db, order: Order) -> Iterator[str]:
    if order.quoted is not None:
        if order.phase in _SPENDING and order.spent_on is None:
            yield f"the order is {order.phase}, yet counts against no spend limit"
        try:
            if order.quoted.prepaid:
                yield from _voucher_problems(order.quoted.payload, order.quoted.quote_id)
            elif order.web is not None:
                json_codec.decode(order.quoted.quote, PaymentSignature)
            elif read_quote(order.quoted.quote).quote_id != order.quoted.quote_id:
                yield "the stored quote does not have the order's quote id"
        except Malformed as error:
            yield f"the stored quote is invalid: {error}"
    if order.remainder is not None and order.phase is not OrderPhase.REFUNDED and not order.web:
        try:
            if read_note(order.refund_note or "").remainder != order.remainder:
                yield "the remainder is not the one that the provider's note states"
        except Malformed as error:
            yield f"the note of the remainder is invalid: {error}"
    if order.phase is OrderPhase.REFUNDED and order.refund_note is None:
        yield "the order is refunded without a note"
    if stale := orders.stale_columns(db, order):
        yield f"these columns disagree with the record: {', '.join(stale)}"
    if buying.indexed(order) != order:
        yield "the place in the unresolved queue does not follow from the state"


def _earned(admission: Admission) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yield what one sale adds to the earnings, under the keys that `_reported` uses."""
    if (
        (payment := admission.payment) is not None
        and payment.state != "settling"
        and admission.is_sale
    ):
        for column in ("paid", "refunded") if payment.state == "refunded" else ("paid",):
            key = admission.service, payment.price.network, payment.price.asset, column
            yield key, (payment.price if column == "paid" else payment.refund).units
            yield (*key, "count"), 1


def _reported(db: Db) -> Counter[tuple[str, ...]]:
    """Sum the stored daily earnings over all days."""
    totals: Counter[tuple[str, ...]] = Counter()
    for earning in earnings.between(db, 0, NEVER):
        for column, units, times in (
            ("paid", earning.paid, earning.sales),
            ("refunded", earning.refunded, earning.refunds),
        ):
            key = earning.service, earning.network, earning.asset, column
            totals.update({key: units, (*key, "count"): times})
    return totals


def audit(db: Db) -> Audit:
    """Check every record, and check that the stored totals are the sums of the records."""
    result = Audit(ok=False, tasks=0, orders=0, problems=backup.integrity_problems(db))
    spend: Counter[tuple[int, str, str]] = Counter()
    spend_by_provider: Counter[tuple[int, int, str, str]] = Counter()
    earned: Counter[tuple[str, ...]] = Counter()
    posted: dict[AccountKey, Figures] = {}

    def post(posting: Posting | None) -> None:
        if posting is not None:
            posted[posting.key] = posted.get(posting.key, NOTHING).plus(posting.figures)

    def report(subject: str, problems: Iterator[str]) -> None:
        if len(result.problems) < MAX_PROBLEMS:
            result.problems += [f"{subject}: {problem}" for problem in problems]

    try:
        result.problems += table_checks.problems(db)
        for task in admissions.everything(db):
            result.tasks += 1
            report(f"task {task.task_id!r} of {task.owner}", _task_problems(db, task))
            earned.update(dict(_earned(task)))
            post(admissions.posting_of(task))
        for order in orders.everything(db):
            result.orders += 1
            subject = f"order {order.brief.task_id!r} with {order.provider}"
            report(subject, _order_problems(db, order))
            post(orders.posting_of(order))
            if (hold := orders.hold_of(order)) is not None:
                day, price = hold
                spend[day, price.network, price.asset] += price.units
                spend_by_provider[day, order.provider, price.network, price.asset] += price.units
        report("buy any", islice(choice.problems(db), MAX_PROBLEMS))
        report("prepaid", islice(balances.problems(accounts.everything(db), posted), MAX_PROBLEMS))
        report("market", islice(market.problems(db), MAX_PROBLEMS))
        if (+spend, +spend_by_provider) != (orders.totals(db), orders.provider_totals(db)):
            result.problems.append("the daily spend totals are not the sums of the orders")
        if earned != _reported(db):
            result.problems.append("the earnings are not the sums of the payments")
    except (Malformed, ValueError) as error:  # An amount that is not a number raises ValueError.
        result.problems.append(f"a record cannot be read, so the audit stopped there: {error}")
    result.ok = not result.problems
    return result


def report_artifacts(result: Audit, damaged: list[Artifact]) -> None:
    for artifact in damaged[:MAX_PROBLEMS]:
        result.problems.append(f"the file of {ref_of(artifact.digest or '')} is gone or damaged")
    result.ok = not result.problems
