"""The replies of the market's operations. In every page, `next` is null if no page follows."""

from msgspec import Struct


class Info(Struct):
    """The market's settings. `network` and `asset` are null in a market of valueless credits."""

    network: str | None
    asset: str | None
    review_secs: int | None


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


class Line(Struct):
    """One ledger entry, shown as the change in the viewer's two balances."""

    number: int
    at: int
    kind: str
    reference: str
    counterparty: str | None
    available: str
    held: str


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


class Thread(MarketTaskView, kw_only=True):
    """A task with one page of its thread."""

    thread: list[EntryView]
    next: str | None


class Artifact(Struct):
    """A file that was delivered in a task's thread."""

    name: str
    data: bytes
