"""The routes that report what this node has earned, and what its wallet holds."""

from collections.abc import Callable
from datetime import date, timedelta

from tallynode.config.model import Config
from tallynode.journal import earnings
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.admin.views import token_views
from tallynode.node.chain.clients import ChainClients
from tallynode.node.recovery.wallet_audit import wallet_balances
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import money as api
from tallynode.wire.admin.endpoint import NoFields

_EPOCH = date(1970, 1, 1)


def _earning_view(earning: earnings.Earning) -> api.EarningView:
    return api.EarningView(
        day=_EPOCH + timedelta(earning.day),
        service=earning.service,
        network=earning.network,
        asset=earning.asset,
        sales=earning.sales,
        paid=str(earning.paid),
        refunds=earning.refunds,
        refunded=str(earning.refunded),
        net=str(earning.paid - earning.refunded),
    )


def routes(config: Callable[[], Config], journal: Journal, chains: ChainClients) -> Routes:
    async def report(request: api.DayRange) -> api.EarningsReport:
        since, until = request.since or date.min, request.until or date.max
        if since > until:
            raise Problem(400, "bad_request", f"`since` ({since}) is after `until` ({until})")
        days = (since - _EPOCH).days, (until - _EPOCH).days
        rows = journal.read(lambda db: earnings.between(db, *days))
        tokens = token_views(config(), ((row.network, row.asset) for row in rows))
        return api.EarningsReport([_earning_view(row) for row in rows], tuple(tokens))

    async def wallet(_: NoFields) -> api.WalletView:
        settings, signer = config().wallet, chains.signer()
        if settings is None or signer is None:
            advice = 'set settlement = "x402", and wallet_key_file or wallet_signer, in [payments]'
            raise Refused("no_wallet", f"this node has no wallet; {advice}")
        balances = await wallet_balances(config(), journal, chains)
        return api.WalletView(signer.address, "command" if settings.signer else "key", balances)

    return [Route(api.EARNINGS, report, read_only_handler=report), Route(api.WALLET, wallet)]
