"""The operator's pages with a short history and a long one: `python -m tests.bench.operator_pages`.

Each history is one real purchase and its copies, in the journals of a real seller and buyer.
"""

import re
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from tests.bench.history import fill_journal
from tests.support.console import Console
from tests.support.daemon import Daemon, eventually, service
from tests.support.netnode import post

SIZES = 1000, 100_000
LIMIT = 2
ROUNDS = 10
# Each page has the node that shows it, its path and its query. `*` stands for one task's id.
PAGES = {
    "overview": ("seller", "/overview", {}),
    "sales": ("seller", "/sales", {}),
    "sales, an old page": ("seller", "/sales", {"after": 200}),
    "sales, a word that all have": ("seller", "/sales", {"search": "quarter"}),
    "sales, a word that none has": ("seller", "/sales", {"search": "zebra"}),
    "sales that failed": ("seller", "/sales", {"status": "failed", "service": "summarize"}),
    "one sale": ("seller", "/sales/*", {}),
    "unresolved": ("seller", "/unresolved", {}),
    "purchases": ("buyer", "/purchases", {}),
    "one purchase": ("buyer", "/purchases/*", {}),
    "browse": ("buyer", "/browse", {}),
}


def consoles(stack, directory, tasks):
    """Start a seller and a buyer that have `tasks` tasks each, and sign in to both."""
    seller = stack.enter_context(closing(Daemon(directory / "seller", [service("summarize", 25)])))
    buyer = stack.enter_context(closing(Daemon(directory / "buyer")))
    buyer.peers = [seller.as_peer()]
    seller.with_console().start(), buyer.with_console().start()
    post(buyer, "/v1/buy", peer="seller", service="summarize", prompt="The quarterly report")
    for daemon in (buyer, seller):
        daemon.stop()
        fill_journal(daemon.directory / "journal.db", tasks)
    found = {
        daemon.name: Console(post(daemon.start(), "/v1/console/login")["url"])
        for daemon in (seller, buyer)
    }
    began = time.perf_counter()
    eventually(lambda: "No sale" in found["seller"].get("/sales", search="zebra").text, 600)
    seconds = time.perf_counter() - began
    print(f"The first search of {tasks:,} sales was complete after {seconds:.1f} s.")
    return found


def seconds_for(console, path, query):
    if path.endswith("*"):
        listed = console.get(path[:-2]).body.decode()
        path = path[:-1] + re.search('id="entry-([^"]+)"', listed)[1]
    began = time.perf_counter()
    assert console.get(path, **query).status == 200
    return time.perf_counter() - began


def ratios():
    """Print each page's milliseconds at both sizes, and return how much longer the larger takes."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        sizes = []
        for tasks in SIZES:
            (root := Path(directory, str(tasks))).mkdir()
            sizes.append(consoles(stack, root, tasks))
        found = []
        for name, (node, path, query) in PAGES.items():
            times = [], []
            for size in (0, 1, 1, 0) * ROUNDS:
                times[size].append(seconds_for(sizes[size][node], path, query))
            few, many = (median(samples) * 1000 for samples in times)
            found.append(many / few)
            print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.2f} |")
        return found


if __name__ == "__main__":
    sys.exit(max(ratios()) > LIMIT)
