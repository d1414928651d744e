"""The report of what was earned."""

from datetime import date, timedelta
from typing import Any

from msgspec import Struct

from tallynode.journal import earnings
from tallynode.node.admin.http.routing import Problem, Route
from tallynode.node.admin.params import Params
from tallynode.node.admin.tokens import Token, tokens
from tallynode.node.daemon import Node

_EPOCH = date(1970, 1, 1)


class Days(Params):
    """UTC days. Both ends count."""

    since: date | None = None
    until: date | None = None


class EarningView(Struct):
    day: date
    service: str
    network: str
    asset: str
    sales: int
    paid: str
    refunds: int
    refunded: str
    net: str


class Earnings(Struct, omit_defaults=True):
    items: list[EarningView]
    tokens: tuple[Token, ...] = ()


def _view(it: earnings.Earning) -> EarningView:
    return EarningView(
        day=_EPOCH + timedelta(it.day),
        service=it.service,
        network=it.network,
        asset=it.asset,
        sales=it.sales,
        paid=str(it.paid),
        refunds=it.refunds,
        refunded=str(it.refunded),
        net=str(it.paid - it.refunded),
    )


def routes(node: Node) -> list[Route[Any, Any]]:
    async def report(params: Days) -> Earnings:
        since, until = params.since or date.min, params.until or date.max
        if since > until:
            raise Problem(400, "bad_request", f"`since` ({since}) is after `until` ({until})")
        days = (since - _EPOCH).days, (until - _EPOCH).days
        rows = node.journal.read(lambda db: earnings.between(db, *days))
        return Earnings([_view(it) for it in rows], tuple(tokens(node.config, rows)))

    summary = "Payments and refunds by day and service."
    return [Route("GET", "/v1/earnings", summary, Days, Earnings, report, for_readers=report)]
