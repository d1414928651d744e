"""Writes the records of Net's stores to the journal of a stopped node, in one transaction."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from tallynode.config import layout
from tallynode.config.model import Config
from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.database import Db
from tallynode.journal.orders import Order
from tallynode.journal.values import day_of
from tallynode.journal.writer import offline_snapshot, offline_transaction
from tallynode.node.net_import.plan import make_plan
from tallynode.node.net_import.stores import Location, open_stores
from tallynode.node.provider.catalog import Catalog
from tallynode.node.recovery.offline import claim_journal
from tallynode.node.support.errors import Refused


class StoreFound(Struct):
    """One of Net's stores that the import has read."""

    kind: str
    file: str


class Unhonoured(Struct):
    """An imported task or payment that this node will not run, and the reason."""

    owner: str
    task_id: str
    why: str


class ImportReport(Struct, kw_only=True):
    """What an import has done, or what a dry run would do."""

    stores: list[StoreFound]
    ignored: list[str]
    others: list[str]
    tasks: int
    orders: int
    already_imported: int
    left_behind: int
    unresolved: int
    # These peers cannot reach their tasks until they prove their identity or are given an address.
    owners_without_address: list[str]
    unhonoured: list[Unhonoured]


def _is_new(
    location: Location, name: str, known: Admission | Order | None, digest: str | None
) -> bool:
    if known is not None and known.imported != digest:
        origin = "from a different state of these stores" if known.imported else "of its own"
        raise location.refusal(f"the journal already has {name}, {origin}", "import_clash")
    return known is None


def _add_task(db: Db, location: Location, admission: Admission) -> bool:
    name = f"task {admission.task_id!r} of {admission.owner}"
    if not _is_new(location, name, admissions.get(db, admission.key), admission.imported):
        return False
    if (other := admissions.rival(db, admission)) is not None:
        cause = f"its payment or reservation belongs to task {other.task_id!r} of {other.owner}"
        raise location.refusal(cause, "import_clash")
    admissions.save(db, None, admission)
    return True


def _add_order(db: Db, location: Location, order: Order) -> bool:
    name = f"order {order.brief.task_id!r} with {order.provider}"
    if new := _is_new(location, name, orders.get(db, order.key), order.imported):
        orders.save(db, None, order)
    return new


def import_stores(
    config: Config, sources: Sequence[Path], now: int, *, dry_run: bool
) -> ImportReport:
    path = config.directory.resolve() / layout.JOURNAL
    with open_stores(sources, path) as found:
        if not found.stores:
            names = ", ".join(map(str, sources))
            raise Refused("nothing_to_import", f"found none of Net's stores in {names}")
        plan = make_plan(found, config.identity, Catalog(config).served, now)
        with (offline_snapshot if dry_run else offline_transaction)(path) as db:
            claim_journal(db, config)
            tasks = [task for location, task in plan.tasks if _add_task(db, location, task)]
            bought = [order for location, order in plan.orders if _add_order(db, location, order)]
            for amount in plan.carried:
                orders.carry(db, day_of(now), amount)
    queued = [task.queue_from for task in tasks] + [order.queue_from for order in bought]
    placed = {peer.node_id for peer in config.peers if peer.address or peer.calls_from}
    owners = {int(str(task.owner)) for task in tasks if task.owner.kind == "peer"}
    return ImportReport(
        owners_without_address=[str(node_id) for node_id in sorted(owners - placed)],
        stores=[StoreFound(store.kind, str(store.path)) for store in found.stores],
        ignored=list(map(str, found.ignored)),
        others=plan.others,
        tasks=len(tasks),
        orders=len(bought),
        already_imported=len(plan.tasks) + len(plan.orders) - len(queued),
        left_behind=plan.left_behind,
        unresolved=sum(since is not None for since in queued),
        unhonoured=[
            Unhonoured(str(task.owner), task.task_id, task.log)
            for task in tasks
            if task.phase is Phase.REVOKED
        ],
    )
