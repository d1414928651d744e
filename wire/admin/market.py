"""The endpoints of the market: its operations, and paying into a balance."""

from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct, defstruct, field, structs

from tallynode.wire.admin import market_requests as requests
from tallynode.wire.admin import market_views as views
from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, NoFields, ReplyT, Text
from tallynode.wire.admin.market_requests import MAX_KEY_LENGTH, Name
from tallynode.wire.admin.orders import BuyReply
from tallynode.wire.artifacts import UploadProgress
from tallynode.wire.payments.units import Amount

ParamsT = TypeVar("ParamsT", bound=requests.Request)


class MarketOperation(Generic[ParamsT, ReplyT]):
    """One thing that can be asked of a market, through the admin API or across the mesh.

    The admin API's request has the fields of `params` and two more. `at` names the peer whose
    market is meant, and is null for this node's own market. `key` is an idempotency key, which only
    an operation that writes takes. A client calls an operation like this:

        client.call(HIRE.endpoint, HIRE.request(Hire(...), at="peer", key=key))
    """

    def __init__(
        self,
        name: str,
        params: type[ParamsT],
        reply: type[ReplyT],
        summary: str,
        writes: bool = False,
    ) -> None:
        self.name = name
        self.params = params
        self.reply = reply
        self.summary = summary
        self.writes = writes

    @cached_property
    def endpoint(self) -> Endpoint[Any, ReplyT]:
        added_fields = ("at", "key") if self.writes else ("at",)
        request = defstruct(
            f"Market{self.name.title().replace('_', '')}Params",
            [(name, Text | None, None) for name in added_fields],
            bases=(self.params,),
            module=__name__,
            frozen=True,
            kw_only=True,
        )
        path = f"/v1/market/{self.name}"
        return Endpoint("POST" if self.writes else "GET", path, request, self.reply, self.summary)

    def request(self, params: ParamsT, at: str | None = None, key: str | None = None) -> Any:
        """Make the request for `endpoint`. An operation that only reads ignores `key`."""
        added = {"at": at, "key": key} if self.writes else {"at": at}
        return self.endpoint.request(**structs.asdict(params), **added)


INFO = MarketOperation("info", requests.Request, views.Info, "The market's asset and deadline.")
ADD_PROFILE = MarketOperation(
    "add_profile", requests.AddProfile, views.ProfileView, "Make a profile.", writes=True
)
PROFILES = MarketOperation(
    "profiles", requests.ListProfiles, views.ProfilePage, "The caller's profiles."
)
SET_PROFILE = MarketOperation(
    "set_profile", requests.SetProfile, views.DirectoryView, "Describe a profile.", writes=True
)
PROVIDERS = MarketOperation(
    "providers", requests.ListProviders, views.DirectoryPage, "Search the directory."
)
PROVIDER = MarketOperation(
    "provider", requests.ShowProvider, views.DirectoryView, "One profile of the directory."
)
ATTENTION = MarketOperation(
    "attention", requests.CountInboxes, views.Attention, "The sizes of the caller's inboxes."
)
BALANCE = MarketOperation("balance", requests.AsProfile, views.ProfileView, "A profile's balance.")
STATEMENT = MarketOperation(
    "statement", requests.Statement, views.LinePage, "A profile's ledger entries."
)
DEPOSIT = MarketOperation(
    "deposit", requests.Deposit, views.ProfileView, "Credit a profile.", writes=True
)
WITHDRAW = MarketOperation(
    "withdraw", requests.Withdraw, views.ProfileView, "Take money out.", writes=True
)
PAYOUTS = MarketOperation(
    "payouts", requests.ListPayouts, views.PayoutPage, "Every payout recorded."
)
CANCEL_PAYOUT = MarketOperation(
    "cancel_payout", requests.CancelPayout, views.PayoutState, "Cancel a payout.", writes=True
)
RECORD_PAYOUT = MarketOperation(
    "record_payout", requests.RecordPayout, views.PayoutState, "Mark a payout sent.", writes=True
)
REOPEN = MarketOperation(
    "reopen", requests.Request, views.Info, "Allow withdrawals after a restore.", writes=True
)
POST = MarketOperation("post", requests.Post, views.ListingView, "Post a listing.", writes=True)
SEARCH = MarketOperation("search", requests.Search, views.ListingPage, "Find open listings.")
LISTING = MarketOperation("listing", requests.ShowListing, views.ListingView, "One listing.")
APPLY = MarketOperation(
    "apply", requests.Apply, views.MarketTaskView, "Apply to a listing.", writes=True
)
UNLIST = MarketOperation(
    "unlist", requests.Unlist, views.ListingView, "Withdraw a listing.", writes=True
)
HIRE = MarketOperation(
    "hire", requests.Hire, views.MarketTaskView, "Ask a provider for work.", writes=True
)
DO = MarketOperation("do", requests.Do, views.MarketTaskView, "Act on a task.", writes=True)
RATE = MarketOperation(
    "rate", requests.Rate, views.MarketTaskView, "Rate a settled task.", writes=True
)
STAGE_FILE = MarketOperation(
    "stage_file", requests.StageFile, UploadProgress, "Reserve room for a file.", writes=True
)
SHOW = MarketOperation("show", requests.Show, views.Thread, "A task and its thread.")
FETCH = MarketOperation("fetch", requests.Fetch, views.Artifact, "One artifact.")
INBOX = MarketOperation("inbox", requests.Inbox, views.MarketTaskPage, "What waits for the viewer.")
TASKS = MarketOperation("tasks", requests.ListTasks, views.MarketTaskPage, "A viewer's tasks.")


class FundRequest(AdminRequest, kw_only=True):
    """Pays `amount` into the balance of a profile at the market of the peer `at`."""

    actor: Name = field(name="as")
    amount: Amount
    at: Text
    key: Annotated[str, Meta(min_length=1, max_length=MAX_KEY_LENGTH)] | None = None


class UseRequest(AdminRequest, kw_only=True):
    """Chooses the market and the profile that commands and the console use by default."""

    at: Text | None = None
    actor: Name | None = field(default=None, name="as")


class MarketInUse(Struct, kw_only=True):
    """The default market and profile. `at` is null for this node's own market."""

    at: str | None
    actor: str | None = field(name="as")


FUND = Endpoint(
    "POST",
    "/v1/market/fund",
    FundRequest,
    BuyReply,
    "Pay into a profile's balance at a peer's market. The same key pays once.",
)
USE = Endpoint(
    "POST", "/v1/market/use", UseRequest, MarketInUse, "Remember a market and a profile."
)
IN_USE = Endpoint(
    "GET", "/v1/market/in_use", NoFields, MarketInUse, "The market and profile that are remembered."
)
