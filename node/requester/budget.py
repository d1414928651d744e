"""The spend policy, held against what the journal says was spent."""

from tallynode.config.model import Config
from tallynode.journal import orders
from tallynode.journal.database import Db
from tallynode.journal.orders import Approval, Order, OrderPhase, Refusal
from tallynode.journal.values import Money, day_of
from tallynode.node.requester import checks, lifecycle, ranking, spend_policy
from tallynode.node.requester import events as on
from tallynode.node.requester.checks import Template
from tallynode.node.requester.payer import EXPIRED


def objection(
    db: Db, config: Config, provider: int, price: Money, cap: str | None, now: int
) -> Refusal | None:
    today, limit = day_of(now), spend_policy.limit_for(config.spend, price)
    by_provider = limit is not None and limit.max_per_provider_per_day is not None
    with_provider = orders.spent_with(db, today, provider, price) if by_provider else 0
    in_all = orders.spent(db, today, price)
    return spend_policy.objection(config.spend, price, in_all, cap, with_provider, config.assets)


def choose(
    db: Db,
    config: Config,
    provider: int,
    pricing_terms: str,
    cap: str | None,
    approval: Approval | None,
    now: int,
) -> tuple[Template, Refusal | None]:
    """The best of an offer's prices, and why even that may not be paid. Raises a Setback."""
    judged = [
        (it, objection(db, config, provider, it.price, cap, now))
        for it in checks.payable(provider, pricing_terms, config)
    ]

    def order(entry: tuple[Template, Refusal | None]) -> tuple[object, ...]:
        price, refused = entry[0].price, entry[1] is not None
        return refused, not spend_policy.covers(approval, price), ranking.rank(price, config.spend)

    return judged[0] if len(judged) == 1 else min(judged, key=order)


def expose(config: Config, db: Db, it: Order, now: int) -> Order:
    """A prepared order as `paying`, if it may be paid. The hold is taken with it, so is exact."""
    if it.phase is not OrderPhase.PREPARED or it.quoted is None:
        return it
    price = it.quoted.price
    event: on.Event
    if refusal := objection(db, config, it.provider, price, it.max_price, now):
        event = on.TurnedDown(refusal)
    elif refusal := spend_policy.reason_to_wait(config, price, it.approval):
        event = on.Held(refusal)
    else:
        event = on.Paying() if now < it.quoted.expires_at else on.TurnedDown(EXPIRED)
    return lifecycle.step(it, event, now)
