"""What this node may pay. Pure."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from tallynode.config.model import Config, SpendLimit
from tallynode.config.tokens import EVM, Assets
from tallynode.journal.orders import Approval, Refusal
from tallynode.journal.values import Money
from tallynode.wire.payments import units

NEEDS_APPROVAL = "needs_approval"

# The most that one task may cost: in atomic units, or in a token's own, such as "0.25 USDC".
_IN_TOKENS = rf"[0-9]{{1,39}}(\.[0-9]{{1,38}})? {units.SYMBOL.pattern}"
Cap = Annotated[str, Meta(pattern=rf"\A(0|[1-9][0-9]{{0,38}}|{_IN_TOKENS})\Z")]


def shown(assets: Assets, price: Money, amount: int | None = None) -> str:
    """The price, or another amount of its asset, for people."""
    return assets.show(price.network, price.asset, price.units if amount is None else amount)


def limit_for(limits: Sequence[SpendLimit], price: Money) -> SpendLimit | None:
    spelled = str.lower if price.network.startswith(EVM) else str
    named = price.network, spelled(price.asset)
    return next((it for it in limits if (it.network, spelled(it.asset)) == named), None)


def _over_cap(assets: Assets, price: Money, cap: str) -> str | None:
    if cap.isdigit():
        most = int(cap)
    elif (asset := assets.find(price.network, price.asset)) is None:
        return f"the cap is {cap}, and the price is in {price.asset!r}"
    else:
        try:
            most = units.parse(cap, asset.symbol, asset.decimals)
        except ValueError as error:
            return f"the cap, {cap}, {error}"
    if price.units <= most:
        return None
    return f"the price, {shown(assets, price)}, is over the cap of {shown(assets, price, most)}"


def objection(
    limits: Sequence[SpendLimit],
    price: Money,
    spent_today: int,
    cap: str | None,
    with_provider: int,
    assets: Assets,
) -> Refusal | None:
    """What no approval lifts. Both sums are today's, and count what is only held."""
    if cap is not None and (why := _over_cap(assets, price, cap)):
        return Refusal("max_price", why, retryable=False)
    if (limit := limit_for(limits, price)) is None:
        why = f"no [[spend]] entry allows {price.asset!r} on {price.network!r}"
        return Refusal("spend_limit", why, retryable=False)
    for before, most, passed in (
        (0, limit.max_per_task, "is over max_per_task"),
        (spent_today, limit.max_per_day, "would take today's spend over max_per_day"),
        (
            with_provider,
            limit.max_per_provider_per_day,
            "would take today's spend with this provider over max_per_provider_per_day",
        ),
    ):
        if most is not None and before + price.units > most:
            why = f"the price, {shown(assets, price)}, {passed} ({shown(assets, price, most)})"
            return Refusal("spend_limit", why, retryable=False)
    return None


def covers(approval: Approval | None, price: Money) -> bool:
    if approval is None:
        return False
    agreed = approval.price
    same = (agreed.network, agreed.asset) == (price.network, price.asset)
    return same and price.units <= agreed.units


def reason_to_wait(config: Config, price: Money, approval: Approval | None) -> Refusal | None:
    limit = limit_for(config.spend, price)
    above = limit.approve_above if limit else None
    if above is None or price.units <= above or covers(approval, price):
        return None
    assets = config.assets
    if approval is None:
        what = f"is over approve_above ({shown(assets, price, above)})"
    else:
        what = f"is no longer the {shown(assets, approval.price)} that was approved"
    why = f"the price, {shown(assets, price)}, {what}, so it waits for the operator's approval"
    return Refusal(NEEDS_APPROVAL, why, retryable=False)
