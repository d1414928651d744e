"""The parameters of the market's operations. The admin API, the mesh and the console share them.

In every list, `after` is the `next` of the previous page.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tallynode.wire.payments.units import Amount

MAX_TEXT_BYTES = 16 << 10
MAX_ARTIFACT_BYTES = 512 << 10
MAX_PAGE = 50  # A page of this many of the longest texts still fits one reply on the mesh.
MAX_NUMBER = 2**63 - 1
MAX_KEY_LENGTH = 128  # The longest idempotency key.

Name = Annotated[str, Meta(max_length=128)]
Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]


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


class Post(AsProfile, frozen=True, kw_only=True):
    """Posts a listing, to which providers can apply."""

    text: str
    price: Amount


class Apply(AsProfile, frozen=True, kw_only=True):
    """Applies to a listing, as its provider."""

    listing: Name
    text: str
    price: Amount | None = None  # Without a price, the applicant accepts the listing's price.


class Unlist(AsProfile, frozen=True, kw_only=True):
    """Withdraws one of the profile's listings."""

    listing: Name


class Search(AsAnyone, frozen=True, kw_only=True):
    """Finds the open listings that have all the words of `query`."""

    query: Annotated[str, Meta(max_length=256)] = ""
    mine: bool = False  # Lists the profile's own listings, in every state, and does not search.
    after: Number | None = None


class ShowListing(AsAnyone, frozen=True, kw_only=True):
    """Reads one listing."""

    listing: Name


class Inbox(AsAnyone, frozen=True, kw_only=True):
    """Lists the tasks that wait for the viewer."""

    after: Number | None = None


class ListTasks(Inbox, frozen=True, kw_only=True):
    """Lists the viewer's tasks."""

    listing: Name | None = None  # Limits the list to the applications to this listing.


class Show(AsAnyone, frozen=True, kw_only=True):
    """Reads a task and its thread."""

    task: Name
    after: Number = 0  # The thread is shown from the entry after this one.


class Fetch(AsAnyone, frozen=True, kw_only=True):
    """Reads the artifact of one entry of a task's thread."""

    task: Name
    entry: Number


class Do(AsAnyone, frozen=True, kw_only=True):
    """Takes one of a task's allowed actions."""

    task: Name
    action: Name
    text: str = ""
    # For `negotiate`, the new price. For `approve`, the price that the caller means to agree to,
    # which is required once the other party has changed it. For a split, the provider's share.
    price: Amount | None = None
    ruling: Literal["client", "provider", "split"] | None = None
    name: Name | None = None  # The name of an artifact. Without `data`, its contents are `text`.
    data: bytes | None = None
    version: Number | None = None  # Act only if the task is still as it was when it was read.
