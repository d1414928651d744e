"""`tallynode try`, which runs a service once with no daemon, peer or payment."""

import json

from tests.support.daemon import MOCK, PREFLIGHT, eventually, service
from tests.support.external import require_sandbox
from tests.support.netnode import get, post

FUNCTIONS = """
import pathlib

def count(document: pathlib.Path, word: str = "a", *, task):
    task.progress(0.5, "counting")
    if word == "key":
        pathlib.Path("identity.key").read_text()
    task.charge(3)
    task.charge("0.000004 MUSD")
    yield str(document.read_text().count(word))
"""


def function(name, target, **keys):
    entry = service(name, function=target, typed=True, **keys)
    del entry["worker"]
    return entry


def test_a_typed_function_is_checked_confined_and_priced(daemons, tmp_path):
    require_sandbox()
    price = MOCK | {"amount": "100", "per_kib": "10", "metered": True}
    services = function("count", "f.py:count") | {"price": price}, function("gone", "f.py:gone")
    node = daemons("seller", services)
    (node.directory / "f.py").write_text(FUNCTIONS)
    node.write_config()
    (document := tmp_path / "text").write_text("banana" * 200)

    done = node.cli("try", "count", "--attach", document)
    assert (done.returncode, done.stdout) == (0, b"600"), done.stderr
    assert b"counting" in done.stderr and b"quoted 120 musd, and charged 7 musd" in done.stderr
    failed = node.json("try", "count", "-i", f"document=@{document}", "-i", "word=key", exits=1)
    assert (failed["state"], failed["charged"]) == ("failed", "0")
    assert "PermissionError" in failed["log"]
    refused = node.json("try", "count", "hello there", exits=1)
    assert refused["code"] == "invalid_input" and "'document'" in refused["detail"]
    assert "no attribute 'gone'" in node.json("try", "gone", "{}", exits=1)["detail"]


def test_a_command_is_tried_beside_the_daemon_and_its_tasks(daemons):
    greet = ["sh", "-c", 'echo "$GREETING $(cat)"']
    entry = service("greet", command=greet, env={"GREETING": "hello"}, preflight=PREFLIGHT)
    seller = daemons("seller", [entry, service("slow", command=["sleep", "600"])]).start()
    buyer = daemons("buyer")
    buyer.peers = [seller.as_peer()]
    post(buyer.start(), "/v1/buy", peer="seller", service="slow", prompt="", wait=False)

    def states():
        return [task["state"] for task in get(seller, "/v1/tasks")["items"]]

    eventually(lambda: states() == ["running"])
    done = seller.cli("try", "greet", "-", "--json", stdin=b"world")
    assert json.loads(done.stdout)["result"] == "hello world"
    (seller.directory / "refuse").write_text("not today")
    assert b"not today" in seller.cli("try", "greet", "world").stderr
    assert states() == ["running"]
