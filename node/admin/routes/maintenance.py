"""The routes for a reload, and for the journal's backup and audit."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from tallynode.config.model import Config
from tallynode.journal.artifacts import whole_among
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.chain.clients import ChainClients
from tallynode.node.recovery.audit import audit, report_artifacts
from tallynode.node.recovery.backup import damaged_artifacts, require_safe_destination, write_backup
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
        require_safe_destination(config().directory, file)
        directory, with_artifacts = config().directory, not request.journal_only
        return await journal.scan(
            lambda db: write_backup(db, directory, file, now_ns(), with_artifacts=with_artifacts)
        )

    async def verify(_: NoFields) -> api.Audit:
        result = await journal.scan(audit)
        if result.ok:
            bad = await journal.scan(lambda db: damaged_artifacts(db, config().directory, now_ns()))
            # An artifact may have been deleted during the scan, because nothing needs it any more.
            report_artifacts(result, journal.read(lambda db: whole_among(db, bad)))
        await compare_wallet(config(), journal, chains, result)
        return result

    return [
        Route(api.RELOAD, reload),
        Route(api.BACKUP, back_up),
        Route(api.VERIFY, verify),
    ]
