"""Typed input and prices with rates, between real daemons."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio

from tallynode.client import AsyncClient, Client
from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tallynode.node.gateway.card import AgentCards
from tallynode.node.gateway.skills import parse_skill
from tallynode.node.mcp.offers import OfferTools, PriceArguments
from tests.support.daemon import MOCK, eventually, service
from tests.support.netnode import get, post

SLOW_SCHEMA = {"properties": {"word": {"type": "string", "pattern": "^(a+)+$"}}}


def typed(name, **price):
    entry = service(name, function="model.py:repeat", typed=True)
    del entry["worker"]
    return entry | ({"price": MOCK | price} if price else {})


def seller_of(daemons, *services):
    seller = daemons("seller", services)
    shutil.copy(Path(__file__).with_name("sample_model.py"), seller.directory / "model.py")
    (seller.directory / "slow.json").write_text(json.dumps(SLOW_SCHEMA))
    return seller


def buyer_of(make, seller, **limits):
    buyer = make("buyer")
    buyer.peers = [seller.as_peer()]
    buyer.spend[0] |= limits
    return buyer.start()


def buy(buyer, service, task_id, **fields):
    ordered = {"peer": "seller", "service": service, "task_id": task_id}
    return post(buyer, "/v1/buy", **ordered, prompt=json.dumps(fields))


async def schemas_of_front_ends(buyer):
    """Return the schema of `sized` as the gateway's card has it, and as the MCP tool gives it."""
    async with AsyncClient(buyer.directory) as client:
        skills = [parse_skill("any/sized", structured=False)]
        cards = AgentCards(client, "gateway", skills)
        await cards.refresh()
        (extension,) = cards.card("http://gateway", skills, False)["capabilities"]["extensions"]
        offer = await OfferTools(client, None).price(
            PriceArguments(peer="seller", service="sized"), None
        )
    return extension["params"]["sized"], offer["input_schema"]


def test_typed_input_is_described_checked_and_priced_by_its_size(daemons, tmp_path):
    words = service("words", 7, input_schema="slow.json", command=["cat"])
    seller = seller_of(daemons, typed("sized", amount="100", per_kib="10"), words).start()
    buyer = buyer_of(daemons, seller)
    (tmp_path / "extra.txt").write_text("!" * 3000)

    given = "-i", "text=ab", "-i", "times=2", "-i", f"extra={tmp_path / 'extra.txt'}"
    order = buyer.json("buy", "any", "sized", *given, "--task-id", "with-file")
    assert (order["result"], order["charged"]) == ("abab" + "!" * 3000, "130")
    for length, charged in ((1024, "110"), (1025, "120"), (200_000, "2060")):
        text = "x" * (length - len('{"text": ""}'))
        assert buy(buyer, "sized", f"size-{length}", text=text)["charged"] == charged
    assert "max_per_task" in buy(buyer, "sized", "dear", text="x" * 600_000)["error"]

    (offer,) = buyer.json("describe", "seller", "sized")
    assert (offer["amount"], offer["per_kib"], offer["metered"]) == ("100", "10", False)
    assert offer["input_schema"]["required"] == ["text"]
    assert (offer["max_long_prompt_bytes"], offer["timeout_secs"]) == (4 << 20, 600)
    shown = buyer.cli("describe", "seller", "sized").stdout.decode()
    for line in ("100 musd + 10 musd per KiB", "4194304", "10 min", "The text to repeat."):
        assert line in shown
    assert b"4194304" in buyer.cli("describe", "seller").stdout

    card, tool = trio.run(schemas_of_front_ends, buyer)
    assert card == tool == offer["input_schema"]

    sold = len(get(seller, "/v1/tasks")["items"])
    refused = buyer.cli("buy", "seller", "sized", "hello there")
    assert refused.returncode == 1 and b"'text'" in refused.stderr
    assert b"[invalid_input]" in refused.stderr
    assert "'times'" in buy(buyer, "sized", "none", text="a", times=0)["error"]
    assert "'extra'" in buy(buyer, "sized", "path", text="a", extra="node.toml")["error"]
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(buy, buyer, "words", "slow", word="a" * 200 + "b")
        assert get(seller, "/v1/status")["services"]
        assert "takes too long to check" in slow.result()["error"]
    assert len(get(seller, "/v1/tasks")["items"]) == sold
    assert buy(buyer, "words", "quick", word="aa")["result"] == '{"word": "aa"}'

    with Client(buyer.directory) as client:
        for _ in range(2):  # Plain text fills the only required field, also when it is resumed.
            assert client.buy("seller", "sized", "plain", task_id="plain").result == "plain"
        assert client.start("any", "sized", "started").wait().result == "started"
        # The first purchases are refused as plain text, and the later ones start in the field.
        texts, sold = list("abcdef"), len(get(seller, "/v1/tasks")["items"])
        for peer, batch_id in (("seller", "one"), ("seller", "one"), ("any", "two")):
            orders = client.map(peer, "sized", texts, jobs=2, batch_id=batch_id)
            assert [order.result for order in orders] == texts
        assert len(get(seller, "/v1/tasks")["items"]) == sold + 2 * len(texts)

    owner = str(buyer.node_id)
    shown = seller.cli("task", "show", owner, "with-f").stdout.decode()
    assert '"text": "ab"' in shown and "attachments:\n  extra.txt" in shown
    long = get(seller, "/v1/tasks/show", owner=owner, task_id="size-2")
    assert long["prompt"].startswith('{"text": "xxx') and long["prompt_is_cut"]
    assert b"[ambiguous_task_id]" in seller.cli("task", "show", owner, "size-").stderr
    assert seller.cli("task", "refund", owner, "with-f").returncode != 0


def test_a_metered_task_is_charged_what_it_used_everywhere(daemons):
    seller = seller_of(daemons, typed("metered", amount="5000", metered=True)).start()
    buyer = buyer_of(daemons, seller, max_per_day="10400")

    # The limit holds two ceilings, so each purchase needs the remainders of those before it.
    for task_id, fields, state, charged in (
        ("part", {"text": "a", "cost": 120}, "completed", "120"),
        ("nothing", {"text": "a", "cost": 0}, "completed", "0"),
        ("failed", {"text": "fail"}, "failed", "0"),
        ("negative", {"text": "a", "cost": -1}, "failed", "0"),
        ("silent", {"text": "a"}, "completed", "5000"),
        ("over", {"text": "a", "cost": 9999}, "completed", "5000"),
    ):
        order = buy(buyer, "metered", task_id, **fields)
        assert (order["state"], order["charged"]) == (state, charged), task_id

    def shown(task_id):
        return get(buyer, "/v1/orders/show", peer="seller", task_id=task_id)

    eventually(lambda: all(shown(name)["refund_note"] for name in ("part", "nothing", "failed")))
    assert (shown("nothing")["state"], shown("part")["charged"]) == ("completed", "120")
    assert json.loads(shown("part")["refund_note"])["amount"] == "4880"
    assert seller.task("part")["charged"] == "120"
    assert [total["net"] for total in seller.json("earnings")["totals"]] == ["10120"]
    assert "max_per_day" in buy(buyer, "metered", "last", text="a")["error"]
    for node in (seller, buyer):
        assert post(node, "/v1/verify")["problems"] == []
        assert not any(get(node, "/v1/unresolved").values())


def test_the_last_release_pays_one_fixed_price(daemons, released_daemons):
    metered = typed("metered", amount="500", metered=True)
    seller = seller_of(daemons, typed("sized", amount="100", per_kib="10"), metered).start()
    buyer = buyer_of(released_daemons, seller)

    assert [row["amount"] for row in buyer.json("find", "sized")] == ["110"]
    for name, amount in (("sized", "110"), ("metered", "500")):
        order = buyer.json("buy", "seller", name, '{"text": "a", "cost": 1}', "--task-id", name)
        assert (order["result"], order["amount"], seller.task(name)["charged"]) == (
            "a",
            amount,
            amount,
        )
    refused = buyer.cli("buy", "seller", "sized", json.dumps({"text": "x" * 5000}))
    assert b"the fixed price covers 1024 bytes" in refused.stderr


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"input_schema": "slow.json"}, "both `typed` and `input_schema`"),
        ({"typed": False, "input_schema": "gone.json"}, "gone.json' does not exist"),
        ({"price": MOCK | {"amount": "1", "per_kib": "0.5"}}, "per_kib"),
        (
            service("s", command=["cat"]) | {"price": MOCK | {"amount": "1", "metered": True}},
            "metered only",
        ),
    ],
)
def test_a_mistake_in_the_config_is_named(daemons, keys, said):
    seller = seller_of(daemons, keys if "command" in keys else typed("s") | keys)
    seller.write_config()
    with pytest.raises(ConfigError, match=said):
        load(seller.config)
