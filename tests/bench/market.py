"""Inbox, search and balance in a small market and a large one: `python -m tests.bench.market`."""

import random
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from tallynode.config.model import MarketSettings
from tallynode.journal import database
from tallynode.node.market import operations as op
from tallynode.node.market.context import MarketContext

SIZES = 1000, 100_000
LIMIT = 2
QUERIES = {
    "inbox": (op.INBOX, {"actor": "p1"}),
    "search, no words": (op.SEARCH, {}),
    "search, one word": (op.SEARCH, {"query": "fence"}),
    "search, two words": (op.SEARCH, {"query": "paint fence"}),
    "search, no match": (op.SEARCH, {"query": "zebra"}),
    "balance": (op.BALANCE, {"actor": "p1"}),
}


def ask(db, operation, **fields):
    context = MarketContext(db, 0, None, MarketSettings(), random.randbytes)
    return operation.run(context, operation.params(**fields))


def filled(path, tasks):
    database.create(path)
    db = database.connect(path)
    db.execute("BEGIN")
    for number in range(10):
        ask(db, op.ADD_PROFILE, name=f"p{number}")
        ask(db, op.DEPOSIT, name=f"p{number}", amount=str(tasks))
    for number in range(tasks):
        client, provider = f"p{number % 10}", f"p{(number + 1) % 10}"
        task = ask(db, op.HIRE, actor=client, provider=provider, text="work", price="1")
        if number % 7 == 0:
            ask(db, op.DO, actor=provider, task=task.id, action="approve")
        if number % 4 == 0:
            words = random.choice(("paint", "mend")), random.choice(("fence", "roof"))
            ask(db, op.POST, actor=client, text=f"{' '.join(words)} {number}", price="1")
    db.commit()
    return db


def main():
    random.seed(0)
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(filled(Path(directory, "small"), SIZES[0])) as small,
        closing(filled(Path(directory, "large"), SIZES[1])) as large,
    ):
        ratios = []
        for name, (operation, fields) in QUERIES.items():
            times = {small: [], large: []}
            for db in (small, large, large, small) * 100:
                began = time.perf_counter()
                ask(db, operation, **fields)
                times[db].append(time.perf_counter() - began)
            few, many = (median(samples) * 1e6 for samples in times.values())
            ratios.append(many / few)
            print(f"| {name} | {few:.0f} | {many:.0f} | {many / few:.2f} |")
    return max(ratios) > LIMIT


if __name__ == "__main__":
    sys.exit(main())
