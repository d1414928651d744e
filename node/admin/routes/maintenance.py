"""The routes for the unresolved queues, a reload, and the journal's backup and audit."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal import admissions, backup, orders
from tallynode.journal.database import Db
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.admin.views import without_text
from tallynode.node.chain.clients import ChainClients
from tallynode.node.recovery import unresolved
from tallynode.node.recovery.audit import audit
from tallynode.node.recovery.offline import require_new
from tallynode.node.recovery.wallet_audit import compare_wallet
from tallynode.wire.admin import maintenance as api
from tallynode.wire.admin.endpoint import NoFields
from tallynode.wire.admin.unresolved import UNRESOLVED, UnresolvedQueues


def routes(
    config: Callable[[], Config],
    journal: Journal,
    chains: ChainClients,
    now_ns: Callable[[], int],
    reload_config: Callable[[], Awaitable[None]],
) -> Routes:
    def read_queues(db: Db, *, with_text: bool) -> UnresolvedQueues:
        now, assets = now_ns(), config().assets
        sold = admissions.queued(db, now)
        bought = [unresolved.order_entry(order, now, assets) for order in orders.queued(db, now)]
        if not with_text:
            sold = [replace(admission, log="") for admission in sold]
            bought = [without_text(entry) for entry in bought]
        tasks = [unresolved.task_entry(admission, now, assets) for admission in sold]
        return UnresolvedQueues(tasks, bought, unresolved.payout_entries(db, now, assets))

    async def queues(_: NoFields) -> UnresolvedQueues:
        return journal.read(lambda db: read_queues(db, with_text=True))

    async def queues_without_text(_: NoFields) -> UnresolvedQueues:
        return journal.read(lambda db: read_queues(db, with_text=False))

    async def reload(_: NoFields) -> api.ReloadReply:
        await reload_config()
        return api.ReloadReply(len(config().services), len(config().peers))

    async def back_up(request: api.BackupRequest) -> api.BackupReply:
        file = Path(request.file)
        if not file.is_absolute() or "\0" in request.file:
            raise Problem(400, "bad_request", "`file` must be an absolute path")
        require_new(file)
        size = await journal.scan(lambda db: backup.backup(db, file, now_ns()))
        return api.BackupReply(request.file, size)

    async def verify(_: NoFields) -> api.Audit:
        result = await journal.scan(audit)
        await compare_wallet(config(), journal, chains, result)
        return result

    return [
        Route(UNRESOLVED, queues, read_only_handler=queues_without_text),
        Route(api.RELOAD, reload),
        Route(api.BACKUP, back_up),
        Route(api.VERIFY, verify),
    ]
