"""Routes about the node as a whole."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tallynode.journal import admissions, orders
from tallynode.journal import backup as copies
from tallynode.journal.database import Db
from tallynode.node.admin.http.routing import NoParams, Problem, Route
from tallynode.node.admin.params import Params, Text
from tallynode.node.admin.views import without_text
from tallynode.node.daemon import Node
from tallynode.node.recovery import unresolved
from tallynode.node.recovery.audit import audit
from tallynode.node.recovery.offline import require_new
from tallynode.node.recovery.unresolved import payout_entries
from tallynode.wire.admin.maintenance import Audit
from tallynode.wire.admin.unresolved import OrderEntry, PayoutEntry, TaskEntry


class Queues(Struct, omit_defaults=True):
    tasks: list[TaskEntry]
    orders: list[OrderEntry]
    payouts: tuple[PayoutEntry, ...] = ()


class Reloaded(Struct):
    services: int
    peers: int


class BackupParams(Params):
    file: Text  # An absolute path, which the daemon writes.


class Backup(Struct):
    file: str
    bytes: int


def routes(node: Node, reload: Callable[[], Awaitable[None]]) -> list[Route[Any, Any]]:
    journal, now = node.journal, node.world.now_ns

    async def queues(_: NoParams) -> Queues:
        def read(db: Db) -> Queues:
            at, assets = now(), node.config.assets
            return Queues(
                [unresolved.task_entry(it, at, assets) for it in admissions.queued(db, at)],
                [unresolved.order_entry(it, at, assets) for it in orders.queued(db, at)],
                payout_entries(db, at, assets),
            )

        return journal.read(read)

    async def bare(_: NoParams) -> Queues:
        def read(db: Db) -> Queues:
            at, assets = now(), node.config.assets
            return Queues(
                [
                    unresolved.task_entry(replace(it, log=""), at, assets)
                    for it in admissions.queued(db, at)
                ],
                [
                    without_text(unresolved.order_entry(it, at, assets))
                    for it in orders.queued(db, at)
                ],
                payout_entries(db, at, assets),
            )

        return journal.read(read)

    async def reloaded(_: NoParams) -> Reloaded:
        await reload()
        return Reloaded(len(node.config.services), len(node.config.peers))

    async def backup(params: BackupParams) -> Backup:
        file = Path(params.file)
        if not file.is_absolute() or "\0" in params.file:
            raise Problem(400, "bad_request", "`file` must be an absolute path")
        require_new(file)
        return Backup(params.file, await journal.scan(lambda db: copies.backup(db, file, now())))

    async def verify(_: NoParams) -> Audit:
        return await journal.scan(audit)

    return [
        Route("GET", "/v1/unresolved", "Both unresolved queues.", NoParams, Queues, queues, bare),
        Route(
            "POST", "/v1/reload", "Apply node.toml, or none of it.", NoParams, Reloaded, reloaded
        ),
        Route("POST", "/v1/backup", "Copy the journal.", BackupParams, Backup, backup),
        Route("POST", "/v1/verify", "Audit the whole journal.", NoParams, Audit, verify),
    ]
