"""One request's access to the market: who is asking, and what they may see."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from attrs import Factory, frozen

from tallynode.config.model import MarketSettings
from tallynode.journal.database import Db
from tallynode.journal.market import deals, ledger, listings
from tallynode.journal.market.records import Deal, Listing, Profile, Transfer
from tallynode.journal.values import Owner
from tallynode.node.market.rules import Role
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import MAX_NUMBER, MAX_PAGE, MAX_TEXT_BYTES

T = TypeVar("T")

Caller = Owner | None  # An owner whom a door has authenticated, or None for the market's operator.


@frozen
class Visit:
    db: Db
    now: int
    caller: Caller
    settings: MarketSettings
    random: Callable[[int], bytes]
    changed: list[Deal] = Factory(list)

    def new_id(self, prefix: str) -> str:
        return prefix + self.random(8).hex()

    def require_operator(self, act: str) -> None:
        if self.caller is not None:
            raise Refused("forbidden", f"only the market's operator can {act}")

    def profile(self, name: str) -> Profile:
        if (found := ledger.profile(self.db, name.lower())) is None:
            raise Refused("no_such_profile", f"this market has no profile {name!r}")
        return found

    def actor(self, name: str) -> Profile:
        profile = self.profile(name)
        if self.caller not in (None, profile.owner):
            raise Refused("forbidden", f"the profile {profile.name!r} belongs to another owner")
        return profile

    def viewer(self, name: str | None) -> str | None:
        """The name of the profile that is looking, or None for the operator."""
        if name is None:
            self.require_operator("act without a profile; give `as`")
            return None
        return self.actor(name).name

    def deal(self, deal_id: str, viewer: str | None) -> tuple[Deal, Role]:
        """An outsider is told the same as for a task that does not exist."""
        deal = deals.get(self.db, deal_id)
        if deal is None or viewer not in (None, deal.client, deal.provider):
            raise Refused("no_such_task", f"there is no task {deal_id!r} that you can see")
        return deal, role_in(deal, viewer)

    def listing(self, listing_id: str) -> Listing:
        if (found := listings.get(self.db, listing_id)) is None:
            raise Refused("no_such_listing", f"this market has no listing {listing_id!r}")
        return found

    def book(self, transfer: Transfer) -> None:
        try:
            ledger.book(self.db, transfer, self.now)
        except ledger.Overdrawn as error:
            # No figure: the one who approves need not be the one whose balance this is.
            why = f"{error.account.profile} has less than {transfer.amount} {error.account.pot}"
            raise Refused("insufficient_balance", why) from None


def role_in(deal: Deal, viewer: str | None) -> Role:
    if viewer is None:
        return "operator"
    return "client" if viewer == deal.client else "provider"


def checked_text(text: str, needed_for: str | None = None) -> str:
    if (size := len(text.encode())) > MAX_TEXT_BYTES:
        raise Refused("too_long", f"the text has {size} bytes; the limit is {MAX_TEXT_BYTES}")
    if needed_for is not None and not text.strip():
        raise Refused("bad_request", f"{needed_for} needs a text")
    return text


def window(after: int | None) -> tuple[int, int]:
    """The bound and the limit for one page of a list that runs newest first."""
    return MAX_NUMBER if after is None else after, MAX_PAGE


def cursor(rows: Sequence[tuple[int, T]]) -> str | None:
    return str(rows[-1][0]) if len(rows) == MAX_PAGE else None
