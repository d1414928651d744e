"""Progress, output, questions and purchases by tasks, through each way in which a buyer buys."""

import json
import shutil
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from mcp import Client as McpClient
from mcp import StdioServerParameters

from tallynode.client import Client
from tests.support.daemon import TALLYNODE, eventually, service
from tests.support.gateway import Gateway, message, parts, state, status_text
from tests.support.netnode import Rig

GATED = "echo one; echo warming up >&2; until [ -e marks/command ]; do sleep 0.02; done; echo two"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("following")) as rig:
        function = service("live", 25, function="live.py:work", max_output_bytes=5000)
        del function["worker"]
        function["may_buy"] = {"services": ["echo"], "budget": "15"}
        supplier = rig.daemon([service("echo", 10)], "supplier")
        seller = rig.daemon([function, service("gated", 25, command=["sh", "-c", GATED])], "seller")
        shutil.copy(Path(__file__).with_name("live_functions.py"), seller.directory / "live.py")
        buyer = rig.daemon(name="buyer")
        seller.peers, buyer.peers = [supplier.as_peer()], [seller.as_peer()]
        supplier.start()
        yield SimpleNamespace(seller=seller.start(), buyer=buyer.start(), owner=str(buyer.node_id))


@contextmanager
def running(daemon, *arguments):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([TALLYNODE, "--config", daemon.config, *arguments], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(pipe, wanted):
    return next(line for line in pipe if wanted in line)


def test_a_command_is_followed_by_its_buyer_its_seller_and_watch(shop):
    with running(shop.buyer, "watch", "--json") as watch:
        read_until(watch.stdout, b"hello")
        buy = "buy", "seller", "gated", "x", "--follow", "--task-id", "c"
        with running(shop.buyer, *buy) as buying:
            assert buying.stdout.readline() == b"one\n"
            event = json.loads(read_until(watch.stdout, b'"output"'))
            assert (event["type"], event["task_id"], event["text"]) == ("output", "c", "one\n")
            with running(shop.seller, "task", "follow", shop.owner, "c") as selling:
                read_until(selling.stderr, b"warming up")
                (shop.seller.marks / "command").touch()
                assert (selling.stdout.read(), selling.wait()) == (b"one\ntwo\n", 0)
            assert (buying.stdout.read(), buying.wait()) == (b"two\n", 0)
            assert b"warming up" not in buying.stderr.read()


def test_a_generator_that_is_steered_past_its_limit_stays_paid_once_it_was_read(shop):
    with Client(shop.buyer.directory) as client:
        events = client.start("seller", "live", "flood f").events()
        progress, output = next(events), next(events)
        assert (progress.fraction, progress.text, output.text) == (0.5, "half way", "one\n")
        (shop.seller.marks / "f").touch()
        *rest, ended = events
    assert sum(len(event.data) for event in (output, *rest)) == 5000
    assert (ended.order.state, ended.order.charged) == ("failed", 25)
    unread = shop.buyer.json("buy", "seller", "live", "flood f", exits=1)
    assert (unread["error"], unread["charged"]) == ("output is over the limit of 5000 bytes", "0")


def test_a_waiting_buy_shows_each_question_and_order_reply_answers(shop):
    with running(shop.buyer, "buy", "seller", "live", "ask", "--task-id", "q") as buying:
        for question, reply in ((b"Which colour?", "red"), (b"Which size?", "large")):
            read_until(buying.stderr, question)
            shown = shop.buyer.json("order", "show", "seller", "q")
            assert (shown["state"], shown["question"]["text"]) == (
                "input_required",
                question.decode(),
            )
            shop.buyer.json("order", "reply", "seller", "q", reply)
        assert (buying.stdout.read(), buying.wait()) == (b"red large", 0)


def test_a_task_buys_from_inside_its_sandbox(shop):
    assert shop.buyer.json("buy", "seller", "live", "buy hi", "--task-id", "p")["result"] == "hi"
    [bought] = shop.seller.json("task", "show", shop.owner, "p")["purchases"]
    assert (bought["service"], bought["state"], bought["charged"]) == ("echo", "completed", "10")
    assert b"purchases, which cost 10" in shop.seller.cli("task", "show", shop.owner, "p").stdout


def test_the_gateway_streams_and_passes_questions_on(shop):
    with closing(Gateway(shop.buyer, "seller/live").start()) as gateway:
        updates, notes = [], []
        for event in gateway.events("SendStreamingMessage", message=message("s", "write g")):
            if update := event.get("artifactUpdate"):
                text = update["artifact"]["parts"][0]["text"]
                updates.append((text, update.get("append"), update.get("lastChunk")))
                (shop.seller.marks / "g").touch()
            elif "progress" in event.get("statusUpdate", {}).get("metadata", {}):
                notes.append(status_text(event["statusUpdate"]))
        assert (notes, updates[0], updates[-1][1:]) == (
            ["half way"],
            ("one", False, None),
            (True, True),
        )
        assert "".join(text for text, _, _ in updates) == "one\ntwo"

        task = gateway.send("a", "ask")
        assert (state(task), status_text(task)) == ("INPUT_REQUIRED", "Which colour?")
        for _ in range(2):  # A repeated message does not answer the next question.
            assert status_text(gateway.send("b", "red", taskId=task["id"])) == "Which size?"
        done = gateway.send("c", "large", taskId=task["id"])
        assert (parts(done), done["metadata"]["order"]["charged"]) == (
            [{"text": "red large"}],
            "25",
        )
        waiting = gateway.send("d", "ask")
        gateway.call("CancelTask", id=waiting["id"])
        eventually(lambda: shop.seller.task(waiting["id"])["state"] == "cancelled")


async def test_mcp_notifies_and_replies(shop):
    notes = []

    async def progress(step, total, text):
        if text.startswith("{"):
            notes.append(json.loads(text))
        if len(notes) == 2:
            (shop.seller.marks / "m").touch()

    arguments = ["--config", str(shop.buyer.config), "mcp"]
    async with McpClient(StdioServerParameters(command=TALLYNODE, args=arguments)) as client:

        async def call(tool, **fields):
            fields |= {"peer": "seller", "wait_secs": 120}
            result = await client.call_tool(tool, fields, progress_callback=progress)
            return result.structured_content

        assert (await call("buy", service="live", prompt="write m"))["result"] == "one\ntwo"
        assert (notes[0]["progress"], notes[1]["output"]) == (0.5, "one\n")
        asked = await call("buy", service="live", prompt="await", task_id="q")
        assert (asked["state"], asked["question"]) == ("input_required", "Which colour?")
        assert (await call("reply", task_id="q", text="blue"))["result"] == "blue"
