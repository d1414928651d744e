"""The console's pages in a small market and a large one: `python -m tests.bench.market`.

The small market is made by the market's own operations. The large one is the same market with 99
copies that are added by SQL. Every copy has profiles of its own, except for `p0` and `p1`, so the
viewer's own history grows a hundredfold too.
"""

import random
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from attrs import evolve
from msgspec.structs import replace

from tallynode.config.model import MarketSettings
from tallynode.journal import database
from tallynode.journal.market import directory, listings, tasks
from tallynode.journal.market.listings import Listing
from tallynode.node.market import operations as op
from tallynode.node.market.context import MarketContext
from tallynode.wire.msgpack_codec import dump, load
from tests.bench import operator_pages
from tests.support.console import Console, MarketDaemon

TASKS, PROFILES, COPIES = 1000, 100, 100
LIMIT = 2
ROUNDS = 10
# Each page has its viewer, its path and its query. `*` stands for one task or listing.
PAGES = {
    "inbox": ("p1", "/inbox", {}),
    "tasks": ("p1", "/tasks", {}),
    "one task": ("p1", "/tasks/*", {}),
    "listings": ("p1", "/listings", {}),
    "listings, a prefix": ("p1", "/listings", {"query": "photo sho"}),
    "listings, Chinese": ("p1", "/listings", {"query": "合同"}),
    "listings, no match": ("p1", "/listings", {"query": "zebra"}),
    "one listing": ("p1", "/listings/*", {}),
    "providers": ("p1", "/providers", {}),
    "providers, a prefix": ("p1", "/providers", {"query": "transl"}),
    "one provider": ("p1", "/providers/p0", {}),
    "hire": ("p1", "/hire", {}),
    "balance": ("p1", "/balance", {}),
    "balance, an old page": ("p1", "/balance", {"after": 700}),
    "disputes": (None, "/inbox", {}),
    "all tasks": (None, "/tasks", {}),
    "profiles": (None, "/profiles", {}),
    "overview, with a market": (None, "/overview", {}),
}
ENDINGS = (
    (),
    ("approve",),
    ("approve", "deliver"),
    ("approve", "deliver", "accept"),
    ("approve", "deliver", "dispute"),
)


def trade(db):
    """Make the small market, and return the ids that stand for `*`."""
    context = MarketContext(db, time.time_ns(), None, MarketSettings(), random.randbytes)

    def ask(operation, **fields):
        return operation.run(context, operation.params(**fields))

    for name in (f"p{number}" for number in range(PROFILES)):
        ask(op.ADD_PROFILE, name=name)
        ask(op.DEPOSIT, name=name, amount=str(TASKS))
        ask(op.SET_PROFILE, name=name, about="Translations of contracts and manuals")
    for number in range(TASKS):
        pair = random.sample(range(PROFILES if number % 2 == 0 else 2), 2)
        client, provider = (f"p{index}" for index in pair)
        task = ask(op.HIRE, actor=client, provider=provider, text="Some work", price="1")
        for action in ENDINGS[number % len(ENDINGS)]:
            actor = provider if action in ("approve", "deliver") else client
            ask(op.DO, actor=actor, task=task.id, action=action, text="Here you are")
        if number % 4 == 0:
            text = ("Photography of shoes", "翻译一份中文合同")[number // 4 % 2]
            listing = ask(op.POST, actor=client, text=f"{text} {number}", price="1")
    return {"/tasks/*": f"/tasks/{task.id}", "/listings/*": f"/listings/{listing.id}"}


def copied_name(old, copy):
    return old if old in (None, "p0", "p1") else f"{old}-{copy}"


def copied_task_body(body, copy):
    task = load(body, tasks.MarketTask)
    fields = "client", "provider", "waiting_on"
    names = {field: copied_name(getattr(task, field), copy) for field in fields}
    return dump(replace(task, id=task.id + copy, **names))


def copied_listing_body(body, copy):
    listing = load(body, Listing)
    return dump(replace(listing, id=listing.id + copy, client=copied_name(listing.client, copy)))


def add_copy(db, copy):
    for statement in (
        "INSERT INTO profile SELECT name || '-' || :copy, owner_kind, owner_id, available, held"
        " FROM profile WHERE name IN (SELECT name FROM directory WHERE number <= :profiles)",
        "INSERT INTO deal SELECT NULL, id || :copy, copied_name(client, :copy),"
        " copied_name(provider, :copy), listing, phase, copied_name(waiting_on, :copy), review_by,"
        " copied_task_body(body, :copy), changed + :shift, price, due_at, client_unread,"
        " provider_unread FROM deal WHERE number <= :tasks",
        "INSERT INTO entry SELECT deal || :copy, number, body, artifact FROM entry"
        " WHERE deal IN (SELECT id FROM deal WHERE number <= :tasks)",
        "INSERT INTO transfer SELECT id + :shift, at, kind, reference || :copy,"
        " copied_name(source, :copy), source_pot, copied_name(target, :copy), target_pot, amount"
        " FROM transfer WHERE id < :step",
        "INSERT INTO running_balance SELECT copied_name(profile, :copy), transfer + :shift,"
        " available, held FROM first_balances",
        "INSERT INTO listing SELECT number + :shift, id || :copy, copied_name(client, :copy),"
        " state, copied_listing_body(body, :copy) FROM listing WHERE number < :step",
        "INSERT INTO listing_words (rowid, text) SELECT rowid + :shift, text FROM listing_words"
        " WHERE rowid < :step",
    ):
        step = 10 * TASKS  # No number of the small market is as large as this.
        values = {"copy": str(copy), "step": step, "shift": copy * step}
        db.execute(statement, values | {"tasks": TASKS, "profiles": PROFILES})
    for number in range(PROFILES):
        directory.save(db, evolve(directory.get(db, f"p{number}"), name=f"p{number}-{copy}"))


def market(stack, path, copies):
    daemon = stack.enter_context(closing(MarketDaemon(path)))
    daemon.start().stop()
    random.seed(0)
    with closing(database.connect(path / "journal.db")) as db:
        for function in (copied_name, copied_task_body, copied_listing_body):
            db.create_function(function.__name__, 2, function)
        db.execute("BEGIN")
        paths = trade(db)
        db.execute("CREATE TEMP TABLE first_balances AS SELECT * FROM running_balance")
        for copy in range(1, copies):
            add_copy(db, copy)
        db.commit()
        [counts] = db.execute("SELECT (SELECT count(*) FROM deal), count(*) FROM profile")
        assert counts == (TASKS * copies, PROFILES * copies)
        assert len(listings.search(db, "合同", 2**62, 50)) == 50
    return Console(daemon.start().link()), paths


def ratios():
    """Print each page's milliseconds at both sizes, and return how much longer the larger takes."""
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        markets = [market(stack, Path(root, str(copies)), copies) for copies in (1, COPIES)]
        found = []
        for name, (profile, path, query) in PAGES.items():
            times = [], []
            for size in (0, 1, 1, 0) * ROUNDS:
                console, paths = markets[size]
                began = time.perf_counter()
                assert console.get(paths.get(path, path), profile, **query).status == 200
                times[size].append(time.perf_counter() - began)
            few, many = (median(samples) * 1000 for samples in times)
            found.append(many / few)
            print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.2f} |")
        return found


if __name__ == "__main__":
    sys.exit(max(ratios() + operator_pages.ratios()) > LIMIT)
