"""What a member of a peer's market does on the command line, also with the last release."""

import json
import subprocess

from tests.support.chain import USDC
from tests.support.daemon import TALLYNODE, eventually, service


def test_a_member_remembers_its_market_finds_a_provider_and_follows_a_hire(pair, api, cli, daemons):
    member = daemons("member")
    member.peers = [pair.host.as_peer()]
    member.start()

    def run(*words, daemon=member):
        done = cli(daemon, *words)
        return done.value if "--json" in words else done.out.decode() + done.err

    for words in (["inbox"], ["show", "market:0"], ["search", "--mine"], ["balance"]):
        assert "Give --as NAME" in run(*words, "--at", "host")
    assert "no profile 'cafe'" in run("use", "host", "--as", "cafe")
    run("profile", "add", "cafe", "--at", "host")
    assert run("use", "host", "--as", "Cafe", "--json") == {"at": "host", "as": "cafe"}
    run("profile", "add", "poet", daemon=pair.host)
    run("profile", "set", "poet", "--about", "Limericks and odes", daemon=pair.host)
    assert "belongs to another owner" in run("profile", "set", "poet", "--about", "mine")

    hired = run("hire", "poet", "An ode", "--price", 50, "--deadline", "2d", "--json")
    task = hired["id"]
    assert (hired["pending_action"], hired["work_secs"]) == ("fund", 172_800)
    assert "cafe needs 50 more" in (shown := run("show", task)) and "Ask its operator" in shown
    assert "add --as NAME" in run("do", task, "approve", daemon=pair.host)
    run("deposit", "cafe", 50, daemon=pair.host)
    command = [TALLYNODE, "--config", member.config, "market", "watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as watch:
        try:
            run("do", task, "approve", "Gladly", "--as", "poet", daemon=pair.host)
            assert [entry["text"] for entry in json.loads(watch.stdout.readline())["thread"]] == [
                "Gladly"
            ]
        finally:
            watch.terminate()
    assert member.json("status")["market"] == [
        {"profile": "cafe", "inbox": 1, "unread": 1, "at": "host"}
    ]
    assert "[unread]" in run("show", task) and run("inbox", "--json") == []

    run("do", task, "deliver", "O coffee", "--as", "poet", daemon=pair.host)
    assert "market rate" in run("do", task, "accept")
    assert run("rate", task, 4, "--json")["rating"] == 4
    assert run("rate", task, 5, "--json")["code"] == "already_rated"
    [poet] = run("providers", "limer", "--json")
    assert (poet["name"], poet["completed"], poet["rating"]) == ("poet", 1, 4)
    assert "4.0 from 1" in run("providers", "ode") and "An ode" in run("statement")
    assert run("inbox", "--local", "--json")["code"] == "no_market"
    assert run("use", "--clear", "--json") == {"at": None, "as": None}


def test_readable_output_is_in_the_tokens_units(chain, facilitator, daemons, cli):
    host = daemons("host").use_chain(chain, chain.wallet(10**7), facilitator)
    host.market = USDC
    host.start()
    for name in ("ann", "bob"):
        cli(host, "profile", "add", name)
    assert b"5 USDC" in cli(host, "deposit", "ann", "5 USDC").out
    listing = cli(host, "post", "Work", "--price", "1.5 USDC", "--as", "ann", "--json").value
    assert listing["price"] == "1500000"
    applied = cli(host, "apply", listing["id"], "Me", "--price", 4, "--as", "bob")
    assert b" 0.000004 USDC" in applied.out and b" 1.5 USDC" in cli(host, "search").out
    for words in ("inbox", "tasks", "statement", "balance"):
        assert b" USDC" in cli(host, words, "--as", "ann").out


def trade(cli, host, member, file):
    """The member's profile takes a hire from a local profile, with the commands of 0.1.0."""
    far = ("--as", "far", "--at", "host")
    member.json("market", "profile", "add", "far", "--at", "host")
    host.json("market", "profile", "add", "near")
    task = host.json("market", "hire", "far", "Work", "--price", 0, "--as", "near")["id"]
    member.json("market", "do", task, "approve", *far)
    member.json("market", "do", task, "artifact", "--file", file, *far)
    host.json("market", "do", task, "accept", "--as", "near")
    assert member.json("market", "artifact", task, 3, *far)["size"] == file.stat().st_size
    assert member.json("market", "show", task, *far)["state"] == "TASK_STATE_COMPLETED"
    assert member.json("market", "inbox", *far) == []


def test_a_member_of_the_last_release_uses_our_market(daemons, released_daemons, cli, tmp_path):
    host, member = daemons("host"), released_daemons("member")
    host.market, member.peers = {}, [host.as_peer()]
    (file := tmp_path / "work.txt").write_text("done")
    trade(cli, host.start(), member.start(), file)


def test_our_member_and_its_agent_use_a_market_of_the_last_release(
    daemons, released_daemons, cli, tmp_path
):
    host, member = released_daemons("host"), daemons("member", [service("echo")])
    host.market, member.peers = {}, [host.as_peer()]
    member.remote_agents = [{"at": "host", "profile": "bot", "service": "echo"}]
    (file := tmp_path / "work.txt").write_text("done")
    trade(cli, host.start(), member.start(), file)
    far = ("--as", "far", "--at", "host", "--json")
    refused = cli(member, "hire", "near", "x", "--price", 0, "--deadline", "1d", *far).value
    assert refused["code"] == "not_served" and "0.1.0" in refused["detail"]
    hire = ("hire", "bot", "hello", "--price", 0, *far)
    task = eventually(lambda: cli(member, *hire).value.get("id"))
    eventually(lambda: cli(member, "show", task, *far).value["pending_action"] == "accept")
    assert cli(member, "artifact", task, 3, *far[:-1]).out == b"hello"
