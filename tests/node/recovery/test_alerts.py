"""`on_unresolved` is run with each new entry, and again until the command succeeds."""

import json

import pytest
import trio

from tallynode.journal import admissions
from tallynode.journal.errors import JournalUnavailable
from tallynode.node.executors.launcher import NoAnswer
from tallynode.node.provider.events import Restarted
from tallynode.node.recovery import queues
from tallynode.node.recovery.queues import RETRY_SECS
from tests.support.trading import NO, PRICE, TTL, YES, brief, trading

COMMAND = ("page", "me")


def told(host):
    assert all(argv == COMMAND for argv, _ in host.launcher.asked)
    documents = [json.loads(document) for _, document in host.launcher.asked]
    return [
        [entry["task_id"] for entry in document["tasks"] + document["orders"]]
        for document in documents
    ]


@trading
async def test_both_sides_are_told_what_is_at_stake_and_what_to_type(nodes):
    seller = await nodes.seller(on_unresolved=COMMAND)
    buyer = await nodes.buyer(seller, on_unresolved=COMMAND)
    order = await buyer.buy(seller, "paid", "lost")
    await trio.sleep(5)
    (task,) = json.loads(seller.launcher.asked[0][1])["tasks"]
    (bought,) = json.loads(buyer.launcher.asked[0][1])["orders"]
    assert (task["reason"], task["owner"]) == ("outcome_unknown", str(buyer.node_id))
    assert (bought["reason"], bought["peer"]) == ("interrupted", str(seller.node_id))
    assert f"tallynode task refund {buyer.node_id} t" in task["commands"]
    assert f"tallynode order resolve {seller.node_id} t --closed TEXT" in bought["commands"]
    for entry in (task, bought):
        assert (entry["amount"], entry["billing_event"]) == (str(PRICE), order.billing_event)


@trading
async def test_each_entry_is_told_once_and_a_restart_tells_of_all(nodes):
    seller, client = await nodes.raw_pair(on_unresolved=COMMAND)
    await client.run(brief(prompt="lost", task_id="lost"))
    await client.purchase(brief(task_id="late"))
    await trio.sleep(5)
    await nodes.skip(TTL)
    await trio.sleep(5)
    await seller.restart()
    await trio.sleep(5)
    assert told(seller) == [["lost"], ["late"], ["lost", "late"]]


@trading
async def test_healthy_work_and_a_prompt_refund_wake_nobody(nodes):
    seller = await nodes.seller(on_unresolved=COMMAND)
    buyer = await nodes.buyer(seller, on_unresolved=COMMAND)
    seller.settler.delay = 0.9
    for prompt in ("sleep:5", "fail", "not_started"):
        await buyer.buy(seller, "paid", prompt, prompt)
    await trio.sleep(5)
    assert (told(seller), told(buyer), len(seller.settler.refunds)) == ([], [], 2)


@pytest.mark.parametrize("answer", [NO, NoAnswer("timed out")], ids=["failed", "silent"])
@trading
async def test_a_command_that_fails_is_run_again_later(nodes, answer):
    seller, client = await nodes.raw_pair()
    await client.run(brief(prompt="lost"))
    seller.launcher.answer = answer
    seller.configure(on_unresolved=COMMAND)
    await trio.sleep(RETRY_SECS)
    assert told(seller) == [["t"]]
    seller.launcher.answer = YES
    await trio.sleep(3 * RETRY_SECS)
    assert told(seller) == [["t"], ["t"]]


@trading
async def test_a_long_queue_is_told_in_pages_and_then_not_read_again(nodes, monkeypatch, caplog):
    for name in ("PAGE", "MAX_LOGGED"):
        monkeypatch.setattr(queues, name, 2)
    seller, client = await nodes.raw_pair(on_unresolved=COMMAND)
    for task_id in "abcde":
        await client.run(brief(prompt="sleep:99", task_id=task_id))
    await seller.restart()
    await trio.sleep(10)
    assert told(seller) == [["a", "b"], ["c", "d"], ["e"]]
    assert "3 more tasks and orders are unresolved; see `unresolved`" in caplog.messages
    monkeypatch.setattr(admissions, "_decode", None)  # Reading any admission would now fail.
    await trio.sleep(60)
    monkeypatch.undo()
    assert seller.node.queues.tasks._unreported == {}


@trading
async def test_an_entry_whose_commit_reported_a_failure_is_told_too(nodes):
    seller, client = await nodes.raw_pair(on_unresolved=COMMAND)
    await client.run(brief(prompt="sleep:5"))
    await trio.sleep(4)
    seller.disk = "lying"
    with pytest.raises(JournalUnavailable):
        await seller.node.provider.store.apply(seller.key(client), Restarted())
    await trio.sleep(10)
    assert told(seller) == [["t"]]
