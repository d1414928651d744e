"""Money, listings, deadlines and ratings, against a model that shares no code with the market."""

import random
import sqlite3
from contextlib import suppress

from attrs import evolve
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tallynode.config.model import MarketSettings
from tallynode.journal import schema
from tallynode.node.market import audit, store
from tallynode.node.market import operations as op
from tallynode.node.market.context import MarketContext
from tallynode.node.support.errors import Refused

OWNERS = {"ann": "shop", "bob": "shop", "cat": "cat"}
NAMES = tuple(OWNERS)
DEFAULT_SECS = 10
# (state, side, action): the next state. Sides are c and p, and o for the operator. A task is
# `stuck` if it is disputed before any work.
MODEL = {
    ("asked", "p", "approve"): "working",
    ("asked", "p", "reject"): "over",
    ("asked", "c", "cancel"): "over",
    ("applied", "c", "approve"): "working",
    ("applied", "c", "reject"): "over",
    ("applied", "p", "cancel"): "over",
    ("working", "p", "deliver"): "delivered",
    ("reworking", "p", "deliver"): "delivered",
    ("working", "c", "pause"): "paused by c",
    ("working", "p", "pause"): "paused by p",
    ("paused by c", "c", "resume"): "working",
    ("stuck", "c", "cancel"): "over",
    **{("paused by p", side, "resume"): "working" for side in "cp"},
    **{(state, "o", "rule"): "over" for state in ("disputed", "stuck")},
    **{(state, "c", "accept"): "over" for state in ("delivered", "reworking")},
    **{(state, "c", "continue"): "reworking" for state in ("delivered", "reworking")},
    **{(state, x, "dispute"): "disputed" for state in ("delivered", "reworking") for x in "cp"},
    **{
        (state, side, action): after
        for state in ("working", "paused by c", "paused by p")
        for side in "cp"
        for action, after in (("cancel", "over"), ("dispute", "stuck"))
    },
}
MOVES = sorted({key[1:] for key in MODEL})
UNDECIDED = ("asked", "applied")
CLOCK_RUNS = ("working", "stuck")
deadlines = st.none() | st.integers(1, 20)


class Market(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        schema.migrate(self.db)
        market = MarketSettings(work_secs=DEFAULT_SECS)
        self.context = MarketContext(self.db, 0, None, market, random.Random(0).randbytes)
        self.free, self.tasks, self.listings = dict.fromkeys(NAMES, 20), [], []
        for name, owner in OWNERS.items():
            self.perform(op.ADD_PROFILE, name=name, owner=owner)
            self.perform(op.DEPOSIT, name=name, amount="20")

    def teardown(self):
        self.db.close()

    def perform(self, operation, **fields):
        self.db.execute("BEGIN")
        with suppress(Refused), self.db:
            return operation.run(self.context, operation.params(**fields))

    def add_task(self, view, state, price, secs, listing=None):
        parties = {"c": view.client, "p": view.provider, "o": None}
        terms = {"price": price, "left": secs, "listing": listing}
        record = {"completed": False, "disputed": False, "settled": False, "rating": None}
        self.tasks.append({"id": view.id, "state": state, **parties, **terms, **record})

    def has_room(self):
        return sum(task["state"] != "over" for task in self.tasks) < 4

    @precondition(has_room)
    @rule(names=st.permutations(NAMES), price=st.integers(0, 25), secs=deadlines)
    def hire(self, names, price, secs):
        c, p, outsider = names
        view = self.perform(
            op.HIRE, actor=c, provider=p, text="x", price=str(price), work_secs=secs
        )
        assert self.perform(op.SHOW, actor=outsider, task=view.id) is None
        self.add_task(view, "asked", price, secs or DEFAULT_SECS)

    @precondition(lambda self: sum(listing["is_open"] for listing in self.listings) < 2)
    @rule(c=st.sampled_from(NAMES), price=st.integers(0, 25), secs=deadlines)
    def post(self, c, price, secs):
        view = self.perform(op.POST, actor=c, text="fences", price=str(price), work_secs=secs)
        terms = {"price": price, "secs": secs or DEFAULT_SECS}
        self.listings.append({"id": view.id, "c": c, "is_open": True, **terms})

    def applications(self, listing):
        return [t for t in self.tasks if t["listing"] is listing and t["state"] == "applied"]

    @precondition(lambda self: self.listings and self.has_room())
    @rule(back=st.integers(1, 2), p=st.sampled_from(NAMES))
    def apply(self, back, p):
        listing = self.listings[-back:][0]
        has_applied = any(task["p"] == p for task in self.applications(listing))
        may = listing["is_open"] and p != listing["c"] and not has_applied
        shown = self.perform(op.LISTING, actor=p, listing=listing["id"])
        view = self.perform(op.APPLY, actor=p, listing=listing["id"], text="me")
        assert ("apply" in shown.allowed_actions) == (view is not None) == may
        if view:
            self.add_task(view, "applied", listing["price"], listing["secs"], listing)

    def close(self, listing):
        listing["is_open"] = False
        for task in self.applications(listing):
            task["state"] = "over"

    @precondition(lambda self: self.listings)
    @rule(name=st.sampled_from(NAMES))
    def unlist(self, name):
        listing = self.listings[-1]
        done = self.perform(op.UNLIST, actor=name, listing=listing["id"])
        assert (done is not None) == (listing["is_open"] and name == listing["c"])
        if done:
            self.close(listing)

    @precondition(lambda self: self.tasks)
    @rule(rng=st.randoms(use_true_random=True))
    def act(self, rng):
        task = rng.choice(self.tasks[-4:])
        for _ in range(4):  # Mostly moves that the model allows, so that tasks get far.
            moves = [key[1:] for key in MODEL if key[0] == task["state"] or rng.random() < 0.03]
            self.move(task, *rng.choice(moves or MOVES))
            self.wait(rng.choice((0, 0, 3, 11)))

    def next_state(self, task, side, action):
        state, is_overdue = task["state"], task["left"] <= 0
        if action == "approve" and self.free[task["c"]] < task["price"]:
            return None
        if (action == "pause" and is_overdue) or (state, action, is_overdue) == (
            "stuck",
            "cancel",
            False,
        ):
            return None
        return MODEL.get((state, side, action))

    def move(self, task, side, action):
        price, before, after = task["price"], task["state"], self.next_state(task, side, action)
        share = {"accept": price, "rule": price // 3}.get(action, 0)
        split = {"ruling": "split", "price": str(share)} if action == "rule" else {}
        names = {"actor": task[side], "task": task["id"]}
        offered = self.perform(op.SHOW, **names).allowed_actions
        done = self.perform(op.DO, action=action, text="x", **names, **split)
        assert (action in offered) == (done is not None) == (after is not None)
        if after is None:
            return
        task["state"] = after
        task["disputed"] |= action == "dispute"
        task["settled"] = task["completed"] = action in ("accept", "rule")
        if before in UNDECIDED and after == "working":
            self.free[task["c"]] -= price
            if task["listing"]:
                self.close(task["listing"])
        elif after == "over" and before not in UNDECIDED:
            self.free[task["p"]] += share
            self.free[task["c"]] += price - share

    def wait(self, secs):
        self.context = evolve(self.context, now=self.context.now + secs * 10**9)
        store.apply_deadlines(self.context)
        for task in self.tasks:
            task["left"] -= secs * (task["state"] in CLOCK_RUNS)

    @precondition(lambda self: self.tasks)
    @rule(
        rng=st.randoms(use_true_random=True), side=st.sampled_from("ccp"), stars=st.integers(1, 5)
    )
    def rate(self, rng, side, stars):
        task = rng.choice(self.tasks)
        done = self.perform(op.RATE, actor=task[side], task=task["id"], rating=stars)
        assert (done is not None) == (side == "c" and task["settled"] and not task["rating"])
        task["rating"] = stars if done else task["rating"]

    @rule(name=st.sampled_from(NAMES), amount=st.integers(1, 25))
    def withdraw(self, name, amount):
        done = self.perform(op.WITHDRAW, actor=name, amount=str(amount))
        assert (done is not None) == (amount <= self.free[name])
        self.free[name] -= amount if done else 0

    @invariant()
    def balances_agree(self):
        for name in NAMES:
            mine = [task for task in self.tasks if task["c"] == name]
            held = sum(t["price"] for t in mine if t["state"] not in (*UNDECIDED, "over"))
            seen = self.perform(op.BALANCE, actor=name)
            assert (int(seen.available), int(seen.held)) == (self.free[name], held)
        assert list(audit.problems(self.db)) == []

    @invariant()
    def a_client_is_told_of_overdue_work_and_of_missing_money(self):
        for task in self.tasks[-4:]:
            is_overdue = task["state"] in CLOCK_RUNS and task["left"] <= 0
            is_short = task["state"] in UNDECIDED and self.free[task["c"]] < task["price"]
            seen = self.perform(op.SHOW, actor=task["c"], task=task["id"])
            assert (seen.overdue, seen.pending_action == "cancel") == (is_overdue, is_overdue)
            assert (seen.pending_action == "fund") == is_short
            if seen.pending_action:
                assert task["id"] in [t.id for t in self.perform(op.INBOX, actor=task["c"]).items]

    @invariant()
    def listings_and_the_directory_agree(self):
        found = {listing.id for listing in self.perform(op.SEARCH, query="fen").items}
        assert found == {listing["id"] for listing in self.listings if listing["is_open"]}
        for entry in self.perform(op.PROVIDERS).items:
            own = [t for t in self.tasks if t["p"] == entry.name]
            counted = [t for t in own if OWNERS[t["c"]] != OWNERS[t["p"]]]
            stars = [task["rating"] for task in counted if task["rating"]]
            assert (entry.completed, entry.disputes, entry.rating) == (
                sum(task["completed"] for task in counted),
                sum(task["disputed"] for task in counted),
                round(sum(stars) / len(stars), 2) if stars else None,
            )


TestMarket = Market.TestCase
TestMarket.settings = settings(max_examples=40, stateful_step_count=30)
