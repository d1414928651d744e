"""Waiting, results, lists and diagnoses, as a user of real daemons sees them."""

import shutil

import pytest

from tests.support.daemon import eventually, free_port, service


def start_pair(make_seller, daemons, **keys):
    seller = make_seller("seller", [service("work", 25, **keys)]).start()
    buyer = daemons("buyer")
    buyer.peers = [seller.as_peer()]
    return seller, buyer.start()


def buy(buyer, task_id, prompt, *options, exits=0):
    return buyer.json("buy", "seller", "work", prompt, "--task-id", task_id, *options, exits=exits)


def text(daemon, *arguments):
    done = daemon.cli(*arguments)
    return (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("kind", ["daemons", "released_daemons"])
def test_a_purchase_waits_its_turn_and_its_result_outlives_the_seller(
    request, daemons, kind, tmp_path
):
    seller, buyer = start_pair(request.getfixturevalue(kind), daemons, max_in_flight=1)
    assert buy(buyer, "long", "sleep:600", "--no-wait")["accepted"]
    (batch := tmp_path / "batch.jsonl").write_text('{"prompt": "big:3000", "task_id": "big"}\n')
    waiting = buy(buyer, "big", "big:3000", "--no-wait")
    assert (waiting["state"], waiting["place"], waiting["amount"]) == ("waiting", 1, None)
    assert buy(buyer, "hurried", "hi", "--max-wait", 0, exits=1)["refusal"]["reason"] == "busy"
    listed = text(buyer, "order", "list", "--state", "waiting")
    assert "waiting, place 1" in listed and "long" not in listed

    buyer.json("order", "cancel", "seller", "long")
    eventually(lambda: buyer.order("big")["download"] == "kept")
    seller.kill()
    assert "x" * 3000 in text(buyer, "buy", "seller", "work", "--batch", batch)
    assert "blob:" not in text(buyer, "order", "show", "seller", "big")

    shutil.rmtree(buyer.directory / "artifacts")
    seller.start().json("task", "forget", buyer.node_id, "big")
    done = buyer.cli("buy", "seller", "work", "--batch", batch)
    assert done.returncode == 1 and b"blob:" not in done.stdout


def test_orders_are_explained_listed_and_resolved_together(daemons):
    seller, buyer = start_pair(daemons, daemons)
    for task_id in ("a", "b", "c"):
        buy(buyer, task_id, "sleep:600", "--no-wait")
    seller.kill()
    seller.start()
    eventually(lambda: len(buyer.json("order", "list", "--unresolved", "--peer", "seller")) == 3)
    assert "order resolve" in buyer.json("order", "show", "seller", "a")["advice"]
    cursor = text(buyer, "order", "list", "--limit", 2).split()[-1]
    assert [order["task_id"] for order in buyer.json("order", "list", "--after", cursor)] == ["c"]
    assert buyer.json("order", "list", "--service", "other") == []
    resolve = ("order", "resolve", "--unresolved", "--peer", "seller")
    assert buyer.json(*resolve, "--not-paid") == {"resolved": 0, "skipped": 3}
    assert buyer.json(*resolve, "--closed", "gone") == {"resolved": 3, "skipped": 0}


def test_a_copy_of_the_seller_is_named_and_the_buyer_gets_its_result(daemons):
    seller, buyer = start_pair(daemons, daemons)
    buy(buyer, "t", "until:go", "--no-wait")
    copy = daemons("copy", seller.services)
    ignore = shutil.ignore_patterns("*.sock", "*.log")
    shutil.copytree(seller.directory, copy.directory, ignore=ignore, dirs_exist_ok=True)
    copy.node["listen"] = address = f"127.0.0.1:{free_port()}"
    copy.start()
    for daemon, other in ((buyer, address), (seller, address), (copy, seller.address)):
        eventually(lambda daemon=daemon: "has a duplicate" in daemon.log())
        report = text(daemon, "doctor")
        assert any("duplicate" in line and other in line for line in report.splitlines())
    (seller.marks / "go").touch()
    eventually(lambda: buyer.order("t")["result_ref"] == "until:go")
    assert buy(buyer, "after", "hi")["result"] == "hi"
    assert "after" in seller.runs()


@pytest.mark.parametrize("peer", ["seller", "any"])
def test_a_terminal_shows_the_place_in_the_queue(nodes, spawn, screen, peer):
    first = ("seller", "narrow", "sleep:600", "--task-id", f"before-{peer}", "--no-wait")
    nodes.buyer.json("buy", *first)
    try:
        waiting = spawn(nodes.buyer, "buy", peer, "narrow", "next", stderr=screen.device)
        screen.wait_for("waiting, unpaid, at place 1")
    finally:
        nodes.buyer.json("order", "cancel", "seller", f"before-{peer}")
    assert waiting.communicate(timeout=60)[0] == b"next"
