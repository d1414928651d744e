"""Reads a service's `may_buy`, which lets the service's tasks buy from other nodes."""

from collections.abc import Sequence

from attrs import evolve

from tallynode.config import values
from tallynode.config.assets import amount_of
from tallynode.config.model import MayBuy, Service, SpendLimit
from tallynode.config.money import Payments, read_asset
from tallynode.config.table import Table
from tallynode.wire.payments import mock

MAX_SERVICES = 64
DEFAULT_BUDGETS_PER_DAY = 10  # The default of `max_refunded_per_day`, as a multiple of the budget.

_EXAMPLE = '{ services = ["embed"], budget = "300" }'


def read_may_buy(
    entry: Table, service: Service, payments: Payments, spend: Sequence[SpendLimit]
) -> MayBuy:
    if not isinstance(entry.data["may_buy"], dict):
        raise entry.error("may_buy", f"must be a table, such as {_EXAMPLE}")
    if service.executor != "worker" or "a2a" in entry or "temporal" in entry:
        raise entry.error("may_buy", "is only for a `function` or a `worker`, which can call `buy`")
    table = entry.table("may_buy")
    table.check_keys("a service's may_buy")
    services = table.required("services", _service_ids, f"list what may be bought: {_EXAMPLE}")
    hint = 'give the most that one task may spend, or "0" to allow only free services'
    if table.data.get("budget") in ("0", 0):
        return MayBuy(services, mock.NETWORK, mock.ASSET, "0", "0")
    if not spend:
        raise table.error("budget", "needs a [[spend]] entry, without which this node pays nothing")
    if "asset" in table or "network" in table:
        asset = read_asset(table, payments, "budget")
    elif len(spend) > 1:
        raise table.error("asset", "is missing; name the asset of one of the [[spend]] entries")
    else:
        named = {"network": spend[0].network, "asset": spend[0].asset}
        asset = read_asset(evolve(table, data={**table.data, **named}), payments, "budget")
    if not any((limit.network, limit.asset) == (asset.network, asset.asset) for limit in spend):
        raise table.error("asset", "has no [[spend]] entry, without which this node pays nothing")
    budget = table.required("budget", amount_of(asset), hint)
    per_day = table.optional("max_refunded_per_day", amount_of(asset))
    if per_day is not None and per_day < budget:
        raise table.error("max_refunded_per_day", "must be at least `budget`, or no task could buy")
    per_day = per_day or DEFAULT_BUDGETS_PER_DAY * budget
    return MayBuy(services, asset.network, asset.asset, str(budget), str(per_day))


def _service_ids(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not 1 <= len(value) <= MAX_SERVICES:
        raise ValueError(f'must list from 1 to {MAX_SERVICES} service ids, such as ["embed"]')
    return tuple(map(values.word, value))
