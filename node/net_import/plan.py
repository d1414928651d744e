"""Decides which records in Net's stores belong to this node, and converts them, without I/O."""

from collections.abc import Mapping

from attrs import Factory, define

from tallynode.journal.admissions import Admission, Terms
from tallynode.journal.orders import Order
from tallynode.journal.values import Money, Owner, day_of
from tallynode.node.net_import.formats import Attempt, LaunchRecord, SpendHold, TaskRecord
from tallynode.node.net_import.purchases import order_of, unaccounted
from tallynode.node.net_import.receipts import NetPayment, read_receipts
from tallynode.node.net_import.sales import SalesConverter
from tallynode.node.net_import.stores import FoundStores, Location, NetStore, refusal
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.hashes import purchase_hash
from tallynode.wire.identity import Identity, node_id_of


@define
class ImportPlan:
    """The records that an import will write, and an account of those that it will not."""

    tasks: list[tuple[Location, Admission]] = Factory(list)
    orders: list[tuple[Location, Order]] = Factory(list)
    carried: list[Money] = Factory(list)  # Today's spend that no imported order accounts for.
    left_behind: int = 0  # The number of records that involve no money and no launch.
    others: list[str] = Factory(list)  # Descriptions of what belongs to other nodes.


def _attempts(store: NetStore | None) -> list[tuple[Location, Attempt, bool]]:
    """Return each purchase attempt, and whether a later attempt has superseded it.

    Older versions of Net keep a superseded attempt among the live ones, under a different key.
    """
    return [
        (location, attempt, table == "superseded" or key != _live_key(attempt))
        for table in ("attempts", "superseded")
        for key, location, attempt in (store.entries(table, Attempt) if store else ())
    ]


def _live_key(attempt: Attempt) -> str:
    return f"{attempt.key.caller_hex}/{attempt.key.provider_node}/{attempt.key.task_id}"


def _other_writer(
    journal: NetStore, receipts: list[NetPayment], attempts: list[Attempt], node_id: int
) -> str | None:
    """Describe the node that wrote an admission journal, or return None if this node wrote it.

    The journal does not name its node, but the payments and purchases that refer to it do.
    """
    records: list[TaskRecord | LaunchRecord] = [
        row for _, row in journal.rows("records", TaskRecord)
    ]
    records += [launch for _, launch in journal.rows("ledger", LaunchRecord)]
    ids = {record.admission_id for record in records}
    purchases = {purchase_hash(record.admission_id or "", record.commitment) for record in records}
    writers = {receipt.provider for receipt in receipts if receipt.purchase in purchases} | {
        str(attempt.key.provider_node)
        for attempt in attempts
        if attempt.prepared and attempt.prepared.reservation.admission_id in ids
    }
    writers = writers or {receipt.provider for receipt in receipts}
    if writers:
        return None if str(node_id) in writers else f"node {min(writers)}"
    bought = any(attempt.owner.to_owner() == Owner.peer(node_id) for attempt in records)
    return "a node that this one bought from" if bought else None


def _require_both(
    journal: NetStore | None, engine: NetStore | None, receipts: list[NetPayment]
) -> None:
    """Refuse an admission journal without its payment engine store, and the reverse.

    With only the journal, paid tasks would look unpaid. With only the payments, finished work
    would look as if it were still owed.
    """
    if journal is None and (sold := next((paid for paid in receipts if paid.service), None)):
        cause = "is a payment for a task; name Net's admission journal too"
        raise sold.location.refusal(cause, "missing_store")
    if journal is not None and engine is None:
        priced = any(
            row.paid or row.state.quote_id for _, row in journal.rows("records", TaskRecord)
        )
        launched = any(launch.quote_id for _, launch in journal.rows("ledger", LaunchRecord))
        if receipts or priced or launched:
            cause = (
                "has tasks with a price; name Net's payment engine store too\n"
                'If there is none, name a file that holds {"quotes": {}} instead.'
            )
            raise refusal(journal.path, cause, "missing_store")


def make_plan(
    found: FoundStores, identity: Identity, served: Mapping[tuple[str, str], Terms], now: int
) -> ImportPlan:
    plan, node_id = ImportPlan(), identity.node_id
    journal, engine, policy = found.one("journal"), found.one("engine"), found.one("policy")
    receipts = read_receipts(engine, [store for store in found.stores if store.kind == "billing"])
    attempts = _attempts(found.one("purchases"))

    all_attempts = [attempt for _, attempt, _ in attempts]
    if journal and (writer := _other_writer(journal, receipts, all_attempts, node_id)):
        plan.others.append(f"{journal.path}: the tasks of {writer}")
        journal = None
    foreign_payments = {
        (receipt.location.path, receipt.provider)
        for receipt in receipts
        if receipt.provider != str(node_id)
    }
    plan.others += [f"{path}: payments to node {node}" for path, node in sorted(foreign_payments)]
    receipts = [receipt for receipt in receipts if receipt.provider == str(node_id)]
    _require_both(journal, engine, receipts)
    sales = SalesConverter(served, receipts, now)
    plan.tasks = list(sales.admissions(journal))
    plan.left_behind = sales.left_behind

    holds = (
        {key: hold for key, _, hold in policy.entries("reservations", SpendHold)} if policy else {}
    )
    foreign_attempts = [
        (location, attempt)
        for location, attempt, _ in attempts
        if attempt.key.caller_hex != identity.entity_id.hex()
    ]
    callers = {
        (location.path, node_id_of(bytes.fromhex(attempt.key.caller_hex)))
        for location, attempt in foreign_attempts
    }
    plan.others += [f"{path}: the purchases of node {node}" for path, node in sorted(callers)]
    for location, attempt, superseded in attempts:
        if attempt.key.caller_hex == identity.entity_id.hex():
            with location.naming_errors():
                order = order_of(attempt, superseded, holds, now)
            if order is None:
                plan.left_behind += 1
            else:
                plan.orders.append((location, order))
    if policy and foreign_attempts and len(foreign_attempts) == len(attempts):
        plan.others.append(f"{policy.path}: the spend of those purchases")
    elif policy:
        held = [
            holds[attempt.quote_id]
            for _, attempt in foreign_attempts
            if attempt.quote_id and attempt.quote_id in holds
        ]
        plan.carried = unaccounted(policy, [order for _, order in plan.orders], held, day_of(now))

    if not (plan.tasks or plan.orders or plan.left_behind):
        lines = [f"the stores hold no task, payment or purchase of node {node_id}", *plan.others]
        if plan.others:
            lines.append(
                "Make the node with Net's identity:  tallynode init DIR --identity-key FILE"
            )
        raise Refused("nothing_to_import", "\n".join(lines))
    return plan
