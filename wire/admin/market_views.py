"""The replies of the market's operations. In every page, `next` is null if no page follows.

A field that has a default may be absent from the reply of a 0.1.0 market.
"""

from msgspec import Struct

# The end of the year 9999, which is the latest time that can be shown. A peer's market may send any
# number as a time.
LATEST_TIME = 253402300799


class Info(Struct):
    """The market's settings. `network` and `asset` are null in a market of valueless credits."""

    network: str | None
    asset: str | None
    review_secs: int | None
    work_secs: int | None = None  # The default work deadline.
    # The asset's units. They come from the config of the node that was asked, never from a peer.
    symbol: str | None = None
    decimals: int | None = None


class ProfileView(Struct):
    """A profile and its two balances. `held` is reserved for tasks in progress."""

    name: str
    owner: str
    available: str
    held: str


class ProfilePage(Struct):
    """One page of profiles."""

    items: list[ProfileView]
    next: str | None


class DirectoryView(Struct, kw_only=True):
    """A profile in the directory. The figures leave out work for profiles of the same owner."""

    name: str
    about: str
    completed: int
    disputes: int
    rating: float | None  # The mean of `ratings` ratings from 1 to 5.
    ratings: int
    service: str | None  # The service that does an agent's work.
    price: str | None  # The lowest price that the agent takes.


class DirectoryPage(Struct):
    """One page of the directory. The profiles with the most completed work come first."""

    items: list[DirectoryView]
    next: str | None


class InboxSize(Struct):
    """How many tasks are in one inbox, and how many of those are unread. Both counts stop at 100.

    `profile` is null for the operator's inbox, which holds the disputes.
    """

    profile: str | None
    inbox: int
    unread: int
    at: str | None = None  # In a node's status, the peer that hosts the market.


class Attention(Struct):
    """The caller's inboxes that are not empty, up to 50."""

    items: list[InboxSize]


class Line(Struct):
    """One ledger entry, shown as the change in the viewer's two balances."""

    number: int
    at: int
    kind: str
    reference: str
    counterparty: str | None
    available: str
    held: str
    available_after: str | None = None  # The balances themselves, after this entry.
    held_after: str | None = None
    title: str | None = None  # The first line of the task, if `reference` is a task's id.


class LinePage(Struct):
    """One page of a statement."""

    items: list[Line]
    next: str | None


class PayoutView(Struct):
    """A withdrawal, which the operator owes to the profile's owner."""

    id: str
    at: int
    profile: str
    owner: str
    amount: str
    to: str | None = None  # This field and the next two are set only for a real token.
    transaction: str | None = None
    state: str | None = None  # One of `owed`, `sent`, `booked`, `cancelling` and `cancelled`.


class PayoutState(Struct):
    """The state of a payout after the operator has acted on it."""

    id: str
    state: str


class PayoutPage(Struct):
    """One page of withdrawals."""

    items: list[PayoutView]
    next: str | None


class ListingView(Struct):
    """A request for work, to which providers can apply."""

    id: str
    client: str
    text: str
    price: str
    state: str
    created_at: int
    allowed_actions: list[str]
    work_secs: int | None = None


class ListingPage(Struct):
    """One page of listings."""

    items: list[ListingView]
    next: str | None


class MarketTaskView(Struct, kw_only=True):
    """A task between a client and a provider, as one viewer sees it."""

    id: str
    state: str
    allowed_actions: list[str]
    pending_action: str | None  # What the task waits for from this viewer.
    display: str
    role: str
    client: str
    provider: str
    listing: str | None
    text: str
    price: str
    paid: str
    version: int
    review_by: int | None
    created_at: int
    updated_at: int
    work_secs: int | None = None  # The time that the work may take, not counting pauses.
    due_at: int | None = None  # The work deadline, while its clock runs.
    overdue: bool = False
    unread: int = 0  # The viewer has not seen this many entries at the end of the thread.
    shortfall: str | None = None  # How much the client, if it is the viewer, lacks of the price.
    rating: int | None = None
    can_rate: bool = False
    pitch: str | None = None  # In a listing's applications, the start of the applicant's message.


class MarketTaskPage(Struct):
    """One page of tasks."""

    items: list[MarketTaskView]
    next: str | None


class EntryView(Struct):
    """One message or action in a task's thread."""

    number: int
    at: int
    author: str | None
    action: str
    text: str
    price: str | None
    artifact_name: str | None
    artifact_bytes: int | None
    work_secs: int | None = None
    rating: int | None = None
    ruling: str | None = None  # For a ruling: `client`, `provider` or `split`.


class Thread(MarketTaskView, kw_only=True):
    """A task with one page of its thread."""

    thread: list[EntryView]
    next: str | None


class Artifact(Struct):
    """A file of a task's thread, or a piece of that file."""

    name: str
    data: bytes
    size: int | None = None  # The size of the whole file.
    ref: str | None = None  # The file's hash, if the file is in the market's artifact store.
