"""The search of listings and of the directory, and the upgrade of a market from format 3."""

import random
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from tallynode.config.model import MarketSettings
from tallynode.journal import schema
from tallynode.journal.market.tasks import MarketPhase, MarketTask
from tallynode.node.market import audit, store
from tallynode.node.market import operations as op
from tallynode.node.market.context import MarketContext
from tallynode.wire.msgpack_codec import dump, load
from tests.journal import stored

TEXTS = (
    *(
        "Photography of shoes",
        "翻译一份中文合同",
        "合作 同意",
        "契約書を翻訳してください",
        "แปลสัญญาภาษาไทย",
    ),
    *("Café menu, painted", "Перевод договора", "हिन्दी अनुवाद", "한국어계약서를 번역", "PDF文件"),
)


def asker(db, now=0):
    context = MarketContext(db, now, None, MarketSettings(), random.Random(0).randbytes)
    return lambda operation, **fields: operation.run(context, operation.params(**fields))


@pytest.fixture(scope="module")
def ask():
    with closing(sqlite3.connect(":memory:")) as db:
        schema.migrate(db)
        ask = asker(db)
        for number, text in enumerate(TEXTS):
            ask(op.ADD_PROFILE, name=f"p{number}")
            ask(op.SET_PROFILE, name=f"p{number}", about=text)
            ask(op.POST, actor="p0", text=text, price="1")
        yield ask


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        *(("photo", [0]), ("SHOE phot", [0]), ("graphy", []), ("photo menu", [])),
        *(
            ("合同", [1]),
            ("文合同", [1]),
            ("合", [1, 2]),
            ("作同", []),
            ("翻訳", [3]),
            ("สัญญา", [4]),
        ),
        *(("cafe", [5]), ("cafe\u0301 painting", [5]), ("догов", [6]), ("अनु", [7]), ("계약", [8])),
        *(
            ("文件 pdf", [9]),
            ("\uff30\uff24\uff26", [9]),
            ('" OR *', []),
            ("\0", []),
            ("NEAR(", []),
        ),
    ],
)
def test_a_search_finds_prefixes_and_words_without_spaces(ask, query, wanted):
    listed = sorted(TEXTS.index(item.text) for item in ask(op.SEARCH, query=query).items)
    described = sorted(TEXTS.index(item.about) for item in ask(op.PROVIDERS, query=query).items)
    assert listed == described == wanted


def test_a_full_page_has_no_next_page():
    with closing(sqlite3.connect(":memory:")) as db:
        schema.migrate(db)
        ask = asker(db)
        for number in range(51):
            assert ask(op.PROVIDERS).next is ask(op.PROFILES).next is ask(op.SEARCH).next is None
            ask(op.ADD_PROFILE, name=f"p{number}")
            ask(op.POST, actor="p0", text="x", price="1")
        rest = ask(op.PROVIDERS, after=int(ask(op.PROVIDERS).next))
        assert ([entry.name for entry in rest.items], rest.next) == (["p50"], None)


def test_a_market_from_format_3_gains_its_records_and_no_deadlines(tmp_path):
    with closing(sqlite3.connect(stored.load(tmp_path / "journal.db", 3))) as db:
        [(body,)] = db.execute("SELECT body FROM deal WHERE phase = 'delivered'")
        changes = {"phase": MarketPhase.PAUSED, "turn": "provider", "has_work": False}
        paused = replace(load(body, MarketTask), review_by=None, **changes)
        query = "UPDATE deal SET phase = 'paused', review_by = NULL, body = ? WHERE id = ?"
        db.execute(query, (dump(paused), paused.id))
        db.commit()
        schema.migrate(db)
        ask = asker(db)
        assert list(audit.problems(db)) == []
        [bob] = ask(op.PROVIDERS, query="bo").items
        assert (bob.completed, bob.disputes, bob.rating) == (1, 1, None)
        assert len(ask(op.SEARCH, query="fen").items) == 1
        lines = ask(op.STATEMENT, actor="bob").items
        assert [(line.available_after, line.title) for line in lines] == [
            ("7", None),
            ("10", "accept"),
        ]
        assert [(t.id, t.pending_action) for t in ask(op.INBOX, actor="bob").items] == [
            (paused.id, "resume")
        ]
        ask(op.DO, actor="bob", task=paused.id, action="resume")
        store.apply_deadlines(MarketContext(db, 2**62, None, MarketSettings(), random.randbytes))
        resumed = ask(op.SHOW, task=paused.id)
        assert (resumed.work_secs, resumed.due_at, resumed.overdue) == (None, None, False)
