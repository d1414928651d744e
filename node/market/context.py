"""The context in which a market operation runs, and the checks that all operations share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from attrs import Factory, frozen

from tallynode.config.model import MarketSettings
from tallynode.journal.database import Db
from tallynode.journal.market import ledger, listings, tasks
from tallynode.journal.market.ledger import Profile, Transfer
from tallynode.journal.market.listings import Listing
from tallynode.journal.market.tasks import MarketPhase, MarketTask
from tallynode.journal.values import LOCAL, Owner
from tallynode.node.artifacts.store import ArtifactStore
from tallynode.node.market.rules import Role
from tallynode.node.support.errors import Refused
from tallynode.wire.admin.market_requests import MAX_NUMBER, MAX_PAGE, MAX_TEXT_BYTES

T = TypeVar("T")

# An owner whom the console or an RPC service has authenticated, or None for the market's operator.
Caller = Owner | None


@frozen
class MarketContext:
    """One request's connection to the journal, with its time and the identity of its caller."""

    db: Db
    now: int
    caller: Caller
    settings: MarketSettings
    random: Callable[[int], bytes]
    wallet: Callable[[], str | None] = lambda: None  # Gives the address of the node's wallet.
    files: ArtifactStore | None = None  # None on a node that no longer hosts its market.
    uploader: Owner = LOCAL  # The owner, in the artifact store, of the files that a request names.
    changed: list[MarketTask] = Factory(list)  # Each version of a task that has been stored.

    def new_id(self, prefix: str) -> str:
        return prefix + self.random(8).hex()

    def artifact_store(self) -> ArtifactStore:
        if self.files is None:
            raise Refused("no_market", "this node hosts no market")
        return self.files

    def require_operator(self, act: str) -> None:
        if self.caller is not None:
            raise Refused("forbidden", f"only the market's operator can {act}")

    def profile(self, name: str) -> Profile:
        if (found := ledger.profile(self.db, name.lower())) is None:
            raise Refused("no_such_profile", f"this market has no profile {name!r}")
        return found

    def actor(self, name: str) -> Profile:
        """Return a profile as which the caller may act. The operator may act as any profile."""
        profile = self.profile(name)
        if self.caller not in (None, profile.owner):
            raise Refused("forbidden", f"the profile {profile.name!r} belongs to another owner")
        return profile

    def viewer(self, name: str | None) -> str | None:
        """Return the name of the acting profile, or None if the operator acts without one."""
        if name is None:
            self.require_operator("act without a profile; give `as`")
            return None
        return self.actor(name).name

    def task(self, task_id: str, viewer: str | None) -> tuple[MarketTask, Role]:
        """Return a task and the viewer's role. For an outsider, the task seems not to exist."""
        task = tasks.get(self.db, task_id)
        if task is None or viewer not in (None, task.client, task.provider):
            raise Refused("no_such_task", f"there is no task {task_id!r} that you can see")
        return task, role_in(task, viewer)

    def shortfall(self, task: MarketTask) -> int:
        """Return how much the client lacks for the hold of a task that awaits approval."""
        if task.phase is not MarketPhase.SUBMITTED:
            return 0
        return max(0, int(task.price) - self.profile(task.client).available)

    def listing(self, listing_id: str) -> Listing:
        if (found := listings.get(self.db, listing_id)) is None:
            raise Refused("no_such_listing", f"this market has no listing {listing_id!r}")
        return found

    def transfer(self, transfer: Transfer) -> None:
        try:
            ledger.record(self.db, transfer, self.now)
        except ledger.Overdrawn as error:
            # The message omits the balance, because the caller may be the other party.
            why = f"{error.account.profile} has less than {transfer.amount} {error.account.kind}"
            raise Refused("insufficient_balance", why) from None


def role_in(task: MarketTask, viewer: str | None) -> Role:
    if viewer is None:
        return "operator"
    return "client" if viewer == task.client else "provider"


def checked_text(text: str, needed_for: str | None = None) -> str:
    if (size := len(text.encode())) > MAX_TEXT_BYTES:
        raise Refused("too_long", f"the text has {size} bytes; the limit is {MAX_TEXT_BYTES}")
    if needed_for is not None and not text.strip():
        raise Refused("bad_request", f"{needed_for} needs a text")
    return text


def page_bounds(after: int | None) -> tuple[int, int]:
    """Return the upper bound and the limit with which to read the rows for `paged`."""
    return MAX_NUMBER if after is None else after, MAX_PAGE + 1


def paged(rows: Sequence[tuple[int, T]]) -> tuple[list[T], str | None]:
    """Return one page of records, and the cursor of the next page if another row follows."""
    cursor = str(rows[MAX_PAGE - 1][0]) if len(rows) > MAX_PAGE else None
    return [record for _, record in rows[:MAX_PAGE]], cursor
