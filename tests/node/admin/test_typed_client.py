"""The typed client against real daemons. Its structs must give back the JSON that curl receives."""

import json
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest
from blake3 import blake3

from tallynode.client.connection import AdminClient
from tallynode.client.failure import Failure
from tallynode.wire.admin import artifacts, events, market, money, offers, orders, status, tasks
from tallynode.wire.admin.endpoint import Endpoint, NoFields, PageRequest
from tallynode.wire.admin.market_requests import AddProfile, AsProfile
from tallynode.wire.admin.unresolved import UNRESOLVED
from tests.node.admin.curl import linked
from tests.support.daemon import MOCK, Daemon, eventually, service


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("typed")
    with (
        closing(Daemon(root / "seller", [service("paid", 25)])) as seller,
        closing(Daemon(root / "buyer")) as buyer,
    ):
        seller.market = MOCK
        seller.api, buyer.api = linked(seller, buyer)
        with (
            closing(AdminClient(root / "seller" / "admin.sock")) as seller.client,
            closing(AdminClient(root / "buyer" / "admin.sock")) as buyer.client,
        ):
            yield seller, buyer


def test_a_reply_turns_back_into_the_same_json_in_the_same_order(pair):
    seller, buyer = pair
    bought = buyer.client.call(orders.BUY, orders.BuyRequest("seller", "paid", "é ✓", "a&b=c"))
    assert (bought.state, bought.amount, bought.task_id) == ("completed", "25", "a&b=c")
    key = orders.OrderKey("seller", "a&b=c")
    for daemon, endpoint, request, query in [
        (buyer, orders.SHOW, key, "?peer=seller&task_id=a%26b%3Dc"),
        (buyer, orders.LIST, PageRequest(limit=1), "?limit=1"),
        (buyer, offers.DESCRIBE, offers.DescribeRequest("seller"), "?peer=seller"),
        (seller, tasks.LIST, PageRequest(), ""),
        (seller, money.EARNINGS, money.DayRange(), ""),
        (seller, UNRESOLVED, NoFields(), ""),
    ]:
        typed = msgspec.to_builtins(daemon.client.call(endpoint, request))
        assert json.dumps(typed) == json.dumps(daemon.api.get(endpoint.path + query))
    listed = buyer.client.call(orders.LIST, PageRequest())
    assert "a&b=c" in [order.task_id for order in listed.items]
    assert buyer.client.call(status.STATUS).node_id == str(buyer.node_id)


def test_bytes_are_uploaded_and_returned_unchanged(pair):
    client, data = pair[1].client, bytes(range(256))
    ref = f"blob:{blake3(data).hexdigest()}"
    client.call(artifacts.BEGIN, artifacts.BeginUpload(ref, len(data)))
    assert client.call(artifacts.PIECE, artifacts.UploadPiece(ref, 0, data)).have == len(data)
    assert client.call(artifacts.SEAL, artifacts.ArtifactRef(ref)).whole
    assert client.call(status.METRICS).startswith(b"# HELP")


def test_a_stream_gives_typed_lines(pair):
    client = pair[1].client
    stream = client.begin(events.EVENTS, events.EventFilter("watched"))

    def next_events():
        client.advance(0.1)
        return stream.take_events()

    assert eventually(next_events) == [events.HelloEvent()]
    client.call(orders.BUY, orders.BuyRequest("seller", "paid", "hi", "watched"))
    assert eventually(next_events)[0].order.task_id == "watched"


def test_a_market_operation_reaches_this_node_or_a_peer(pair):
    seller, buyer = pair
    add, balance = market.ADD_PROFILE, market.BALANCE
    made = buyer.client.call(add.endpoint, add.request(AddProfile(name="ann"), "seller", "key"))
    assert seller.client.call(balance.endpoint, balance.request(AsProfile(actor="ann"))) == made


def test_a_refusal_and_a_reply_of_another_shape_are_failures(pair):
    client = pair[1].client
    with pytest.raises(Failure) as refused:
        client.call(orders.SHOW, orders.OrderKey("seller", "absent"))
    assert refused.value.code == "no_such_order"
    with pytest.raises(Failure, match="restart the daemon"):
        client.call(Endpoint("GET", "/v1/status", NoFields, orders.OrderPage, ""))


def test_the_declarations_and_the_blocking_client_import_nothing_slow():
    script = """
import importlib, pkgutil, sys, tallynode.client.connection, tallynode.wire.admin as admin
for module in pkgutil.iter_modules(admin.__path__, "tallynode.wire.admin."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "tallynode.wire.admin.market" in imported
    assert not imported & {
        "trio",
        "nacl",
        "blake3",
        "cryptography",
        "attrs",
        "sqlite3",
        "tallynode.node",
    }
