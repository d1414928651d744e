"""`import`: Net's stores into the journal of a stopped node, whole or not at all."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from tallynode.config import layout
from tallynode.config.model import Config
from tallynode.journal import admissions, orders
from tallynode.journal.database import Db
from tallynode.journal.orders import Order
from tallynode.journal.sales import Admission, Phase
from tallynode.journal.values import day_of
from tallynode.journal.writer import offline_snapshot, offline_transaction
from tallynode.node.net_import.plan import make_plan
from tallynode.node.net_import.stores import Place, open_stores
from tallynode.node.provider.catalog import Catalog
from tallynode.node.recovery.offline import claim_journal
from tallynode.node.support.errors import Refused


class StoreFound(Struct):
    kind: str
    file: str


class Unhonoured(Struct):
    owner: str
    task_id: str
    why: str


class Report(Struct, kw_only=True):
    stores: list[StoreFound]
    ignored: list[str]
    others: list[str]
    tasks: int
    orders: int
    already_imported: int
    left_behind: int
    unresolved: int
    unhonoured: list[Unhonoured]


def _is_new(place: Place, name: str, known: Admission | Order | None, digest: str | None) -> bool:
    if known is not None and known.imported != digest:
        how = "from a different state of these stores" if known.imported else "of its own"
        raise place.refusal(f"the journal already has {name}, {how}", "import_clash")
    return known is None


def _add_task(db: Db, place: Place, it: Admission) -> bool:
    name = f"task {it.task_id!r} of {it.owner}"
    if not _is_new(place, name, admissions.get(db, it.key), it.imported):
        return False
    if (other := admissions.rival(db, it)) is not None:
        cause = f"its payment or reservation belongs to task {other.task_id!r} of {other.owner}"
        raise place.refusal(cause, "import_clash")
    admissions.save(db, None, it)
    return True


def _add_order(db: Db, place: Place, it: Order) -> bool:
    name = f"order {it.brief.task_id!r} with {it.provider}"
    if new := _is_new(place, name, orders.get(db, it.key), it.imported):
        orders.save(db, None, it)
    return new


def import_stores(config: Config, sources: Sequence[Path], now: int, *, dry_run: bool) -> Report:
    path = config.directory.resolve() / layout.JOURNAL
    with open_stores(sources, path) as found:
        if not found.stores:
            names = ", ".join(map(str, sources))
            raise Refused("nothing_to_import", f"found none of Net's stores in {names}")
        plan = make_plan(found, config.identity, Catalog(config).served, now)
        with (offline_snapshot if dry_run else offline_transaction)(path) as db:
            claim_journal(db, config)
            tasks = [it for place, it in plan.tasks if _add_task(db, place, it)]
            bought = [it for place, it in plan.orders if _add_order(db, place, it)]
            for amount in plan.carried:
                orders.carry(db, day_of(now), amount)
    queued = [it.queue_from for it in tasks] + [it.queue_from for it in bought]
    return Report(
        stores=[StoreFound(it.kind, str(it.path)) for it in found.stores],
        ignored=list(map(str, found.ignored)),
        others=plan.others,
        tasks=len(tasks),
        orders=len(bought),
        already_imported=len(plan.tasks) + len(plan.orders) - len(queued),
        left_behind=plan.left_behind,
        unresolved=sum(since is not None for since in queued),
        unhonoured=[
            Unhonoured(str(it.owner), it.task_id, it.log)
            for it in tasks
            if it.phase is Phase.REVOKED
        ],
    )
