"""The routes for a reload, and for the journal's backup and audit."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from tallynode.config.model import Config
from tallynode.journal import backup
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.chain.clients import ChainClients
from tallynode.node.recovery.audit import audit
from tallynode.node.recovery.offline import require_new
from tallynode.node.recovery.wallet_audit import compare_wallet
from tallynode.wire.admin import maintenance as api
from tallynode.wire.admin.endpoint import NoFields


def routes(
    config: Callable[[], Config],
    journal: Journal,
    chains: ChainClients,
    now_ns: Callable[[], int],
    reload_config: Callable[[], Awaitable[None]],
) -> Routes:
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
        Route(api.RELOAD, reload),
        Route(api.BACKUP, back_up),
        Route(api.VERIFY, verify),
    ]
