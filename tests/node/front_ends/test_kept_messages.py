"""What the gateway does once the journal has let the text of a message go."""

import sqlite3
from contextlib import closing

from msgspec.structs import replace

from tallynode.journal import conversations
from tallynode.node.gateway.protocol import TaskState
from tallynode.node.gateway.skills import Skill
from tallynode.node.gateway.tasks import GatewayTasks
from tallynode.wire.admin import conversations as api


def test_only_the_newest_texts_are_kept_and_every_id_is(monkeypatch):
    monkeypatch.setattr(conversations, "MAX_TEXT_BYTES", 250)
    same = {"number": 0, "context": "c", "digest": "d", "skill": "s", "service": "s", "at": 0}
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(conversations.TABLES + conversations.FORMAT_4)
        for key in "abcde":
            turn = conversations.Turn(key=key, task=key, provider=1, structured=False, **same)
            conversations.add(db, "client", turn, "é" * 50)
        assert [conversations.message(db, key) for key in "abcde"] == [None] * 2 + ["é" * 50] * 3
        assert [conversations.get(db, "client", key).key for key in "abcde"] == list("abcde")


class Daemon:
    """Has one message that was never bought, and whose text is gone."""

    def __init__(self):
        names = dict.fromkeys(("key", "task", "context", "skill", "digest", "peer", "service"), "t")
        absent = dict.fromkeys(("order", "ended", "reason", "message"))
        self.turn = api.TurnView(**names, **absent, number=0, updated_at=0, structured=False)

    async def call(self, endpoint, request):
        if endpoint is api.SHOW:
            return api.TurnList([self.turn])
        assert endpoint is api.END
        self.turn = replace(self.turn, ended=request.how, reason=request.reason)
        return self.turn


async def test_a_task_without_its_text_is_shown_and_never_bought(nursery, autojump_clock):
    tasks = GatewayTasks(nursery, Daemon(), {"t": Skill("t", "1", "s")}, None, "client")
    changes = tasks.changes(await tasks.current("t"))
    seen = await anext(changes)
    await changes.aclose()
    assert seen.state is TaskState.REJECTED and "no longer kept" in seen.turn.reason
    assert (await tasks.document(seen, None))["history"] == []
