"""The routes that report what this node has earned and spent, and what its wallet holds."""

from collections.abc import Callable
from datetime import date, timedelta
from typing import Any

from tallynode.config.model import Config
from tallynode.journal import earnings
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.admin.views import peer_name, token_views
from tallynode.node.chain.clients import ChainClients
from tallynode.node.recovery.wallet_audit import wallet_balances
from tallynode.node.requester.spending import Spending, spending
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


def _days(request: api.DayRange) -> tuple[int, int]:
    since, until = request.since or date.min, request.until or date.max
    if since > until:
        raise Problem(400, "bad_request", f"`since` ({since}) is after `until` ({until})")
    return (since - _EPOCH).days, (until - _EPOCH).days


def _spend_fields(sums: Spending) -> dict[str, Any]:
    return {
        "purchases": sums.purchases,
        "paid": str(sums.paid),
        "refunds": sums.refunds,
        "refunded": str(sums.refunded),
        "net": str(sums.paid - sums.refunded),
    }


def routes(config: Callable[[], Config], journal: Journal, chains: ChainClients) -> Routes:
    async def report(request: api.DayRange) -> api.EarningsReport:
        days = _days(request)
        rows = journal.read(lambda db: earnings.between(db, *days))
        tokens = token_views(config(), ((row.network, row.asset) for row in rows))
        return api.EarningsReport([_earning_view(row) for row in rows], tuple(tokens))

    async def spend(request: api.DayRange) -> api.SpendReport:
        items: list[api.SpendView] = []
        by_asset: dict[tuple[str, str], Spending] = {}
        for key, sums in sorted((await spending(journal, *_days(request))).items()):
            day, provider, service, network, asset, origin = key
            name = origin or peer_name(config(), provider)
            about = _EPOCH + timedelta(day), str(provider), name, service
            items.append(api.SpendView(*about, network, asset, **_spend_fields(sums)))
            by_asset.setdefault((network, asset), Spending()).add(sums)
        totals = [api.SpendTotal(*asset, **_spend_fields(sums)) for asset, sums in by_asset.items()]
        return api.SpendReport(items, totals, tuple(token_views(config(), by_asset)))

    async def wallet(_: NoFields) -> api.WalletView:
        settings, signer = config().wallet, chains.signer()
        if settings is None or signer is None:
            advice = 'set settlement = "x402", and wallet_key_file or wallet_signer, in [payments]'
            raise Refused("no_wallet", f"this node has no wallet; {advice}")
        balances = await wallet_balances(config(), journal, chains)
        return api.WalletView(signer.address, "command" if settings.signer else "key", balances)

    return [
        Route(api.EARNINGS, report, read_only_handler=report),
        Route(api.SPEND, spend, read_only_handler=spend),
        Route(api.WALLET, wallet),
    ]
