"""Long histories, made by copying a stopped pair's one real purchase under fresh ids.

The copies' signatures are void. Neither kind of node checks those of finished purchases.
"""

import hashlib
import json
import os
import re
import sqlite3
from contextlib import closing

from tests.bench.pairs import Tallynode

# Task, admission and quote ids, and hashes.
_ID = re.compile(rb"([0-9a-f]{64}|[0-9a-f]{32})")
# The tables that gain a row with each purchase, each with the column of the row's number.
_OUR_TABLES = {
    "admission": "id",
    "payment": "admission",
    "launch": "admission",
    "output": "admission",
    "purchase": "id",
}
_NET_TABLES = {
    "journal.json": ("records", "ledger"),
    "engine.json": ("consumed", "consumed_transactions", "quotes"),
    "purchases.json": ("attempts",),
    "policy.json": ("reservations",),
}


def add_history(pair, count, sides=("seller", "buyer")):
    """Restart the pair with `count` finished purchases on each of these sides."""
    kept = set()
    if not isinstance(pair, Tallynode):
        kept = {node("info")["entity_id"].encode() for node in (pair.seller, pair.buyer)}
    pair.stop()
    for node in (getattr(pair, side) for side in sides):
        if isinstance(pair, Tallynode):
            fill_journal(node.directory / "journal.db", count)
        else:
            _fill_net_stores(node.directory, count, kept)
    os.sync()
    pair.start()


def _id_replacer(data, kept):
    """Return a function that gives copy number N of `data`, with new ids that look random."""
    pieces = _ID.split(data)
    places = [at for at in range(1, len(pieces), 2) if pieces[at] not in kept]

    def copy(number):
        renamed, stem = pieces.copy(), hashlib.md5(b"%d" % number).hexdigest()[:16].encode()
        for at in places:
            renamed[at] = stem + pieces[at][16:]
        return b"".join(renamed)

    return copy


def _column_copier(value):
    if isinstance(value, bytes):
        return _id_replacer(value, ())
    if isinstance(value, str) and _ID.search(value.encode()):
        copy = _id_replacer(value.encode(), ())
        return lambda number: copy(number).decode()
    return lambda number: value


def fill_journal(path, count):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000;"
        )
        for table, numbered in _OUR_TABLES.items():
            found = db.execute(f"SELECT * FROM {table}")
            names = [name for name, *_ in found.description]
            if (row := found.fetchone()) is None:
                continue
            makers = [
                int if n == numbered else _column_copier(v) for n, v in zip(names, row, strict=True)
            ]
            rows = ([make(number) for make in makers] for number in range(2, count + 1))
            db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", rows)
        db.commit()
        db.execute("PRAGMA journal_mode = WAL")


def _fill_net_stores(directory, count, kept):
    for name, tables in _NET_TABLES.items():
        if not (path := directory / name).exists():
            continue
        store = json.loads(path.read_bytes())
        for table in filter(store.get, tables):
            copy = _id_replacer(json.dumps(store[table]).encode(), kept)
            add = store[table].extend if isinstance(store[table], list) else store[table].update
            for number in range(1, count):
                add(json.loads(copy(number)))
        path.write_text(json.dumps(store))
    if (path := directory / "billing.jsonl").exists():
        copy = _id_replacer(path.read_bytes(), kept)
        with path.open("ab") as billing:
            billing.writelines(map(copy, range(1, count)))
