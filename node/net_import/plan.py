"""Deciding which of the stores' records are this node's, and what they become. Pure."""

from collections.abc import Mapping

from attrs import Factory, define

from tallynode.journal.orders import Order
from tallynode.journal.sales import Admission, Terms
from tallynode.journal.values import Money, Owner, day_of
from tallynode.node.net_import.formats import Attempt, Hold, Launch, Row
from tallynode.node.net_import.purchases import order_of, unaccounted
from tallynode.node.net_import.receipts import Receipt, read_receipts
from tallynode.node.net_import.sales import Sales
from tallynode.node.net_import.stores import Found, Place, Store, refusal
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.hashes import purchase_hash
from tallynode.wire.identity import Identity, node_id_of


@define
class Plan:
    tasks: list[tuple[Place, Admission]] = Factory(list)
    orders: list[tuple[Place, Order]] = Factory(list)
    carried: list[Money] = Factory(list)
    left_behind: int = 0
    others: list[str] = Factory(list)  # What belongs to another node, in words.


def _attempts(store: Store | None) -> list[tuple[Place, Attempt, bool]]:
    """Each with whether it is superseded. Older versions show that only by a different key."""
    return [
        (place, it, table == "superseded" or key != _live_key(it))
        for table in ("attempts", "superseded")
        for key, place, it in (store.entries(table, Attempt) if store else ())
    ]


def _live_key(it: Attempt) -> str:
    return f"{it.key.caller_hex}/{it.key.provider_node}/{it.key.task_id}"


def _keeper(
    journal: Store, receipts: list[Receipt], attempts: list[Attempt], node_id: int
) -> str | None:
    """Who wrote an admission journal, if not this node. It does not say, but other stores do."""
    records: list[Row | Launch] = [it for _, it in journal.rows("records", Row)]
    records += [it for _, it in journal.rows("ledger", Launch)]
    ids = {it.admission_id for it in records}
    purchases = {purchase_hash(it.admission_id or "", it.commitment) for it in records}
    keepers = {it.provider for it in receipts if it.purchase in purchases} | {
        str(it.key.provider_node)
        for it in attempts
        if it.prepared and it.prepared.reservation.admission_id in ids
    }
    keepers = keepers or {it.provider for it in receipts}
    if keepers:
        return None if str(node_id) in keepers else f"node {min(keepers)}"
    bought = any(it.owner.ours == Owner.peer(node_id) for it in records)
    return "a node that this one bought from" if bought else None


def _require_both(journal: Store | None, engine: Store | None, receipts: list[Receipt]) -> None:
    """Either store alone would pass paid tasks off as unpaid, or finished work as owed."""
    if journal is None and (sold := next((it for it in receipts if it.service), None)):
        cause = "is a payment for a task; name Net's admission journal too"
        raise sold.place.refusal(cause, "missing_store")
    if journal is not None and engine is None:
        priced = any(it.paid or it.state.quote_id for _, it in journal.rows("records", Row))
        if receipts or priced or any(it.quote_id for _, it in journal.rows("ledger", Launch)):
            cause = (
                "has tasks with a price; name Net's payment engine store too\n"
                'If there is none, a file that holds {"quotes": {}} stands for it.'
            )
            raise refusal(journal.path, cause, "missing_store")


def make_plan(
    found: Found, identity: Identity, served: Mapping[tuple[str, str], Terms], now: int
) -> Plan:
    plan, node_id = Plan(), identity.node_id
    journal, engine, policy = found.one("journal"), found.one("engine"), found.one("policy")
    receipts = read_receipts(engine, [it for it in found.stores if it.kind == "billing"])
    attempts = _attempts(found.one("purchases"))

    if journal and (keeper := _keeper(journal, receipts, [it for _, it, _ in attempts], node_id)):
        plan.others.append(f"{journal.path}: the tasks of {keeper}")
        journal = None
    foreign = {(it.place.path, it.provider) for it in receipts if it.provider != str(node_id)}
    plan.others += [f"{path}: payments to node {node}" for path, node in sorted(foreign)]
    receipts = [it for it in receipts if it.provider == str(node_id)]
    _require_both(journal, engine, receipts)
    sales = Sales(served, receipts, now)
    plan.tasks = list(sales.admissions(journal))
    plan.left_behind = sales.left_behind

    holds = {key: it for key, _, it in policy.entries("reservations", Hold)} if policy else {}
    theirs = [
        (place, it) for place, it, _ in attempts if it.key.caller_hex != identity.entity_id.hex()
    ]
    callers = {(place.path, node_id_of(bytes.fromhex(it.key.caller_hex))) for place, it in theirs}
    plan.others += [f"{path}: the purchases of node {node}" for path, node in sorted(callers)]
    for place, it, superseded in attempts:
        if it.key.caller_hex == identity.entity_id.hex():
            with place.blamed():
                order = order_of(it, superseded, holds, now)
            if order is None:
                plan.left_behind += 1
            else:
                plan.orders.append((place, order))
    if policy and theirs and len(theirs) == len(attempts):
        plan.others.append(f"{policy.path}: the spend of those purchases")
    elif policy:
        held = [holds[it.quote_id] for _, it in theirs if it.quote_id and it.quote_id in holds]
        plan.carried = unaccounted(policy, [it for _, it in plan.orders], held, day_of(now))

    if not (plan.tasks or plan.orders or plan.left_behind):
        lines = [f"the stores hold no task, payment or purchase of node {node_id}", *plan.others]
        if plan.others:
            lines.append(
                "Make the node with Net's identity:  tallynode init DIR --identity-key FILE"
            )
        raise Refused("nothing_to_import", "\n".join(lines))
    return plan
