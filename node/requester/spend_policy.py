"""What this node may pay, and which of several prices it prefers.

A price is allowed if it is within the cap given to `buy`, and within the limits of the `[[spend]]`
entry for its asset. An allowed price above `approve_above` also needs the operator's approval.
A cap is written in atomic units, or in a token's own units, as in "0.25 USDC".

A top-up of a prepaid balance is not spend, but the balances and the day's spend together stay
within `max_per_day`. A task that a balance pays moves its price from the one to the other.

There are no exchange rates. Free work ranks first, then the assets in the order of their
`[[spend]]` entries, and only within one asset does the lower amount rank first.
"""

from collections.abc import Sequence

from tallynode.config.model import Config, SpendLimit
from tallynode.config.tokens import EVM, Assets
from tallynode.journal import conversations, orders, task_budgets
from tallynode.journal import prepaid as accounts
from tallynode.journal.database import Db
from tallynode.journal.orders import Approval, Order, OrderPhase, Refusal
from tallynode.journal.prepaid import AccountKey
from tallynode.journal.values import Money, day_of
from tallynode.node.requester import checks, events, lifecycle
from tallynode.node.requester.checks import PriceOption
from tallynode.node.requester.refusals import (
    BALANCE_LOW,
    NOT_NEEDED,
    PROVIDER_DENIED,
    QUOTE_EXPIRED,
    permanent_error,
)
from tallynode.wire.a2a.documents import Brief, Offer
from tallynode.wire.identity import node_id_of
from tallynode.wire.payments import units
from tallynode.wire.payments.prepaid import top_up_asset

Rank = tuple[int, int]  # A lower rank is a cheaper price.
FREE: Rank = (-1, 0)


def limit_for(limits: Sequence[SpendLimit], price: Money) -> SpendLimit | None:
    """Return the `[[spend]]` entry for the price's asset. An EVM address may be in any case."""
    normalize = str.lower if price.network.startswith(EVM) else str
    wanted = price.network, normalize(price.asset)
    for limit in limits:
        if (limit.network, normalize(limit.asset)) == wanted:
            return limit
    return None


def prepay_limit(config: Config, account: AccountKey) -> SpendLimit | None:
    """Return the `[[spend]]` entry that allows this prepaid account, if there is one."""
    limit = limit_for(config.spend, account.money(0))
    if limit is None or not limit.prepay or account.peer in config.denied_providers:
        return None
    return limit if any(peer.node_id == account.peer for peer in config.peers) else None


def room_today(db: Db, limit: SpendLimit, now: int) -> int:
    """Return what `max_per_day` leaves, after today's spend and all prepaid balances."""
    balances = accounts.total(db, "requester", limit.network, limit.asset) or 0
    spent = orders.spent(db, day_of(now), Money(limit.network, limit.asset, "0"))
    return limit.max_per_day - spent - balances


def rank(price: Money | None, limits: Sequence[SpendLimit]) -> Rank:
    if price is None:
        return FREE
    limit = limit_for(limits, price)
    return len(limits) if limit is None else limits.index(limit), price.units


def best_rank(prices: Sequence[Money], limits: Sequence[SpendLimit]) -> Rank:
    return min((rank(price, limits) for price in prices), default=FREE)


def choose_price(
    db: Db,
    config: Config,
    provider: int,
    pricing_terms: str,
    cap: str | None,
    approval: Approval | None,
    now: int,
    task_id: str = "",
) -> tuple[PriceOption, Refusal | None]:
    """Return the best of an offer's prices, and the refusal if even that price is not allowed.

    Raises StepError if this node has no means to pay any of the prices.
    """
    options = payable_options(checks.price_options(pricing_terms), config)
    if node_id_of(bytes.fromhex(options[0].payee)) != provider:
        message = "the offer asks for payment to a key that is not the provider's"
        raise permanent_error("bad_offer", message)
    return choose_among(db, config, provider, options, cap, approval, now, task_id)


def top_up_price(config: Config, provider: int, brief: Brief, offer: Offer) -> PriceOption:
    """Return the price of a top-up's offer that is in the account's asset. Raises StepError."""
    account = AccountKey("requester", provider, *top_up_asset(brief))
    for option in payable_options(checks.price_options(offer.pricing_terms or ""), config):
        payee, price = node_id_of(bytes.fromhex(option.payee)), option.price
        if AccountKey("requester", payee, price.network, price.asset) == account:
            return option
    raise permanent_error("bad_offer", "the offer of the top-up is for another account")


def choose_among(
    db: Db,
    config: Config,
    provider: int,
    options: Sequence[PriceOption],
    cap: str | None,
    approval: Approval | None,
    now: int,
    task_id: str = "",
) -> tuple[PriceOption, Refusal | None]:
    """Do what `choose_price` does, for one or more prices that this node has the means to pay."""
    candidates = [
        (option, check_limits(db, config, provider, option.price, cap, now, task_id))
        for option in options
    ]

    def preference(candidate: tuple[PriceOption, Refusal | None]) -> tuple[bool, bool, Rank]:
        option, refusal = candidate
        is_approved = approval is not None and approval.covers(option.price)
        return refusal is not None, not is_approved, rank(option.price, config.spend)

    return candidates[0] if len(candidates) == 1 else min(candidates, key=preference)


def reserve_spend(config: Config, db: Db, order: Order, now: int) -> Order:
    """Move a prepared order to `paying` if its price may be paid, or else record why not.

    Saving the order adds its price to the day's totals, in the transaction that checked the limits.
    Purchases that run at the same time therefore cannot exceed a limit between them.
    """
    if order.phase is not OrderPhase.PREPARED or order.quoted is None:
        return order
    price = order.quoted.price
    event: events.Event
    if conversations.is_cancelled(db, order.brief.task_id):
        event = events.Withdraw()  # A gateway took the cancel before this order was stored.
    elif order.is_top_up:
        refusal = _check_top_up(db, config, order.provider, price, now)
        refusal = refusal or (QUOTE_EXPIRED if now >= order.quoted.expires_at else None)
        event = events.AttemptRefused(refusal) if refusal else events.Paying()
    elif refusal := check_limits(
        db, config, order.provider, price, order.max_price, now, order.brief.task_id
    ):
        event = events.AttemptRefused(refusal)
    elif refusal := check_approval(config, price, order.approval):
        event = events.ApprovalNeeded(refusal)
    elif now >= order.quoted.expires_at:
        event = events.AttemptRefused(QUOTE_EXPIRED)
    elif refusal := _check_balances(db, config, order, price, now):
        event = events.AttemptRefused(refusal)
    else:
        event = events.Paying()
    return lifecycle.step(order, event, now)


def _check_top_up(db: Db, config: Config, provider: int, price: Money, now: int) -> Refusal | None:
    """Check that a top-up still fits. The account has counted the top-up since it was stored."""
    key = AccountKey("requester", provider, price.network, price.asset)
    figures, limit = accounts.get(db, key).figures, prepay_limit(config, key)
    fits = limit and price.units <= figures.in_transit <= limit.prepay - figures.balance
    if limit and fits and room_today(db, limit, now) >= 0:
        return None
    return Refusal(NOT_NEEDED, "this top-up no longer fits `prepay` and `max_per_day`", False)


def _check_balances(db: Db, config: Config, order: Order, price: Money, now: int) -> Refusal | None:
    """Check that a voucher is covered, or that any other payment leaves room for the balances."""
    if key := orders.account_of(order):
        return None if accounts.get(db, key).balance >= price.units else BALANCE_LOW
    limit = limit_for(config.spend, price)
    balances = accounts.total(db, "requester", price.network, price.asset)
    if not (limit and balances) or price.units <= room_today(db, limit, now):
        return None
    assets = config.assets
    why = (
        f"the price, {_show(assets, price)}, would take today's spend and the prepaid balances "
        f"({_show(assets, price, balances)}) over max_per_day "
        f"({_show(assets, price, limit.max_per_day)}); see `prepaid list` and `prepaid withdraw`"
    )
    return Refusal("spend_limit", why, retryable=False)


def check_limits(
    db: Db,
    config: Config,
    provider: int,
    price: Money,
    cap: str | None,
    now: int,
    task_id: str = "",
) -> Refusal | None:
    """Return the refusal if the price is over the cap or a limit. No approval overrides these.

    The day's totals include payments that are still in progress.
    """
    if provider in config.denied_providers:
        return PROVIDER_DENIED
    assets = config.assets
    if cap is not None and (why := _why_over_cap(assets, price, cap)):
        return Refusal("max_price", why, retryable=False)
    if (parent := task_budgets.parent_of(task_id)) is not None and (
        why := _why_over_budget(db, assets, price, parent)
    ):
        return Refusal("task_budget", why, retryable=False)
    if (limit := limit_for(config.spend, price)) is None:
        why = f"no [[spend]] entry allows {price.asset!r} on {price.network!r}"
        return Refusal("spend_limit", why, retryable=False)
    today, amount, with_provider = day_of(now), price.units, 0
    if limit.max_per_provider_per_day is not None:
        with_provider = orders.spent_with(db, today, provider, price)
    for spent, maximum, excess in (
        (0, limit.max_per_task, "is over max_per_task"),
        (
            orders.spent(db, today, price),
            limit.max_per_day,
            "would take today's spend over max_per_day",
        ),
        (
            with_provider,
            limit.max_per_provider_per_day,
            "would take today's spend with this provider over max_per_provider_per_day",
        ),
    ):
        if maximum is not None and spent + amount > maximum:
            why = f"the price, {_show(assets, price)}, {excess} ({_show(assets, price, maximum)})"
            return Refusal("spend_limit", why, retryable=False)
    return None


def _why_over_budget(db: Db, assets: Assets, price: Money, admission_id: str) -> str | None:
    """Check a purchase that a sold task makes against what is left of that task's budget."""
    if (budget := task_budgets.budget_of(db, admission_id)) is None:
        return "the task for which this is bought is not running"
    is_same_asset = (budget.network, budget.asset.lower()) == (price.network, price.asset.lower())
    left = budget.units - orders.spent_for_task(db, admission_id) if is_same_asset else 0
    if price.units <= left:
        return None
    excess = f"is over what is left of the task's budget ({_show(assets, price, left)})"
    return f"the price, {_show(assets, price)}, {excess}"


def _why_over_cap(assets: Assets, price: Money, cap: str) -> str | None:
    if cap.isdigit():
        maximum = int(cap)
    elif (asset := assets.find(price.network, price.asset)) is None:
        return f"the cap is {cap}, and the price is in {price.asset!r}"
    else:
        try:
            maximum = units.parse(cap, asset.symbol, asset.decimals)
        except ValueError as error:
            return f"the cap, {cap}, {error}"
    if price.units <= maximum:
        return None
    return f"the price, {_show(assets, price)}, is over the cap of {_show(assets, price, maximum)}"


def check_approval(config: Config, price: Money, approval: Approval | None) -> Refusal | None:
    """Return the refusal if the price needs an approval that the operator has not given."""
    limit = limit_for(config.spend, price)
    threshold = limit.approve_above if limit else None
    if threshold is None or price.units <= threshold or (approval and approval.covers(price)):
        return None
    assets = config.assets
    if approval is None:
        what = f"is over approve_above ({_show(assets, price, threshold)})"
    else:
        what = f"is no longer the {_show(assets, approval.price)} that was approved"
    why = f"the price, {_show(assets, price)}, {what}, so it waits for the operator's approval"
    return Refusal("needs_approval", why, retryable=False)


def payable_options(options: Sequence[PriceOption], config: Config) -> list[PriceOption]:
    """Return the prices that this node has the means to pay. Raises StepError if there is none."""
    payable, obstacles = [], []
    for option in options:
        if why := checks.why_unpayable(option.requirements, config):
            obstacles.append((option, why))
        else:
            payable.append(option)
    # If the only prices that have a [[spend]] entry cannot be paid, the operator learns more from
    # that obstacle than from being told that some other asset has no entry.
    why = next((why for option, why in obstacles if limit_for(config.spend, option.price)), None)
    if why and not any(limit_for(config.spend, option.price) for option in payable):
        payable = []
    if not payable:
        why = why or (obstacles[0][1] if obstacles else "none can be read")
        message = f"the service has no price that this node can pay: {why}"
        raise permanent_error("unpayable", message)
    return payable


def _show(assets: Assets, price: Money, amount: int | None = None) -> str:
    """Format the price, or another amount of the price's asset, for people."""
    return assets.show(price.network, price.asset, price.units if amount is None else amount)
