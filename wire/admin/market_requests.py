"""The parameters of the market's operations. The admin API, the mesh and the console share them.

In every list, `after` is the `next` of the previous page.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tallynode.wire.artifacts import Ref
from tallynode.wire.payments.units import Amount

MAX_TEXT_BYTES = 16 << 10
# The most bytes of a file in one request or reply. A larger file is sent through the artifact
# store, and is read in pieces.
MAX_INLINE_BYTES = 512 << 10
MAX_FILES = 32  # For one hire or action.
MAX_ABOUT_BYTES = 2048  # This holds the longest description of a service.
MAX_QUERY_LENGTH = 256
MAX_WORK_SECS = 365 * 86400
MAX_PAGE = 50  # A page of this many of the longest texts still fits one reply on the mesh.
MAX_COUNT = 100  # The size of an inbox is counted only up to this number.
MAX_NUMBER = 2**63 - 1
MAX_KEY_LENGTH = 128  # The longest idempotency key.
RANDOM_KEY_BYTES = 16  # The size of the idempotency key that a client makes when it is given none.

DEADLINE_CHANGED = "deadline_changed"  # The code for an approval that must state the deadline.

Name = Annotated[str, Meta(max_length=128)]
Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Query = Annotated[str, Meta(max_length=MAX_QUERY_LENGTH)]
WorkSecs = Annotated[int, Meta(ge=1, le=MAX_WORK_SECS)]  # The time from approval to the deadline.
FileName = Annotated[str, Meta(max_length=255)]

# The fields that a 0.1.0 market does not know, by operation. Each is null unless it is used.
NEWER_FIELDS = {
    "hire": ("work_secs", "files"),
    "post": ("work_secs",),
    "apply": ("work_secs",),
    "do": ("work_secs", "files"),
    "show": ("peek",),
    "fetch": ("offset", "length"),
}


class File(Struct, frozen=True, forbid_unknown_fields=True):
    """A file that has been uploaded to the artifact store of the node that makes the request."""

    ref: Ref
    name: FileName


Files = Annotated[tuple[File, ...], Meta(max_length=MAX_FILES)]


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of all parameters, and the parameters of an operation that takes none."""


class AsAnyone(Request, frozen=True, kw_only=True):
    """Acts as a profile. Only the operator may leave the profile out, and then sees everything."""

    actor: Name | None = field(default=None, name="as")


class AsProfile(Request, frozen=True, kw_only=True):
    """Acts as a profile that the caller owns."""

    actor: Name = field(name="as")


class AddProfile(Request, frozen=True, kw_only=True):
    """Makes a profile."""

    name: Name
    owner: Name | None = None  # A node id or a local name. Only the operator may name one.


class SetProfile(Request, frozen=True, kw_only=True):
    """Changes what the directory says about a profile. A field that is null stays as it is."""

    name: Name
    about: str | None = None
    # The service and the lowest price of an agent on a member's node. An empty service ends both.
    service: FileName | None = None
    price: Amount | None = None


class ListProviders(Request, frozen=True, kw_only=True):
    """Finds the profiles that have all the words of `query` in the directory."""

    query: Query = ""
    after: Number | None = None


class ShowProvider(Request, frozen=True, kw_only=True):
    """Reads one profile's entry in the directory."""

    name: Name


class ListProfiles(Request, frozen=True, kw_only=True):
    """Lists the caller's profiles by name."""

    after: Name = ""


class Deposit(Request, frozen=True, kw_only=True):
    """Credits a profile. Only the operator may do this."""

    name: Name
    amount: Amount


class Withdraw(AsProfile, frozen=True, kw_only=True):
    """Takes money out of a profile's available balance."""

    amount: Amount
    to: Name | None = None  # The address to pay. Only a market in a real token takes an address.


class Statement(AsProfile, frozen=True, kw_only=True):
    """Lists the changes to a profile's balances."""

    after: Number | None = None


class CancelPayout(Request, frozen=True, kw_only=True):
    """Returns a payout that is still owed to the balance from which it was withdrawn."""

    payout: Name


class RecordPayout(Request, frozen=True, kw_only=True):
    """Records that a payout that is still owed was sent in this transaction."""

    payout: Name
    transaction: Name


class ListPayouts(Request, frozen=True, kw_only=True):
    """Lists the withdrawals."""

    after: Number | None = None


class Hire(AsProfile, frozen=True, kw_only=True):
    """Asks one provider to do a task at a price."""

    provider: Name
    text: str
    price: Amount
    work_secs: WorkSecs | None = None  # The default is the market's `work_secs`.
    files: Files | None = None


class Post(AsProfile, frozen=True, kw_only=True):
    """Posts a listing, to which providers can apply."""

    text: str
    price: Amount
    work_secs: WorkSecs | None = None


class Apply(AsProfile, frozen=True, kw_only=True):
    """Applies to a listing, as its provider."""

    listing: Name
    text: str
    price: Amount | None = None  # Without a price, the applicant accepts the listing's price.
    work_secs: WorkSecs | None = None


class Unlist(AsProfile, frozen=True, kw_only=True):
    """Withdraws one of the profile's listings."""

    listing: Name


class Search(AsAnyone, frozen=True, kw_only=True):
    """Finds the open listings that have all the words of `query`."""

    query: Query = ""
    mine: bool = False  # Lists the profile's own listings, in every state, and does not search.
    after: Number | None = None


class ShowListing(AsAnyone, frozen=True, kw_only=True):
    """Reads one listing."""

    listing: Name


class Inbox(AsAnyone, frozen=True, kw_only=True):
    """Lists the tasks that wait for the viewer, or that the viewer has not read."""

    after: Number | None = None


class CountInboxes(Request, frozen=True, kw_only=True):
    """Counts the tasks in the inboxes of the named profiles, or else of all the caller's own."""

    names: Annotated[str, Meta(max_length=8192)] | None = None  # With spaces between them.


class ListTasks(Inbox, frozen=True, kw_only=True):
    """Lists the viewer's tasks."""

    listing: Name | None = None  # Limits the list to the applications to this listing.


class Show(AsAnyone, frozen=True, kw_only=True):
    """Reads a task and its thread, and marks the entries that it returns as read."""

    task: Name
    after: Number = 0  # The thread is shown from the entry after this one.
    peek: bool | None = None  # If true, nothing is marked as read.


class Fetch(AsAnyone, frozen=True, kw_only=True):
    """Reads the file of one entry of a task's thread. Without `length`, it reads to the end."""

    task: Name
    entry: Number
    offset: Annotated[int, Meta(ge=0, le=2**40)] | None = None
    length: Annotated[int, Meta(ge=0, le=MAX_INLINE_BYTES)] | None = None


class StageFile(AsProfile, frozen=True, kw_only=True):
    """Reserves room in the market's artifact store, before a member's node uploads a file."""

    ref: Ref
    size: Annotated[int, Meta(ge=0, le=2**62)]


class Rate(AsProfile, frozen=True, kw_only=True):
    """Rates the provider of a settled task, as the task's client."""

    task: Name
    rating: Annotated[int, Meta(ge=1, le=5)]
    text: str = ""


class Do(AsAnyone, frozen=True, kw_only=True):
    """Takes one of a task's allowed actions."""

    task: Name
    action: Name
    text: str = ""
    # For `negotiate`, the new price. For `approve`, the price that the caller means to agree to,
    # which is required once the other party has changed it. For a split, the provider's share.
    price: Amount | None = None
    ruling: Literal["client", "provider", "split"] | None = None
    name: FileName | None = None  # An artifact's name. Without `data`, its contents are `text`.
    data: bytes | None = None
    version: Number | None = None  # Act only if the task is still as it was when it was read.
    # For `negotiate`, the new deadline. For `approve`, the deadline that the caller agrees to. That
    # or `version` is required once the other party has changed the deadline.
    work_secs: WorkSecs | None = None
    files: Files | None = None  # With `artifact` and `deliver`, these count as work.
