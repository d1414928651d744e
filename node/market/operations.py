"""Everything that can be asked of a market. Each door is made from this one list."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from attrs import frozen

from tallynode.node.market import accounts, listings, tasks
from tallynode.node.market import requests as ask
from tallynode.node.market import views as see
from tallynode.node.market.context import Visit

P = TypeVar("P", bound=ask.Request)
R = TypeVar("R")


@frozen
class Operation(Generic[P, R]):
    name: str
    summary: str
    params: type[P]
    reply: type[R]
    run: Callable[[Visit, P], R]
    writes: bool = False


INFO = Operation("info", "The market's asset and deadline.", ask.Request, see.Info, accounts.info)
ADD_PROFILE = Operation(
    "add_profile", "Make a profile.", ask.AddProfile, see.ProfileView, accounts.add_profile, True
)
PROFILES = Operation(
    "profiles", "The caller's profiles.", ask.ListProfiles, see.ProfilePage, accounts.profiles
)
BALANCE = Operation("balance", "A balance.", ask.AsProfile, see.ProfileView, accounts.balance)
STATEMENT = Operation(
    "statement", "A profile's bookings.", ask.Statement, see.LinePage, accounts.statement
)
DEPOSIT = Operation(
    "deposit", "Credit a profile.", ask.Deposit, see.ProfileView, accounts.deposit, True
)
WITHDRAW = Operation(
    "withdraw", "Take money out.", ask.Withdraw, see.ProfileView, accounts.withdraw, True
)
PAYOUTS = Operation(
    "payouts", "Every payout recorded.", ask.ListPayouts, see.PayoutPage, accounts.payouts
)
REOPEN = Operation(
    "reopen", "Allow withdrawals after a restore.", ask.Request, see.Info, accounts.reopen, True
)
POST = Operation("post", "Post a listing.", ask.Post, see.ListingView, listings.post, True)
SEARCH = Operation("search", "Find open listings.", ask.Search, see.ListingPage, listings.search)
LISTING = Operation("listing", "One listing.", ask.ShowListing, see.ListingView, listings.show)
APPLY = Operation("apply", "Apply to a listing.", ask.Apply, see.MarketTask, listings.apply, True)
UNLIST = Operation(
    "unlist", "Withdraw a listing.", ask.Unlist, see.ListingView, listings.unlist, True
)
HIRE = Operation("hire", "Ask a provider for work.", ask.Hire, see.MarketTask, tasks.hire, True)
DO = Operation("do", "Act on a task.", ask.Do, see.MarketTask, tasks.do, True)
SHOW = Operation("show", "A task and its thread.", ask.Show, see.Thread, tasks.show)
FETCH = Operation("fetch", "One artifact.", ask.Fetch, see.Artifact, tasks.fetch)
INBOX = Operation("inbox", "What waits for the viewer.", ask.Inbox, see.MarketTaskPage, tasks.inbox)
TASKS = Operation("tasks", "A viewer's tasks.", ask.ListTasks, see.MarketTaskPage, tasks.list_tasks)

OPERATIONS: tuple[Operation[Any, Any], ...] = (
    *(INFO, ADD_PROFILE, PROFILES, BALANCE, STATEMENT, DEPOSIT, WITHDRAW, PAYOUTS, REOPEN),
    *(POST, SEARCH, LISTING, APPLY, UNLIST),
    *(HIRE, DO, SHOW, FETCH, INBOX, TASKS),
)
