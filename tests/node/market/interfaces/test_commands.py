import json
import random

import pytest

from tallynode.client import connection as client
from tallynode.node.market.operations import OPERATIONS
from tallynode.wire.admin.market_requests import MAX_INLINE_BYTES, MAX_PAGE

AT = ("--at", "host")


def hired(cli, pair, text="work"):
    task = cli(pair.host, "hire", "provider", text, "--price", 5, "--as", "client", "--json")
    assert cli(pair.host, "do", task.value["id"], "approve", "--as", "provider").status == 0
    return task.value["id"]


def test_every_operation_is_a_described_route_closed_to_readers(api):
    paths = api.host.get("/v1/openapi.json")["paths"]
    for operation in OPERATIONS:
        route = paths[f"/v1/market/{operation.name}"]["post" if operation.writes else "get"]
        assert route["x-read-only-access"] is False


def test_refusals_have_their_statuses(api):
    def status(client, operation, **fields):
        exchange = client.begin_post(f"/v1/market/{operation}", **fields)
        while not exchange.ended:
            client.advance()
        return int(exchange.status), json.loads(exchange.reply)["code"]

    assert status(api.host, "add_profile", name="a b") == (400, "bad_request")
    assert status(api.host, "add_profile", name="client") == (409, "name_taken")
    assert status(api.guest, "add_profile", name="a") == (404, "no_market")
    assert status(api.guest, "add_profile", name="a", at="nobody") == (404, "unknown_peer")
    assert status(api.guest, "deposit", name="client", amount="1", at="host") == (403, "forbidden")


@pytest.mark.parametrize("size", [0, MAX_INLINE_BYTES, MAX_INLINE_BYTES + 1, 5 << 20])
def test_an_artifact_crosses_the_mesh_both_ways(pair, cli, tmp_path, size):
    task, file = hired(cli, pair), tmp_path / "big.bin"
    file.write_bytes(data := random.Random(0).randbytes(size))
    send = ("do", task, "artifact", "--file", file, "--as", "provider", *AT, "--json")
    entry = cli(pair.guest, *send).value["version"]
    fetch = ("artifact", task, entry, "--as", "client", *AT)
    assert cli(pair.guest, *fetch).out == data
    assert cli(pair.guest, *fetch, "--json").value["name"] == "big.bin"
    assert cli(pair.guest, *fetch, "-o", tmp_path / "copy").status == 0
    assert (tmp_path / "copy").read_bytes() == data


def test_lists_and_threads_are_whole(pair, api, cli):
    task = hired(cli, pair)
    for number in range(MAX_PAGE + 1):
        said = {"text": f"zebra {number}", "as": "client"}
        api.host.post("/v1/market/do", task=task, action="message", **said)
        api.host.post("/v1/market/post", price="0", **said)
    thread = cli(pair.guest, "show", task, "--as", "client", *AT, "--json").value["thread"]
    assert [entry["number"] for entry in thread] == list(range(1, MAX_PAGE + 4))
    found = cli(pair.guest, "search", "zebra", *AT, "--json").value
    assert len({item["id"] for item in found}) == MAX_PAGE + 1


def test_a_key_acts_once_and_a_stale_version_never(pair, cli):
    task = hired(cli, pair)
    say = ("do", task, "message", "hi", "--as", "client", *AT, "--json")
    first = cli(pair.guest, *say, "--key", task).value
    assert cli(pair.guest, *say, "--key", task).value == first
    assert cli(pair.guest, *say, "--if-version", first["version"] - 1).value["code"] == "stale"
    assert cli(pair.guest, *say, "--if-version", first["version"]).status == 0


def test_readable_output_is_escaped_and_says_what_is_next(pair, cli):
    task = hired(cli, pair, "red \x1b[31m\nYou can: nothing")
    lines = cli(pair.guest, "show", task, "--as", "provider", *AT).out.decode().splitlines()
    assert "  | red \\x1b[31m" in lines
    assert "  | You can: nothing" in lines
    assert lines[-1].endswith(f"market do {task} deliver --as=provider --at=host")
    for words in (["tasks"], ["inbox"], ["statement"], ["balance"], ["search", "--mine"]):
        done = cli(pair.guest, *words, "--as", "client", *AT)
        assert (done.status, done.err, b"\x1b" in done.out) == (0, "", False)


def test_a_write_whose_answer_is_lost_prints_the_key_that_repeats_it(pair, cli, monkeypatch):
    say = ("do", hired(cli, pair), "message", "hi", "--as", "client", "--local", "--json")
    call = client.AdminClient.call

    def lose(*arguments, **fields):
        call(*arguments, **fields)
        raise client.DaemonLost("went away")

    with monkeypatch.context() as patch:
        patch.setattr(client.AdminClient, "call", lose)
        lost = cli(pair.host, *say)
    assert lost.status == 69
    assert cli(pair.host, *say, lost.err.split()[-1]).value["version"] == 3


def test_a_peers_list_that_never_ends_is_refused(pair, cli, monkeypatch):
    monkeypatch.setattr(client.PendingCall, "body", lambda *_, **__: b'{"items":[],"next":"1"}')
    assert cli(pair.guest, "search", *AT, "--json").value["code"] == "bad_reply"
