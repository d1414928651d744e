"""What can be asked of a market, through any door. Amounts are decimal text."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from tallynode.wire.payments.x402 import Amount

MAX_TEXT_BYTES = 16 << 10
MAX_ARTIFACT_BYTES = 512 << 10
MAX_PAGE = 50  # So that a page of the longest texts still fits one reply on the mesh.
MAX_NUMBER = 2**63 - 1

Name = Annotated[str, Meta(max_length=128)]
Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class AsAnyone(Request, frozen=True, kw_only=True):
    """Without a profile, the caller must be the operator, and sees the market as its operator."""

    actor: Name | None = field(default=None, name="as")


class AsProfile(Request, frozen=True, kw_only=True):
    actor: Name = field(name="as")


class AddProfile(Request, frozen=True, kw_only=True):
    name: Name
    owner: Name | None = None  # A node id or a local name. Only the operator may name one.


class ListProfiles(Request, frozen=True, kw_only=True):
    after: Name = ""


class Deposit(Request, frozen=True, kw_only=True):
    name: Name
    amount: Amount


class Withdraw(AsProfile, frozen=True, kw_only=True):
    amount: Amount
    to: Name | None = None  # An address. Only for a market in a real token, which needs it.


class Statement(AsProfile, frozen=True, kw_only=True):
    after: Number | None = None  # In every list: the `next` of the page before.


class ListPayouts(Request, frozen=True, kw_only=True):
    after: Number | None = None


class Hire(AsProfile, frozen=True, kw_only=True):
    provider: Name
    text: str
    price: Amount


class Post(AsProfile, frozen=True, kw_only=True):
    text: str
    price: Amount


class Apply(AsProfile, frozen=True, kw_only=True):
    listing: Name
    text: str
    price: Amount | None = None  # The listing's, unless the applicant asks for another.


class Unlist(AsProfile, frozen=True, kw_only=True):
    listing: Name


class Search(AsAnyone, frozen=True, kw_only=True):
    query: Annotated[str, Meta(max_length=256)] = ""
    mine: bool = False  # The profile's own listings, in every state, in place of a search.
    after: Number | None = None


class ShowListing(AsAnyone, frozen=True, kw_only=True):
    listing: Name


class Inbox(AsAnyone, frozen=True, kw_only=True):
    after: Number | None = None


class ListTasks(Inbox, frozen=True, kw_only=True):
    listing: Name | None = None  # Only the applications to this listing.


class Show(AsAnyone, frozen=True, kw_only=True):
    task: Name
    after: Number = 0  # Of its thread.


class Fetch(AsAnyone, frozen=True, kw_only=True):
    task: Name
    entry: Number


class Do(AsAnyone, frozen=True, kw_only=True):
    task: Name
    action: Name
    text: str = ""
    # For `negotiate`, the new price. For `approve`, the price that the caller means to agree to.
    # For `rule` with a split, the provider's share.
    price: Amount | None = None
    ruling: Literal["client", "provider", "split"] | None = None
    name: Name | None = None  # Of an artifact. Without `data`, its contents are `text`.
    data: bytes | None = None
    version: Number | None = None  # Act only if the task is still as it was when it was read.
