"""Prepaid balances between real daemons, driven by commands as an operator's script drives them."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

from tallynode.client import Client
from tallynode.wire.admin.status import METRICS
from tests.support import manual
from tests.support.chain import USDC
from tests.support.console import Console
from tests.support.daemon import MOCK, TALLYNODE, eventually, service
from tests.support.external import ROOT
from tests.support.netnode import admin, get

GUIDE = "guide/prepaid.md#"


def balances(*nodes):
    return [sum(int(row["balance"]) for row in get(node, "/v1/prepaid")["items"]) for node in nodes]


def net(node, report):
    return sum(int(total["net"]) for total in node.json(report)["totals"])


def function(name, price, path, **keys):
    entry = service(name, function=path, **keys) | {"price": MOCK | price}
    del entry["worker"]
    return entry


def follow_guide(heading, directory):
    """Run the commands under a heading with the installed program, and compare what they print."""
    [shown] = manual.blocks(GUIDE + heading, "console")
    environment = os.environ | {"PATH": f"{Path(TALLYNODE).parent}:{os.environ['PATH']}"}
    for command, output in re.findall(r"(?m)^\$ (.+)\n((?:[^$].*\n)*)", shown):
        printed = subprocess.check_output(
            command, shell=True, cwd=directory, env=environment, text=True
        )
        words = [
            re.sub(r"\d{4}-\d\d-\d\d.\d\d:\d\d:\d\dZ", "", text).split()
            for text in (printed, output)
        ]
        assert words[0] == words[1], printed


def test_the_guide_and_every_kind_of_task_in_mock_money(daemons, released_daemons, tmp_path):
    seller = daemons(
        "seller",
        [
            service("summarize", 2500, command=["cut", "-d", " ", "-f", "1-3"]),
            service("paid", 25),
            function("sized", {"amount": "100", "per_kib": "10"}, "model.py:repeat", typed=True),
            function("metered", {"amount": "500", "metered": True}, "model.py:repeat", typed=True),
            function("live", {"amount": "30"}, "live.py:work"),
        ],
    )
    shutil.copy(ROOT / "tests/node/typed/sample_model.py", seller.directory / "model.py")
    shutil.copy(ROOT / "tests/node/front_ends/live_functions.py", seller.directory / "live.py")
    old, buyer = released_daemons("old", [service("paid", 25)]), daemons("buyer").with_console()
    seller.market = MOCK
    buyer.peers = [seller.with_console().start().as_peer(), old.start().as_peer()]
    buyer.start()
    buyer.spend = tomllib.loads(manual.blocks(GUIDE + "turn-prepaying-on", "toml")[0])["spend"]
    buyer.write_config()
    for heading in ("turn-prepaying-on", "buy-from-the-balance", "take-the-balance-back"):
        follow_guide(heading, tmp_path)
    assert balances(buyer, seller) == [0, 0] and net(buyer, "spend") == 5000

    def buy(*arguments, exits=0):
        return buyer.json("buy", *arguments, exits=exits)

    (tmp_path / "extra.txt").write_text("!" * 3000)
    (tmp_path / "rows.csv").write_text("prompt\n" + "".join(f"row {n}\n" for n in range(20)))
    bought = [buy("seller", "sized", "-i", "text=ab")]
    refused = buy("seller", "sized", '{"times": 0}', "--task-id", "typed", exits=1)
    assert (refused["refusal"]["reason"], refused["charged"]) == ("invalid_input", "0")
    extra = f"extra={tmp_path / 'extra.txt'}"
    bought.append(buy("seller", "sized", "-i", "text=ab", "-i", extra, "--task-id", "typed"))
    bought.append(buy("any", "metered", "-i", "text=ab", "-i", "cost=70"))
    bought.append(buy("seller", "paid", "fail", exits=1))
    bought += buy("seller", "paid", "--batch", tmp_path / "rows.csv", "--column", "prompt")
    assert [order["charged"] for order in bought] == ["110", "130", "70", "0", *["25"] * 20]
    assert all(order["prepaid"] for order in bought)

    with Client(buyer.directory) as client:
        (seller.marks / "open").touch()
        events = list(client.start("seller", "live", "write open").events())
        assert "".join(event.text for event in events if event.type == "output") == "one\ntwo"
    buy("seller", "live", "ask", "--task-id", "asks", "--no-wait")
    for number, answer in enumerate(("red", "large"), 1):
        eventually(lambda n=number: (buyer.order("asks")["question"] or {}).get("number") == n)
        buyer.json("order", "reply", "seller", "asks", answer)
    assert buy("seller", "live", "ask", "--task-id", "asks")["result"] == "red large"
    buy("seller", "paid", "until:never", "--task-id", "stopped", "--no-wait")
    assert buyer.json("order", "cancel", "seller", "stopped")["state"] == "cancelled"
    seller.json("task", "refund", buyer.node_id, "asks")
    eventually(lambda: buyer.order("asks")["state"] == "refunded")

    # The market's money and the balance are in the same asset, and stay apart.
    seller.json("market", "profile", "add", "ann", "--owner", buyer.node_id)
    buyer.json("market", "fund", "40", "--as", "ann", "--at", "seller")
    sold = net(seller, "earnings")
    assert sold == 5000 + 810 + 30 + 25 and net(buyer, "spend") == sold + 40
    assert balances(buyer, seller) == [50_000 - (sold - 5000)] * 2
    assert buy("old", "paid", "hi")["prepaid"] is False
    assert [
        (row["peer"], row["network"], row["asset"]) for row in buyer.json("prepaid", "list")
    ] == [(str(seller.node_id), "mock:net", "musd")]

    for node, noun, path in ((buyer, "order", "/purchases"), (seller, "task", "/sales")):
        listed = node.cli(noun, "list").stdout.decode()
        for words in ("2500 musd (prepaid)", "nothing (a top-up)", "nothing (a withdrawal)"):
            assert words in listed
        transfers = [(row["transfer"], row["charged"]) for row in node.json(noun, "list")]
        assert [each for each in transfers if each[0]] == [
            ("top_up", "0"),
            ("withdrawal", "0"),
            ("top_up", "0"),
        ]
        console = Console(node.json("console", "login")["url"])
        for payment, words in (("top_up", "Top-up of a"), ("withdrawal", "Withdrawal of a")):
            assert f"{words} prepaid balance" in console.get(path, payment=payment).text
        assert "Tea is good" in console.get(path, payment="prepaid").text
        assert node.json("verify")["problems"] == [] and node.json("unresolved", "--check")

    seller.json("mesh", "owner", seller.node_id)
    seller.json("member", "confirm", buyer.node_id)
    assert b"(a balance)" in seller.cli("member", "remove", buyer.node_id).stdout


def test_real_money_and_a_restore_on_each_side(daemons, chain, facilitator, tmp_path):
    wallets = chain.wallet(10**7), chain.wallet(0)
    price = {**USDC, "amount": "0.25 USDC", "pay_to": wallets[1].address}
    seller = daemons("seller", [service("paid") | {"price": price}])
    seller.use_chain(chain, wallets[1], facilitator)
    buyer = daemons("buyer").use_chain(chain, wallets[0])
    buyer.spend[0]["prepay"] = "3 USDC"
    buyer.peers = [seller.start().as_peer()]
    buyer.node["on_unresolved"] = ["/bin/sh", "-c", "cat > alert.tmp; mv alert.tmp alert.json"]
    buyer.start()

    def buy(prompt="hi", exits=0):
        return buyer.json("buy", "seller", "paid", prompt, exits=exits)

    def lose_one_task(node):
        node.json("backup", backup := tmp_path / f"{node.name}.db")
        assert buy()["prepaid"]
        node.stop()
        node.json("restore", backup)
        node.start()

    def entry(node):
        [found] = eventually(lambda: get(node, "/v1/unresolved").get("balances"))
        return found

    def are_resolved():
        return not any(any(get(node, "/v1/unresolved").values()) for node in (buyer, seller))

    assert (buy()["charged"], buy("fail", exits=1)["charged"]) == ("250000", "0")
    eventually(lambda: get(buyer, "/v1/orders", state="refunded")["items"])
    assert balances(buyer, seller) == [2_750_000] * 2
    assert (facilitator.count("settle"), *chain.balances(*wallets)) == (1, 7_000_000, 3_000_000)
    [token] = seller.json("wallet")["assets"]
    assert (token["owed"], net(seller, "earnings")) == ("2750000", 250_000)
    with admin(seller) as client:
        metrics = client.call(METRICS).decode()
    assert re.search(r'(?m)^tallynode_prepaid_balance\{side="seller".*\} 2750000$', metrics)
    assert "tally.prepaid" not in metrics

    lose_one_task(buyer)
    disputed = entry(buyer)
    assert (disputed["reason"], disputed["their_balance"]) == ("disagreement", "2500000")
    assert json.loads(entry(seller)["their_statement"])["balance"] == "2750000"
    assert b"1 balance" in buyer.cli("status").stdout
    assert b"unresolved prepaid balances: 1" in buyer.cli("doctor").stdout
    eventually((alert := buyer.directory / "alert.json").exists)
    assert json.loads(alert.read_text())["balances"][0]["peer"] == str(seller.node_id)
    buyer.json("prepaid", "resolve", "seller", "--balance", "2.5 USDC")
    eventually(are_resolved)

    lose_one_task(seller)
    assert entry(seller)["reason"] == "restored"
    assert buyer.json("prepaid", "withdraw", "seller", exits=1)["code"] == "restored"
    assert buy()["prepaid"] is False
    [suggested, _] = eventually(lambda: len(found := entry(seller)["commands"]) == 2 and found)
    assert seller.json(*suggested.split()[1:])["balance"] == "2250000"

    [withdrawal] = buyer.json("prepaid", "withdraw", "seller")
    assert (withdrawal["amount"], withdrawal["arrived"]) == ("2250000", True)
    assert list(chain.balances(*wallets)) == [9_000_000, 1_000_000]
    eventually(lambda: are_resolved() and buyer.json("prepaid", "list") == [])
    assert buyer.json("verify")["ok"] and seller.json("verify")["ok"]
