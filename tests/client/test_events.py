"""Following a task that was begun with `start`."""

import pytest

from tallynode.client import Client, TaskFailed
from tests.support.daemon import service

STORY = """
def story(prompt, task):
    task.progress(0.5, "thinking")
    yield "once "
    yield task.ask("Who?")
"""


def test_events_resume_after_a_restart_and_a_question_is_answered(daemons):
    entry = service("story", 25, function="story.py:story")
    del entry["worker"]
    seller, buyer = daemons("seller", [entry]), daemons("buyer")
    (seller.directory / "story.py").write_text(STORY)
    buyer.peers = [seller.start().as_peer()]
    with Client(buyer.start().directory) as client:
        task, events = client.start("seller", "story", "hi"), []
        for event in task.events():
            events.append(event)
            if event.type == "question":
                buyer.kill()
                buyer.start()
                task.reply("Ann")
        assert "".join(event.text for event in events if event.type == "output") == "once Ann"
        assert [event.text for event in events if event.type == "question"] == ["Who?"]
        assert ("progress", 0.5, "thinking") in [(e.type, e.fraction, e.text) for e in events]
        assert (events[-1].type, events[-1].order.result) == ("ended", "once Ann")
        assert client.task("seller", task.task_id).wait().charged == 25


def test_a_cancelled_task_ends_its_wait(client):
    task = client.start("any", "echo", "sleep:600")
    assert task.status().state in ("accepted", "running")
    assert task.cancel().state == "cancelled"
    with pytest.raises(TaskFailed, match="cancelled"):
        task.wait()
